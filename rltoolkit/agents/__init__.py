"""Agents, one module each, and what it takes to write another."""

from rltoolkit._fields import Checked, param
from rltoolkit.agents._protocol import Agent, Context, Update

__all__ = ["Agent", "Checked", "Context", "Update", "param"]
