"""`rltoolkit check-env`."""

import dataclasses
import sys
from collections.abc import Sequence

from rltoolkit.analysis.findings import FAULT
from rltoolkit.cli import flag_parser, user_code
from rltoolkit.fields import Checked, param

_USAGE = """usage: rltoolkit check-env NAME [FLAGS]

Plays random actions in an env, and looks for faults. NAME is what --env_name takes. It exits with 1 if it finds one."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Checked):
    environment_factory: str | None = param(None, "An env factory to check instead of NAME, as module:name.")
    num_steps: int = param(1200, "Steps to play.", low=2)


def command(argv: Sequence[str]) -> None:
    operands, options = flag_parser.read_command(argv, Options, _USAGE)
    reference = options.environment_factory
    name = flag_parser.only_operand([*operands, *filter(None, [reference])], "env", _USAGE)
    factory = user_code.locate(reference, "--environment_factory") if reference else user_code.environment(name)
    from rltoolkit.analysis import env_check

    faults = 0
    for finding in env_check.check(factory, options.num_steps):
        print(finding.line(9), flush=True)
        faults += finding.status == FAULT
    print(f"{name} has {faults} fault{'s' * (faults > 1)}." if faults else f"Found no fault in {name}.")
    if faults:
        sys.exit(1)
