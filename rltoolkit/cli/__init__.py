"""The `rltoolkit` command, and its flags and exit codes for scripts of your own."""

from rltoolkit.cli.dispatch import main
from rltoolkit.cli.exits import exit_codes
from rltoolkit.cli.scripts import Flags, parse_flags, train

__all__ = ["Flags", "exit_codes", "main", "parse_flags", "train"]
