"""Runs a graph's nodes on this machine, as processes or threads that talk over Unix sockets."""
