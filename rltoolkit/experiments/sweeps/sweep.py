"""Trains once for each point of a search and each seed, and ranks the points."""

import dataclasses
import math
import os
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rltoolkit.agents import registry
from rltoolkit.errors import InputError, suggest
from rltoolkit.experiments import output_files, presets
from rltoolkit.experiments.requests.flags import training_flags
from rltoolkit.experiments.requests.request import Request
from rltoolkit.experiments.sweeps import ranking, search
from rltoolkit.experiments.sweeps.jobs import Job, run_jobs
from rltoolkit.experiments.sweeps.sbatch import SlurmJob, check_words, submit_array
from rltoolkit.experiments.sweeps.trials import Trial, make_trials
from rltoolkit.fields import Checked, Flag, check_value, param, type_of
from rltoolkit.system import machine, streams

Metric = Literal["eval_return_mean", "train_return_mean", "steps_per_second"]
_NOT_VARIED = {"seed": "Use --seeds.", **dict.fromkeys(("workdir", "config", "overwrite"), "Give it one value.")}
_MOST_POINTS = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Checked):
    """The arguments of `sweep` that are plain data. Each is also a flag."""

    seeds: tuple[int, ...] | None = param(None, "The seeds to train each point with. None: only --seed.", low=0)
    trials: int | None = param(None, "Points to draw at random. None: the whole grid.", low=1, high=_MOST_POINTS)
    search_seed: int = param(0, "The seed for drawing those points.", low=0)
    rank_by: Metric = param("eval_return_mean", "The entry of summary.json to rank by.")
    jobs: int | None = param(None, "Runs at a time. None: one for each core, or one if they are distributed.", low=1)
    slurm: bool = param(False, "Submit the unfinished runs as a Slurm array. Add --dry_run for the table.")
    dry_run: bool = param(False, "Start nothing: list the unfinished runs, and show the table so far.")


@dataclasses.dataclass(frozen=True)
class SweepResult:
    """Where a sweep stands.

    Attributes:
        workdir: The folder of its runs.
        trials: Its runs, each with its `point` and its run `folder`.
        unfinished: Those of them that have no result yet.
        failed: Those of them that have just failed. The file `log` of each holds its output.
        rankings: For each env, a row for each point, best first. A row has the `point`, its `score` over the seeds
            as a `mean` and the `margin` of a 95% interval, and `not_ranked_because`, which is empty if it is ranked.
        csv: The file that holds the rankings. None in a dry run, and while no run has a score.
        job: With `slurm`, the job that was written for the unfinished runs.
    """

    workdir: pathlib.Path
    trials: list[Trial]
    unfinished: list[Trial]
    failed: list[Trial]
    rankings: list[list[ranking.Row]]
    csv: pathlib.Path | None
    job: SlurmJob | None


