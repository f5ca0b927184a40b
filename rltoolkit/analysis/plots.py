"""Plots runs into a file. The drawing itself is in figures.py, which needs Matplotlib."""

import dataclasses
import os
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from rltoolkit import extras
from rltoolkit.analysis import run_logs
from rltoolkit.errors import InputError
from rltoolkit.experiments import output_files
from rltoolkit.fields import Checked, check_path, param


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlotOptions(Checked):
    """The arguments of `plot` that say what to draw. Each is also a flag."""

    show: tuple[str, ...] = param(
        ("return",), "The panels: return, evaluation, throughput, lag, population, or any key of metrics.jsonl."
    )
    x: Literal["steps", "time"] = param("steps", "What the x axis counts: env steps, or seconds of training.")
    band: Literal["interval", "range"] = param(
        "interval", "What the band shows: the mean's 95% confidence interval, or the range of the seeds."
    )
    points: int = param(50, "Each curve is averaged down to this many points. Fewer is smoother.", low=1, high=100_000)


@dataclasses.dataclass(frozen=True)
class PlotResult:
    """A plot.

    Attributes:
        path: Its file.
        runs: The run folders that it shows.
    """

    path: pathlib.Path
    runs: list[pathlib.Path]


def plot(
    runs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str] | None = None,
    *,
    show: str | Sequence[str] = "return",
    x: Literal["steps", "time"] = "steps",
    band: Literal["interval", "range"] = "interval",
    points: int = 50,
) -> PlotResult:
    """Draws the metrics of runs. Those that differ only in their seed share a curve. It needs the `plot` extra.

    Args:
        runs: One folder or several. Each is a run folder, or has runs below it, as a sweep's has.
        output: The .png, .svg or .pdf file to write. None: a new .png in the current folder, named after the runs.
        show: One panel or several: `return`, `evaluation`, `throughput`, `lag`, `population`, or any logged key.
        x: What the x axis counts: env steps, or seconds of training.
        band: What the band shows: the mean's 95% confidence interval, or the range of the seeds.
        points: Each curve is averaged down to this many points. Fewer is smoother.

    Raises:
        InputError: A folder holds no run, or the runs have not logged what is to be shown.
    """
    paths = [check_path(run, "Each of runs") for run in _one_or_several(runs)]
    options = PlotOptions(show=_one_or_several(show), x=x, band=band, points=points)
    if not paths:
        raise InputError("Name at least one run folder.")
    if not options.show:
        raise InputError("Name at least one panel in --show.")
    extras.require("plot", "Plotting")
    from rltoolkit.analysis import figures

    found = run_logs.find(paths)
    if output is None:
        others = f"_and_{len(paths) - 1}_more" if len(paths) > 1 else ""
        destination = output_files.new(pathlib.Path(f"{output_files.name_after(paths[0])}{others}.png"))
    else:
        destination = output_files.named(output, output_files.PICTURES)
    with destination as file:
        figures.draw(found, file.partial, options.show, options.x, options.band, options.points)
    return PlotResult(file.path, [run.folder for run in found])


def _one_or_several(value: object) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
