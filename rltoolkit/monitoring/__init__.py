"""Metrics, where they are written, and the live display."""

from rltoolkit.monitoring.writers import Logger

__all__ = ["Logger"]
