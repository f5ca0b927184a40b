"""Looks at runs, envs and the machine: evaluates, plots, films, exports and checks."""
