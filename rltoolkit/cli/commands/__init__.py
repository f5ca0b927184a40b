"""One module for each command of `rltoolkit`."""
