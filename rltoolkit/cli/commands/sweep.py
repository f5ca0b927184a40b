"""`rltoolkit sweep`."""

import dataclasses
import hashlib
import math
import pathlib
import re
import shlex
import typing
from collections.abc import Sequence
from typing import Any, Literal

from rltoolkit.analysis import output_files, run_logs
from rltoolkit.cli import flag_parser, requests
from rltoolkit.cli.commands import train
from rltoolkit.cli.config_file import Recorded
from rltoolkit.cli.requests import Request
from rltoolkit.errors import InputError, RunError, suggest
from rltoolkit.experiments.sweeps import search
from rltoolkit.experiments.sweeps.jobs import Job, run_jobs
from rltoolkit.experiments.sweeps.sbatch import submit_array
from rltoolkit.experiments.sweeps.trials import CHANGED, Trial, as_csv, as_table, rank
from rltoolkit.fields import Checked, param, parse, split_list, type_of
from rltoolkit.system.machine import usable_cores

_USAGE = """usage: rltoolkit sweep NAME --vary.FLAG=VALUES... [FLAGS]

Trains once for each point of a search and each seed, and ranks the points. The same command resumes,
and flags left out keep the values of its runs.

  --vary.agent.n_step=1,3,5                  these values
  --vary.agent.hidden_sizes=64,64            one value of a flag that takes a list; repeat it for each
  --vary.agent.discount=0.9..0.999           a range, with --trials
  --vary.agent.learning_rate=log:1e-4..1e-2  likewise, uniform in the logarithm
  --sbatch.time=2:00:00                      with --slurm, any long option of sbatch"""
_NOT_VARIED = {"seed": "Use --seeds.", **dict.fromkeys(("workdir", "config", "overwrite"), "Give it one value.")}
_MOST_TRIALS = 10_000

Point = dict[str, Any]  # a value for each varied flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Checked):
    seeds: tuple[int, ...] = param((0,), "The seeds to train each point with.", low=0)
    trials: int | None = param(None, "Points to draw at random. None: the whole grid.", low=1, high=_MOST_TRIALS)
    search_seed: int = param(0, "For those draws.", low=0)
    rank_by: Literal["eval_return_mean", "train_return_mean", "steps_per_second"] = param(
        "eval_return_mean", "The entry of summary.json to rank by."
    )
    jobs: int | None = param(None, "Runs at a time. None: one for each core, or one if they are distributed.", low=1)
    slurm: bool = param(False, "Submit the unfinished runs as a Slurm array. Add --dry_run for the table.")
    dry_run: bool = param(False, "Start nothing: list the unfinished runs, and show the table so far.")


def command(argv: Sequence[str]) -> None:
    own = flag_parser.flags_of(Options)
    agent_name, rest = train.split_agent(argv, _USAGE, own)
    sbatch, rest = flag_parser.split_sbatch(rest)
    varied = [word for word in rest if word.startswith("--vary")]
    request = requests.read(agent_name, [word for word in rest if word not in varied], _USAGE, own)
    given = request.given()
    if "seed" in given:
        given.setdefault("seeds", (given["seed"],))
    options = Options(**{name: given[name] for name in own if name in given})
    request = request.without(*own)
    if sbatch and not options.slurm:
        raise InputError(f"--sbatch.{sbatch[0][2:]} is for a sweep on Slurm. Add --slurm, or leave it out.")
    points = _points(_read_space(varied, agent_name), options)
    folder = pathlib.Path(given.get("workdir") or requests.default_folder(f"sweep_{agent_name}_{request.task()}"))
    folder = folder.expanduser()
    earlier = {} if given.get("overwrite") else _earlier_runs(agent_name, points, folder)
    trials = [
        _trial(dataclasses.replace(request, resumed=earlier.get(_task_of(point))), point, seed, folder)
        for point in points
        for seed in dict.fromkeys(options.seeds)
    ]
    if not given.get("overwrite"):
        for trial in trials:
            trial.check_folder()
    pending = [trial for trial in trials if given.get("overwrite") or not trial.summary()]
    print(f"{len(trials)} runs in {folder}, of which {len(trials) - len(pending)} have finished.", flush=True)
    failed = []
    if pending and options.slurm:
        _submit(pending, folder, sbatch, options.dry_run)
    elif options.dry_run:
        print("".join(f"  {shlex.join(trial.command)}\n" for trial in pending), end="")
    elif pending:
        failed = _run(pending, options.jobs or (1 if given.get("run_distributed") else usable_cores()))
    # Under --overwrite, a folder that has not been run again holds an earlier sweep's result.
    outdated = (pending if options.slurm or options.dry_run else failed) if given.get("overwrite") else []
    _show_ranking([dataclasses.replace(trial, outdated=trial in outdated) for trial in trials], options, folder)
    if failed:
        ending = "\n".join(failed[0].log.read_text(errors="replace").splitlines()[-5:])
        raise RunError(
            f"{len(failed)} of the runs failed. The same command retries them. {failed[0].log} ends:\n{ending}"
        )


