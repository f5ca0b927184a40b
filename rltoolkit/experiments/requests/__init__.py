"""Makes a config from flags, for the commands that train and for sweeps.

Each source of values overrides those before it: the agent's class, the preset, the run that is resumed, the file of
--config, and the flags.
"""
