"""`python -m rltoolkit` is the `rltoolkit` command."""

import os
import sys

# `python -m` searches the current folder first, and that may be a run folder from someone else.
if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from rltoolkit.cli import main

main()
