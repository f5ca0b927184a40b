"""`rltoolkit doctor`."""

import sys
from collections.abc import Sequence

from rltoolkit.analysis.findings import FAULT
from rltoolkit.cli import flag_parser
from rltoolkit.errors import InputError

_USAGE = """usage: rltoolkit doctor

Shows versions, devices, limits and the topologies that work here. It exits with 1 if something installed is broken."""


def command(argv: Sequence[str]) -> None:
    if flag_parser.asks_for_help(argv):
        flag_parser.show_help(_USAGE)
    if argv:
        raise InputError(f"doctor takes no arguments, but got {argv[0]!r}.")
    from rltoolkit.analysis import doctor

    sections = doctor.examine()
    for title, findings in sections.items():
        print("\n".join([title, *[finding.line(19) for finding in findings]]))
    if any(finding.status == FAULT for findings in sections.values() for finding in findings):
        sys.exit(1)