def _show_ranking(trials: Sequence[Trial], options: Options, folder: pathlib.Path) -> None:
    rankings = rank(trials, options.rank_by)
    rows = [row for ranking in rankings for row in ranking]
    if not any(row.score for row in rows):
        if any(trial.summary() for trial in trials):
            print(f"No run has a value of {options.rank_by}. Choose another with --rank_by.")
        return
    for ranking in rankings:
        print(f"\n{as_table(ranking, options.rank_by)}")
    if any(row.scored > 1 for row in rows):
        print("± is the 95% confidence interval of the mean over seeds.")
    if any(row.flaw == CHANGED for row in rows):
        print("A run that was extended or changed is unlike a fresh one. To rank it, train it anew with --overwrite.")
    if not options.dry_run:
        subjects = [options.rank_by, *[str(trial.folder.relative_to(folder)) for trial in trials]]
        print(f"Wrote {output_files.renew(folder / 'results.csv', as_csv(rows, options.rank_by), subjects)}.")


def _earlier_runs(agent_name: str, points: Sequence[Point], sweep: pathlib.Path) -> dict[Any, Recorded]:
    """A run of this search for each task. Flags left out keep its values, in new runs too, so that all are alike."""
    earlier = {}
    for point in points:
        for folder in sorted(_folder_of(point, sweep).glob("seed_*")):
            if _task_of(point) not in earlier and (run := requests.recorded_in(folder, agent_name)):
                earlier[_task_of(point)] = run
    return earlier


def _task_of(point: Point) -> tuple[Any, ...]:
    """The varied flags that choose a preset."""
    return point.get("env_name"), point.get("run_distributed")


def _read_space(words: Sequence[str], agent_name: str) -> search.Space:
    known, space = requests.flags_of_agent(agent_name), dict[str, Any]()
    for word in words:
        if not (match := re.fullmatch(r"--vary\.([\w.-]+)=(.*)", word)):
            raise InputError(f"Expected --vary.FLAG=VALUES, as in --vary.agent.n_step=1,3,5, but got {word!r}.")
        flag, text = match[1].replace("-", "_"), match[2]
        if flag not in known or flag in _NOT_VARIED:
            raise InputError(f"Cannot vary {flag!r}. {_NOT_VARIED.get(flag) or suggest(flag, known)}")
        values = _read_values(*known[flag], text, f"--vary.{flag}")
        if flag in space and search.Range in (type(values), type(space[flag])):
            raise InputError(f"--vary.{flag} has a range, so it can be given only once.")
        space[flag] = space[flag] + values if flag in space else values
    return space


