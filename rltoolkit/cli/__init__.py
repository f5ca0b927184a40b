"""The `rltoolkit` command, and the flags that the baseline scripts share."""

from rltoolkit.cli.commands.train import Flags, parse_flags, train
from rltoolkit.cli.dispatch import main

__all__ = ["Flags", "main", "parse_flags", "train"]
