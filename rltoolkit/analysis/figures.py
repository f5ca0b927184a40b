"""Draws runs' metrics with Matplotlib. It does not use pyplot, so a notebook's own figures are left alone."""

import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rltoolkit.analysis import curves, run_logs
from rltoolkit.errors import InputError, suggest
from rltoolkit.run_folder import folders
from rltoolkit.run_folder.stored_run import StoredRun

_PANELS = {  # each name's metric and caption
    "return": ("episode_return", "training return"),
    "evaluation": ("eval_return_mean", "evaluation return"),
    "throughput": ("steps_per_second", "env steps a second"),
    "lag": ("policy_lag", "policy lag (versions)"),
}
_AXES = {"steps": ("actor_steps", "env steps"), "time": ("seconds", "seconds of training")}
_BANDS = {"interval": "95% confidence interval", "range": "range"}
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def draw(runs: Sequence[StoredRun], path: pathlib.Path, show: Sequence[str], x: str, band: str, points: int) -> None:
    """A panel for each name in `show`, one under the other. `population` stands for several."""
    groups, history = run_logs.group(runs), _history(runs) if "population" in show else []
    metrics = [_metric(name, runs) for name in show if name != "population"]
    tuned = sorted({name for line in history for name in line["hyperparameters"]})
    heights = [3.2] * len(metrics) + ([3.2, 2.4] + [1.8] * len(tuned) if history else [])
    with matplotlib.rc_context(_STYLE):
        figure = Figure((8, sum(heights) + 0.9), dpi=130, layout="constrained")
        panels = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])
        for panel, (key, caption) in zip(panels, metrics, strict=False):
            _draw_groups(panel, groups, key, _AXES[x][0], band, points)
            panel.set_ylabel(caption)
        if history:
            _draw_population(panels[len(metrics) :], runs[0], history, tuned, _AXES[x][0], points)
        _add_legend(figure, panels[0] if metrics else None, len(groups))
        panels[0].set_title(_title(runs), loc="left", fontweight="bold")
        if metrics and any(len(members) > 1 for members in groups.values()):
            panels[0].set_title(f"mean and {_BANDS[band]} over seeds", loc="right", size=9, color="0.4")
        panels[-1].set_xlabel(_AXES[x][1])
        panels[-1].set_xlim(left=0)
        if x == "steps":
            panels[-1].xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        figure.align_ylabels()
        figure.savefig(path)


def _metric(name: str, runs: Sequence[StoredRun]) -> tuple[str, str]:
    key, caption = _PANELS.get(name, (name, name))
    logged = {each for run in runs for line in run.metrics for each in line}
    if key in logged:
        return key, caption
    if name in _PANELS:
        raise InputError(f"These runs have logged no {key} yet, so there is no {name} to show.")
    raise InputError(f"There is nothing named {name!r} to show. {suggest(name, [*_PANELS, 'population', *logged])}")


def _title(runs: Sequence[StoredRun]) -> str:
    names = {run.record.get("env_name") for run in runs}
    return (names.pop() or "") if len(names) == 1 else ""


def _colour(index: int, count: int) -> Any:
    return f"C{index}" if count <= 10 else matplotlib.colormaps["turbo"]((index + 0.5) / count)


def _draw_groups(
    panel: Axes, groups: Mapping[str, list[StoredRun]], key: str, axis: str, band: str, points: int
) -> None:
    for index, (label, members) in enumerate(groups.items()):
        colour, curve = _colour(index, len(groups)), curves.across(members, key, axis, points, band)
        seeds = f" ({len(members)} seeds)" if len(members) > 1 else ""
        x, y = curve[:2] if curve else (np.empty(0), np.empty(0))
        panel.plot(x, y, color=colour, label=label + seeds, marker="o" if len(x) < 15 else None, markersize=4)
        if curve and len(x) == 1:
            panel.vlines(x, curve.low, curve.high, color=colour, alpha=0.4)
        elif curve:
            panel.fill_between(x, curve.low, curve.high, color=colour, alpha=0.2, linewidth=0)
    if key in ("steps_per_second", "policy_lag"):
        top = max(1, panel.get_ylim()[1])
        panel.set_ylim(-0.02 * top, top)


def _add_legend(figure: Figure, panel: Axes | None, count: int) -> None:
    """Many labels would hide the curves, so they go below and the figure grows."""
    if panel and count <= 4:
        panel.legend()
    elif panel:
        figure.legend(*panel.get_legend_handles_labels(), loc="outside lower left")
        figure.set_figheight(figure.get_figheight() + 0.2 * count)


def _history(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    if len(runs) > 1:
        raise InputError(f"A population's history is shown for one run, but there are {len(runs)}. Name one.")
    if not (history := folders.read_lines(runs[0].folder, folders.POPULATION)):
        raise InputError(
            f"{runs[0].folder} has no population.jsonl. Only a run with --population has a population to show."
        )
    return history


def _draw_population(
    panels: Sequence[Axes], run: StoredRun, history: list[dict[str, Any]], tuned: Sequence[str], axis: str, points: int
) -> None:
    """The members' returns, their lineage, and each hyperparameter."""
    returns, lineage, *others = panels
    members = sorted({line["member"] for line in history})
    steps, positions = curves.series(run, axis, "actor_steps")
    end = positions.max(initial=1)
    for line in history:
        line["x"] = np.interp(line["actor_steps"], [0, *steps], [0, *positions])
    for member in members:
        colour, own = _colour(member, len(members)), [line for line in history if line["member"] == member]
        curve = curves.series(run, f"member_{member}/episode_return", axis, end / points)
        returns.plot(*curve, color=colour, linewidth=1.2, label=f"member {member}")
        for panel, name in zip(others, tuned, strict=True):
            values = [line["hyperparameters"].get(name, np.nan) for line in own]
            panel.step(
                [*[line["x"] for line in own], end], [*values, values[-1]], where="post", color=colour, alpha=0.8
            )
    returns.set_ylabel("training return")
    if len(members) <= 10:
        returns.legend(ncols=2)
    for panel, name in zip(others, tuned, strict=True):
        values = [line["hyperparameters"][name] for line in history if name in line["hyperparameters"]]
        panel.set(ylabel=name.replace("_", "\n") if len(name) > 18 else name)
        panel.set_yscale("log" if 0 < 10 * min(values) < max(values) else "linear")
    _draw_lineage(lineage, history, members, end)


def _draw_lineage(panel: Axes, history: list[dict[str, Any]], members: Sequence[int], end: float) -> None:
    """A lane for each member, in the colour of the first member that its weights descend from."""
    ancestors = {member: member for member in members}
    times = sorted({line["x"] for line in history})
    for start, stop in zip(times, [*times[1:], max(end, times[-1])], strict=True):
        copies = {line["member"]: line["donor"] for line in history if line["x"] == start and line["donor"] is not None}
        ancestors |= {member: ancestors[donor] for member, donor in copies.items()}
        for member in members:
            panel.hlines(member, start, stop, color=_colour(ancestors[member], len(members)), linewidth=4)
        for member, donor in copies.items():
            arrow = {"arrowstyle": "-|>", "color": "0.2", "linewidth": 0.8, "connectionstyle": "arc3,rad=0.15"}
            panel.annotate("", (start, member), (start, donor), arrowprops=arrow)
    panel.set(ylabel="member\n(colour: first ancestor)", ylim=(max(members) + 0.6, -0.6))
    panel.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
