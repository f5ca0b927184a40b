"""`rltoolkit doctor`."""

import sys
from collections.abc import Sequence

from rltoolkit._errors import InputError
from rltoolkit.cli import _flags
from rltoolkit.tools._findings import FAULT

_USAGE = """usage: rltoolkit doctor

Shows versions, devices, limits and the topologies that work here. It exits with 1 if something installed is broken."""


def command(argv: Sequence[str]) -> None:
    if _flags.asks_for_help(argv):
        _flags.show_help(_USAGE)
    if argv:
        raise InputError(f"doctor takes no arguments, but got {argv[0]!r}.")
    from rltoolkit.tools import _doctor

    sections = _doctor.examine()
    for title, findings in sections.items():
        print("\n".join([title, *[finding.line(19) for finding in findings]]))
    if any(finding.status == FAULT for findings in sections.values() for finding in findings):
        sys.exit(1)
