"""The coordinator node, which paces the others, ends the run and owns the run folder."""