def sweep(
    agent_name: str,
    vary: search.Space,
    *,
    flags: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    trials: int | None = None,
    search_seed: int = 0,
    rank_by: Metric = "eval_return_mean",
    jobs: int | None = None,
    slurm: bool = False,
    sbatch: Sequence[str] = (),
    dry_run: bool = False,
) -> SweepResult:
    """Trains a built-in agent once for each point of a search and each seed, and ranks the points.

    Each run is a `rltoolkit train` process, so values go by the names of its flags. A line is printed as each run
    ends, and one that fails does not stop the others. The same call again goes on with the unfinished runs.

    Args:
        agent_name: Such as `dqn`.
        vary: For each flag to search, a list of values or a `Range`, as in `{"agent.n_step": [1, 3, 5]}`.
        flags: The values that all runs share, as in `{"env_name": "Acrobot-v1", "num_steps": 50_000}`. Here
            `workdir` is the folder of the whole sweep, by default `runs/sweep_AGENT_ENV`.
        seeds: The seeds to train each point with. None: only the flag `seed`.
        trials: How many points to draw at random. None: the whole grid.
        search_seed: The seed for drawing those points.
        rank_by: The entry of summary.json to rank by.
        jobs: Runs at a time. None: one for each core, or one if they are distributed.
        slurm: Submit the unfinished runs as a Slurm array, and return at once.
        sbatch: With `slurm`, long options of sbatch, such as `--time=2:00:00`.
        dry_run: Start nothing, and only say where the sweep stands.

    Raises:
        InputError: A value is not allowed, or the folder holds a run with other settings. Nothing has started.
        KeyboardInterrupt: Ctrl-C, after the runs in progress have saved.
    """
    options = Options(
        seeds=tuple(seeds) if isinstance(seeds, Iterable) else seeds,
        trials=trials,
        search_seed=search_seed,
        rank_by=rank_by,
        jobs=jobs,
        slurm=slurm,
        dry_run=dry_run,
    )
    registry.agent_class(agent_name)  # refuses any other name
    for label, mapping in {"vary": vary, "flags": flags or {}}.items():
        if not isinstance(mapping, Mapping):
            raise InputError(f"{label} must be a dict with the names of flags as its keys, but it is {mapping!r:.80}.")
    check_words(sbatch, "sbatch")
    if sbatch and not slurm:
        option = sbatch[0].removeprefix("--")
        raise InputError(f"--sbatch.{option} is for a sweep on Slurm. Add --slurm, or leave it out.")
    if options.seeds == ():
        raise InputError("--seeds needs at least one seed, as in --seeds=0,1,2.")
    flags = {name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in (flags or {}).items()}
    request = Request.from_flags(agent_name, flags)
    given, points = request.given(), _points(_checked_space(agent_name, vary), options)
    workdir = given.get("workdir") or presets.default_workdir("sweep", agent_name, request.env_name())
    folder = pathlib.Path(workdir).expanduser()
    runs = make_trials(request, points, options.seeds or (request.seed(),), folder)
    pending = [run for run in runs if not run.summary()]
    job, failed = None, []
    with streams.guard():
        print(f"{len(runs)} runs in {folder}, of which {len(runs) - len(pending)} have finished.", flush=True)
        if pending and slurm:
            job = submit_array([run.command for run in pending], folder, sbatch, dry_run)
        elif pending and not dry_run:
            failed = _run(pending, options.jobs or (1 if given.get("run_distributed") else machine.usable_cores()))
            runs = [run if run in failed else dataclasses.replace(run, is_outdated=False) for run in runs]

    rankings, csv = ranking.rank(runs, rank_by), None
    rows = [row for rows in rankings for row in rows]
    if any(row.score for row in rows) and not dry_run:
        subjects = [rank_by, *[str(run.folder.relative_to(folder)) for run in runs]]
        csv = output_files.renew(folder / "results.csv", ranking.as_csv(rows, rank_by), subjects)
    return SweepResult(folder, runs, [run for run in runs if not run.summary()], failed, rankings, csv, job)


def flag_to_vary(agent_name: str, name: str) -> Flag:
    """The flag of training that has this name. Refuses one that a sweep cannot vary."""
    known = training_flags(agent_name)
    if name not in known or name in _NOT_VARIED:
        raise InputError(f"Cannot vary {name!r}. {_NOT_VARIED.get(name) or suggest(name, known)}")
    return known[name]


def _checked_space(agent_name: str, vary: search.Space) -> search.Space:
    """With every value in the type of its field."""
    space: dict[str, Sequence[Any] | search.Range] = {}
    for name, values in vary.items():
        flag, label = flag_to_vary(agent_name, name), f"--vary.{name}"
        if isinstance(values, search.Range):
            low, high = (check_value(*flag, end, label) for end in (values.low, values.high))
            if type_of(*flag) not in (int, float) or None in (low, high) or low >= high or (values.log and low <= 0):
                lower = "a lower number above 0" if values.log else "a lower number"
                raise InputError(f"{label} must run from {lower} to a higher, but it runs from {low} to {high}.")
            space[name] = search.Range(low, high, values.log)
        elif isinstance(values, list | tuple | range | np.ndarray) and len(values):
            space[name] = [check_value(*flag, value, label) for value in values]
        else:
            raise InputError(f"To vary {name}, give a list of values or a Range, not {values!r:.80}.")
    return space


def _points(space: search.Space, options: Options) -> list[search.Point]:
    if options.trials:
        return search.draws(space, options.trials, options.search_seed)
    if ranges := [name for name, values in space.items() if isinstance(values, search.Range)]:
        raise InputError(f"--vary.{ranges[0]} is a range. Say how many points to draw, as in --trials=20.")
    if (size := math.prod(map(len, space.values()))) > _MOST_POINTS:
        raise InputError(f"The grid has {size:,} points. Draw some of them, as with --trials=100.")
    return search.grid(space)


def _run(trials: Sequence[Trial], at_once: int) -> list[Trial]:
    """Runs the trials on this machine, and returns those that failed."""
    exit_codes: dict[int, int] = {}

    def report(index: int, code: int) -> None:
        exit_codes[index] = code
        outcome = {0: "finished", 1: "failed", 2: "failed"}.get(code, "stopped")
        print(f"[{len(exit_codes)}/{len(trials)}] {outcome} {trials[index].folder}", flush=True)

    run_jobs([Job(trial.arguments, trial.log) for trial in trials], at_once, report)
    return [trials[index] for index, code in exit_codes.items() if code]
