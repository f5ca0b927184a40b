"""`rltoolkit plot`."""

import dataclasses
from collections.abc import Sequence

from rltoolkit import analysis
from rltoolkit.analysis.plots import PlotOptions
from rltoolkit.cli import flag_parser
from rltoolkit.errors import InputError
from rltoolkit.fields import param

_USAGE = """usage: rltoolkit plot RUN... [FLAGS]

Draws runs, grouped over their seeds. A RUN may be a folder of runs, such as a sweep's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(PlotOptions):
    output: str | None = param(
        None, "The .png, .svg or .pdf file to write. None: a new .png, named after the first RUN."
    )


def command(argv: Sequence[str]) -> None:
    runs, options = flag_parser.read_command(argv, Options, _USAGE)
    if not runs:
        raise InputError(f"Name at least one run folder.\n{_USAGE.splitlines()[0]}")
    result = analysis.plot(runs, **dataclasses.asdict(options))
    print(f"Wrote {result.path}, from {len(result.runs)} {'run' if len(result.runs) == 1 else 'runs'}.")
