"""The nodes of an experiment. `graph` joins them, and `peers` lists every call that one makes to another.

A node works with the run's *players*: one policy each, and usually there is only one. Only `population` knows why
there may be more, and only `table_rules` knows a queue from replay.
"""
