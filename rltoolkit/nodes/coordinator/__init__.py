"""The coordinator node, which paces the others, ends the run and owns the run folder.

`node` tells the story of a run. It decides with `turns` who may work, adds up reports in `metrics`, judges them in
`health`, and starts checkpoints with `saver`. `archive`, `restored` and `history` are its side of the run folder.
"""
