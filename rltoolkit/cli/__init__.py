"""The `rltoolkit` command, and the flags that the baseline scripts share."""

from rltoolkit.cli._main import main
from rltoolkit.cli._train import Flags, parse_flags, train

__all__ = ["Flags", "main", "parse_flags", "train"]
