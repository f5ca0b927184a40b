"""Metrics, where they are written, and the live display."""

__all__: list[str] = []