def _read_values(cls: Any, name: str, text: str, label: str) -> list[Any] | search.Range:
    kind = type_of(cls, name)
    if typing.get_origin(kind) is tuple:
        return [parse(cls, name, text, label)]
    if kind not in (int, float) or ".." not in text:
        return [parse(cls, name, part, label) for part in split_list(text, label)]
    log = text.startswith("log:")
    low, high = (parse(cls, name, end, label) for end in text.removeprefix("log:").split("..", 1))
    if None in (low, high) or low >= high or (log and low <= 0):
        raise InputError(f"{label} must run from a lower number{' above 0' * log} to a higher, but it is {text!r}.")
    return search.Range(low, high, log)


def _points(space: search.Space, options: Options) -> list[Point]:
    if not options.seeds:
        raise InputError("--seeds needs at least one seed, as in --seeds=0,1,2.")
    if options.trials:
        return search.draws(space, options.trials, options.search_seed)
    if ranges := [flag for flag, values in space.items() if isinstance(values, search.Range)]:
        raise InputError(f"--vary.{ranges[0]} is a range. Say how many points to draw, as in --trials=20.")
    if (size := math.prod(map(len, space.values()))) > _MOST_TRIALS:
        raise InputError(f"The grid has {size:,} points. Draw some of them, as with --trials=100.")
    return search.grid(space)


def _folder_of(point: Point, sweep: pathlib.Path) -> pathlib.Path:
    """It is named after its values, so that a search can grow without moving any."""
    values = [f"{flag.removeprefix('agent.')}={flag_parser.as_text(point[flag])}" for flag in sorted(point)]
    plain = ",".join(values) or "defaults"
    name = re.sub(r"[^\w.,=+-]", "_", plain)[:150]
    if name != plain:
        name += f"_{hashlib.sha256(plain.encode()).hexdigest()[:8]}"
    return sweep / name


def _trial(request: Request, point: Point, seed: int, sweep: pathlib.Path) -> Trial:
    folder = _folder_of(point, sweep) / f"seed_{seed}"
    request = request.choosing(point | {"seed": seed, "workdir": str(folder)})
    idle = requests.idle_flags(request.chosen, request.values())
    request = request.without(*[flag for flag, other in idle.items() if other in point])  # other points use them
    flags = train.make_flags(request)
    config, launch = train.make_config(flags), flags._launch
    settings = run_logs.essentials(dataclasses.asdict(config._settings())) | {"eval_episodes": config.eval_episodes}
    words = flag_parser.as_words(request.without("overwrite").chosen) + (["--overwrite"] if launch.overwrite else [])
    if request.copied:
        words.append(f"--config={request.copied.path}")
    elif request.resumed and not requests.recorded_in(folder, request.agent_name):
        words.append(f"--config={request.resumed.path}")
    return Trial(
        point={flag: flag_parser.as_text(value) for flag, value in point.items()},
        folder=folder,
        arguments=["train", request.agent_name, *words],
        num_steps=config.max_num_actor_steps,
        agent=config.agent,
        settings={"env_name": flags.env_name, **settings},
        num_actors=(launch.num_actors or 2) if launch.run_distributed else 0,
    )


def _submit(trials: Sequence[Trial], folder: pathlib.Path, sbatch: Sequence[str], dry_run: bool) -> None:
    job = submit_array([trial.command for trial in trials], folder, sbatch, dry_run)
    if job.id:
        print(f"Submitted {len(trials)} runs as job {job.id}. For the table so far, add --dry_run.")
    else:
        print(f"Wrote the job for {len(trials)} runs as {job.script}, and submitted nothing.")


def _run(trials: Sequence[Trial], at_once: int) -> list[Trial]:
    """Returns those that failed."""
    codes: dict[int, int] = {}

    def report(index: int, code: int) -> None:
        codes[index] = code
        outcome = "finished" if code == 0 else "failed" if code in (1, 2) else "stopped"
        print(f"[{len(codes)}/{len(trials)}] {outcome} {trials[index].folder}", flush=True)

    run_jobs([Job(trial.arguments, trial.log) for trial in trials], at_once, report)
    return [trials[index] for index, code in codes.items() if code]
