"""`python -m rltoolkit` is the `rltoolkit` command."""

from rltoolkit.cli import main

main()
