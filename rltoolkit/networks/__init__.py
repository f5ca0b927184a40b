"""Haiku torsos and heads. Everything here takes inputs with one leading batch axis."""

from rltoolkit.networks.distributions import ActionDistribution, policy_head
from rltoolkit.networks.heads import NoisyLinear, q_head
from rltoolkit.networks.recurrent import gru, over_time
from rltoolkit.networks.torsos import Torso, default_torso

__all__ = [
    "ActionDistribution",
    "NoisyLinear",
    "Torso",
    "default_torso",
    "gru",
    "over_time",
    "policy_head",
    "q_head",
]
