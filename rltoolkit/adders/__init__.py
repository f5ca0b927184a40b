"""Adders validate timesteps and cut them into the windows that a replay table declares."""

from rltoolkit.adders._adder import Adder

__all__ = ["Adder"]
