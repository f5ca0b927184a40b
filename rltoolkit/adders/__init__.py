"""Adders validate timesteps and cut them into the windows that a replay table declares."""

from rltoolkit.adders.adder import Adder

__all__ = ["Adder"]
