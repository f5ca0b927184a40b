"""The nodes of an experiment, and the graph that joins them."""
