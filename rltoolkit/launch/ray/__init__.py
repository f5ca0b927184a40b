"""Runs a graph's nodes on a Ray cluster, which may be inside a Slurm job."""
