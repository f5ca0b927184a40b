"""Haiku torsos and heads. Everything here takes inputs with one leading batch axis."""

from rltoolkit.networks._heads import q_head
from rltoolkit.networks._torsos import Torso, default_torso

__all__ = ["Torso", "default_torso", "q_head"]
