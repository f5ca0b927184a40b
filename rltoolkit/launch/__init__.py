"""Runs a graph of nodes and supervises it. This package knows nothing of RL, and none of it is public."""
