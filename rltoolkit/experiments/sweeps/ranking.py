"""Ranks the points of a sweep by their mean score over the seeds."""

import csv
import io
import math
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from rltoolkit.experiments.sweeps.search import Point
from rltoolkit.experiments.sweeps.trials import Trial
from rltoolkit.fields import as_text
from rltoolkit.monitoring import intervals
from rltoolkit.run_folder.stored_run import StoredRun

CHANGED = "extended or changed"


class Row(NamedTuple):
    """One point of the search."""

    point: Point
    score: intervals.Estimate | None  # over the seeds that have one
    scored_seeds: int
    seeds: int
    not_ranked_because: str  # empty if it is ranked


def rank(trials: Sequence[Trial], metric: str) -> list[list[Row]]:
    """A ranking for each task, best first. Points that cannot be ranked come last."""
    tasks: dict[Any, dict[pathlib.Path, list[Trial]]] = {}
    for trial in trials:
        task = trial.settings["env_name"], trial.settings["eval_max_steps"]  # which both set the scale of a return
        tasks.setdefault(task, {}).setdefault(trial.folder.parent, []).append(trial)
    return [sorted((_row(seeds, metric) for seeds in points.values()), key=_order) for points in tasks.values()]


def _row(trials: Sequence[Trial], metric: str) -> Row:
    scores = [score for trial in trials if (score := (trial.summary() or {}).get(metric)) is not None]
    reason = ""
    if len(scores) < len(trials):  # the seeds that did not crash may be the lucky ones
        reason = "a seed has no result"
    elif any(StoredRun(trial.folder).earlier_values for trial in trials):
        reason = CHANGED
    return Row(trials[0].point, intervals.estimate(scores) if scores else None, len(scores), len(trials), reason)


def _order(row: Row) -> float:
    return -row.score.mean if row.score and not row.not_ranked_because else math.inf


def as_table(rows: Sequence[Row], metric: str) -> str:
    from tabulate import tabulate

    headers = ["rank", *rows[0].point, metric, "seeds"]
    if any(row.not_ranked_because for row in rows):
        headers.append("not ranked because")
    lines = []
    for place, row in enumerate(rows, 1):
        cells = ["" if row.not_ranked_because else str(place), *map(as_text, row.point.values())]
        cells += [str(row.score or "-"), f"{row.scored_seeds}/{row.seeds}", row.not_ranked_because]
        lines.append(cells[: len(headers)])
    return tabulate(lines, headers, disable_numparse=True)


def as_csv(rows: Sequence[Row], metric: str) -> str:
    """A point that is not ranked has no score here, so that no sort can put it first."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*rows[0].point, metric, "margin_95", "seeds"])
    for row in rows:
        score = row.score if row.score and not row.not_ranked_because else (None, None)
        writer.writerow([*map(as_text, row.point.values()), *score, row.scored_seeds])
    return text.getvalue()
