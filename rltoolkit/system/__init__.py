"""Signals, limits, processes and ports: all that depends on the operating system."""
