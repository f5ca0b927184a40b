"""`rltoolkit sweep`."""

import dataclasses
import re
import shlex
import typing
from collections.abc import Sequence
from typing import Any

from rltoolkit import experiments
from rltoolkit.cli import flag_parser, training_flags
from rltoolkit.errors import InputError, RunError
from rltoolkit.experiments.sweeps import ranking, search
from rltoolkit.experiments.sweeps.sweep import Options, SweepResult, flag_to_vary
from rltoolkit.fields import Flag, flags_of, parse, split_list, type_of

_USAGE = """usage: rltoolkit sweep NAME --vary.FLAG=VALUES... [FLAGS]

Trains once for each point of a search and each seed, and ranks the points. The same command resumes,
and flags left out keep the values of its runs.

  --vary.agent.n_step=1,3,5                  these values
  --vary.agent.hidden_sizes=64,64            one value of a flag that takes a list; repeat it for each
  --vary.agent.discount=0.9..0.999           a range, with --trials
  --vary.agent.learning_rate=log:1e-4..1e-2  likewise, uniform in the logarithm
  --sbatch.time=2:00:00                      with --slurm, any long option of sbatch"""


def command(argv: Sequence[str]) -> None:
    own = flags_of(Options)
    agent_name, words = training_flags.split_agent(argv, _USAGE, own)
    sbatch, words = flag_parser.split_sbatch(words)
    varied = [word for word in words if word.startswith("--vary")]
    values = training_flags.read(agent_name, [word for word in words if word not in varied], _USAGE, own)
    options = Options(**{name: values.pop(name) for name in own if name in values})
    space = _read_space(varied, agent_name)

    result = experiments.sweep(agent_name, space, flags=values, sbatch=sbatch, **dataclasses.asdict(options))

    if result.job and result.job.id:
        print(f"Submitted {len(result.unfinished)} runs as job {result.job.id}. For the table so far, add --dry_run.")
    elif result.job:
        print(f"Wrote the job for {len(result.unfinished)} runs as {result.job.script}, and submitted nothing.")
    elif options.dry_run:
        for trial in result.unfinished:
            print(f"  {shlex.join(trial.command)}")
    _print_rankings(result, options.rank_by)
    if result.failed:
        log = result.failed[0].log
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
        raise RunError(f"{len(result.failed)} of the runs failed. The same command retries them. {log} ends:\n{ending}")


def _print_rankings(result: SweepResult, metric: str) -> None:
    rows = [row for rows in result.rankings for row in rows]
    if not any(row.score for row in rows):
        if len(result.unfinished) < len(result.trials):
            print(f"No run has a value of {metric}. Choose another with --rank_by.")
        return
    for rows_of_env in result.rankings:
        print(f"\n{ranking.as_table(rows_of_env, metric)}")
    if any(row.scored_seeds > 1 for row in rows):
        print("± is the 95% confidence interval of the mean over seeds.")
    if any(row.not_ranked_because == ranking.CHANGED for row in rows):
        print("A run that was extended or changed is unlike a fresh one. To rank it, train it anew with --overwrite.")
    if result.csv:
        print(f"Wrote {result.csv}.")


def _read_space(words: Sequence[str], agent_name: str) -> search.Space:
    space: dict[str, Any] = {}
    for word in words:
        if not (match := re.fullmatch(r"--vary\.([\w.-]+)=(.*)", word)):
            raise InputError(f"Expected --vary.FLAG=VALUES, as in --vary.agent.n_step=1,3,5, but got {word!r}.")
        name, text = match[1].replace("-", "_"), match[2]
        values = _read_values(flag_to_vary(agent_name, name), text, f"--vary.{name}")
        if name in space and search.Range in (type(values), type(space[name])):
            raise InputError(f"--vary.{name} has a range, so it can be given only once.")
        space[name] = space[name] + values if name in space else values
    return space


def _read_values(flag: Flag, text: str, label: str) -> list[Any] | search.Range:
    kind = type_of(*flag)
    if typing.get_origin(kind) is tuple:
        return [parse(*flag, text, label)]
    if kind not in (int, float) or ".." not in text:
        return [parse(*flag, part, label) for part in split_list(text, label)]
    low, high = (parse(*flag, end, label) for end in text.removeprefix("log:").split("..", 1))
    return search.Range(low, high, log=text.startswith("log:"))
