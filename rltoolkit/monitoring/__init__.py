"""Metrics, where they are written, and the live display."""

from rltoolkit.monitoring._writers import Logger

__all__ = ["Logger"]
