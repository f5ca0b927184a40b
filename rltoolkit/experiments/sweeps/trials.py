"""The trials of a sweep: which are done, and how they rank. Their run folders are all the state that it has."""

import csv
import dataclasses
import io
import json
import math
import pathlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from rltoolkit.analysis.run_logs import Run
from rltoolkit.errors import InputError
from rltoolkit.monitoring.intervals import Estimate, estimate
from rltoolkit.nodes.plan import LOCAL
from rltoolkit.run_folder import folders

CHANGED = "extended or changed"


@dataclasses.dataclass(frozen=True)
class Trial:
    """One point of the search with one seed."""

    point: dict[str, str]  # each varied flag's value
    folder: pathlib.Path
    arguments: Sequence[str]  # of the `rltoolkit` command
    num_steps: int
    agent: Any
    settings: dict[str, Any]  # the other entries of config.json that its run must have
    num_actors: int  # 0 in one process
    outdated: bool = False  # its folder is still to be overwritten

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", "rltoolkit", *self.arguments]

    @property
    def log(self) -> pathlib.Path:
        return self.folder.with_suffix(".log")

    def check_folder(self) -> None:
        """Training would resume with changed hyperparameters, and the table would credit them with the old result."""
        if not (self.folder / folders.CONFIG).exists():
            return
        from rltoolkit.run_folder import records  # which loads JAX

        record = records.with_defaults(Run(self.folder).record, self.agent)
        wanted = json.loads(json.dumps({"agent": dataclasses.asdict(self.agent), **self.settings}))
        if record.get("max_num_actor_steps", 0) < self.num_steps:  # a run can be extended
            del wanted["max_num_actor_steps"]
        if summary := Run(self.folder).summary:
            wanted["actor nodes"] = self.num_actors
            record["actor nodes"] = summary["num_actors"] * (summary["launcher"] != LOCAL)
        if changes := records.differences({key: record.get(key) for key in wanted}, wanted):
            raise InputError(
                f"{self.folder} holds a run with other settings:\n  " + "\n  ".join(changes[:12]) + "\n"
                "Choose another --workdir, or pass --overwrite to start again."
            )

    def summary(self) -> dict[str, Any] | None:
        """If it has finished all its steps."""
        summary = {} if self.outdated else Run(self.folder).summary
        return summary if summary.get("status") == "finished" and summary["actor_steps"] >= self.num_steps else None


class Row(NamedTuple):
    point: dict[str, str]
    score: Estimate | None
    scored: int  # seeds
    seeds: int
    flaw: str  # why it is not ranked, or ""


def rank(trials: Sequence[Trial], metric: str) -> list[list[Row]]:
    """A ranking for each task, best first. Points that cannot be ranked come last."""
    tasks: dict[Any, dict[pathlib.Path, list[Trial]]] = {}
    for trial in trials:
        task = trial.settings["env_name"], trial.settings["eval_max_steps"]  # which both set the scale of a return
        tasks.setdefault(task, {}).setdefault(trial.folder.parent, []).append(trial)
    return [sorted((_row(seeds, metric) for seeds in points.values()), key=_order) for points in tasks.values()]


def _row(trials: Sequence[Trial], metric: str) -> Row:
    scores = [score for trial in trials if (score := (trial.summary() or {}).get(metric)) is not None]
    flaw = ""
    if len(scores) < len(trials):  # the seeds that did not crash may be the lucky ones
        flaw = "a seed has no result"
    elif any(Run(trial.folder).earlier_values for trial in trials):
        flaw = CHANGED
    return Row(trials[0].point, estimate(scores) if scores else None, len(scores), len(trials), flaw)


def _order(row: Row) -> float:
    return -row.score.mean if row.score and not row.flaw else math.inf


def as_table(rows: Sequence[Row], metric: str) -> str:
    from tabulate import tabulate

    cells = [
        ["" if row.flaw else place, *row.point.values(), row.score or "-", f"{row.scored}/{row.seeds}", row.flaw]
        for place, row in enumerate(rows, 1)
    ]
    headers = ["rank", *rows[0].point, metric, "seeds", "not ranked because"]
    width = len(headers) if any(row.flaw for row in rows) else len(headers) - 1
    return tabulate([list(map(str, each[:width])) for each in cells], headers[:width], disable_numparse=True)


def as_csv(rows: Sequence[Row], metric: str) -> str:
    """A point that is not ranked has no score here, so that no sort can put it first."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*rows[0].point, metric, "margin_95", "seeds"])
    for row in rows:
        score = row.score if row.score and not row.flaw else (None, None)
        writer.writerow([*row.point.values(), *score, row.scored])
    return text.getvalue()
