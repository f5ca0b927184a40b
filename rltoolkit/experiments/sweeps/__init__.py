"""Runs one experiment for each point of a search."""
