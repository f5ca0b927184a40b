"""`rltoolkit doctor`."""

import sys
from collections.abc import Sequence

from rltoolkit import analysis
from rltoolkit.cli import flag_parser
from rltoolkit.errors import InputError

_USAGE = """usage: rltoolkit doctor

Shows versions, devices, limits and the ways to run that work here. It exits with 1 if something installed is broken."""


def command(argv: Sequence[str]) -> None:
    if flag_parser.asks_for_help(argv):
        flag_parser.show_help(_USAGE)
    if argv:
        raise InputError(f"doctor takes no arguments, but got {argv[0]!r}.")
    sections = analysis.check_machine()
    for title, findings in sections.items():
        print("\n".join([title, *[finding.as_text(subject_width=19) for finding in findings]]))
    if any(finding.is_fault for findings in sections.values() for finding in findings):
        sys.exit(1)
