"""`rltoolkit plot`."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Literal

from rltoolkit import extras
from rltoolkit.cli import flag_parser
from rltoolkit.errors import InputError
from rltoolkit.fields import Checked, param

_USAGE = """usage: rltoolkit plot RUN... [FLAGS]

Draws runs, grouped over their seeds. A RUN may be a folder of runs, such as a sweep's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Checked):
    output: str | None = param(
        None, "The .png, .svg or .pdf file to write. None: a new .png, named after the first RUN."
    )
    show: tuple[str, ...] = param(
        ("return",), "The panels: return, evaluation, throughput, lag, population, or any key of metrics.jsonl."
    )
    x: Literal["steps", "time"] = param("steps", "Env steps, or seconds of training.")
    band: Literal["interval", "range"] = param("interval", "The mean's 95% confidence interval, or the seeds' range.")
    points: int = param(50, "Each curve is averaged down to this many points. Fewer is smoother.", low=1, high=100_000)


def command(argv: Sequence[str]) -> None:
    operands, options = flag_parser.read_command(argv, Options, _USAGE)
    if not (operands and options.show):
        raise InputError(
            f"Name at least one {'panel in --show' if operands else 'run folder'}.\n{_USAGE.splitlines()[0]}"
        )
    extras.require("plot", "Plotting")
    from rltoolkit.analysis import output_files, plots, run_logs

    runs = run_logs.find(operands)
    if options.output is None:
        others = f"_and_{len(operands) - 1}_more" if len(operands) > 1 else ""
        file = output_files.new(pathlib.Path(f"{output_files.name_after(pathlib.Path(operands[0]))}{others}.png"))
    else:
        file = output_files.named(options.output, output_files.PICTURES)
    with file as output:
        plots.plot(runs, output.partial, options.show, options.x, options.band, options.points)
    print(f"Wrote {output.path}, from {len(runs)} run{'s' * (len(runs) > 1)}.")
