"""Every format that a run stores, and the rules for writing it safely. docs/checkpoints.md describes the files.

The *record* is the contents of config.json: `records` makes and compares it, and `folders` reads it.
`checkpoints`, `counters` and `saved_replay` hold a run's state. `lock`, `inventory` and `writer` keep a run from
harming what is in its folder. `format_1` and `earlier_defaults` keep older folders readable.
"""
