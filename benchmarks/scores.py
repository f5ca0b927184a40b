"""Trains the rows of scores.toml and checks each against its pass mark.

    python benchmarks/scores.py                                    # everything that has no result yet
    python benchmarks/scores.py sac_pendulum --topology local --seeds 100 101
    python benchmarks/scores.py --report                           # trains nothing; rewrites docs/scores.md

Each run is stored as it ends, so the same command carries on after an interruption. A run that was cut short starts
again, unless its row `resumes`. The exit code is 1 if a selected row fails or lacks a seed.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import fcntl
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time

from rltoolkit import __version__, cli, experiments, toml
from rltoolkit.agents import registry
from rltoolkit.core import addon
from rltoolkit.experiments import preflight
from rltoolkit.experiments.requests.flags import words_of
from rltoolkit.run_folder import agent_values, earlier_defaults

HERE = pathlib.Path(__file__).resolve().parent
RESULTS, WORK = HERE / "results" / "scores", HERE / ".work" / "scores"
TABLE = toml.loads((HERE / "scores.toml").read_text("utf-8"))
TOPOLOGIES = ("local", "distributed")  # of a row that names none. A row on an env in JAX may name "compiled"
FIRST_SEED, NUM_SEEDS, NUM_SLOW_SEEDS, SLOW_SECONDS = 100, 5, 3, 300
EPISODES, CURVE_POINTS = 50, 40
MARGIN = 64  # a run ends on a whole step of its envs, so it may pass num_steps by a few


@dataclasses.dataclass(frozen=True)
class Cell:
    """One row of the table in one topology, and the file that holds its results."""

    name: str
    topology: str

    def __str__(self) -> str:
        return f"{self.name}.{self.topology}"

    @property
    def row(self) -> dict:
        return TABLE["rows"][self.name]

    @property
    def path(self) -> pathlib.Path:
        return RESULTS / f"{self}.json"

    @property
    def num_actors(self) -> int:
        return 2 if self.topology == "distributed" else 1

    def config(self) -> experiments.ExperimentConfig:
        """The row's preset, kept within its budget."""
        distributed = self.topology == "distributed"
        config = experiments.preset(self.row["agent"], self.row["env_name"], distributed=distributed)
        agent = config.agent
        if getattr(agent, "greedy_evaluation", True) is None:  # a score is of one way to play, not the better of two
            agent = addon.with_values(agent, {"greedy_evaluation": True})
        num_envs = config.num_envs or preflight.default_num_envs(agent, self.num_actors)
        most = self.row["budget"] - (max(MARGIN, num_envs) if num_envs > 1 else 0)
        steps = min(self.row.get("steps", config.max_num_actor_steps), most)
        return dataclasses.replace(config, agent=agent, num_envs=num_envs, max_num_actor_steps=steps)

    @property
    def flags(self) -> list[str]:
        """The flags with which the command runs that config."""
        config = self.config()
        values = {"env_name": self.row["env_name"], "num_steps": config.max_num_actor_steps, "eval_episodes": EPISODES}
        if "env_wrappers" in self.row:
            values["env_wrappers"] = self.row["env_wrappers"]
        if hasattr(config.agent, "greedy_evaluation"):
            values["agent.greedy_evaluation"] = config.agent.greedy_evaluation
        if self.topology == "compiled":
            values["compiled"] = True
        if self.topology == "distributed":
            values["run_distributed"] = True
        return words_of(values)

    def command(self, seeds: list[int]) -> list[str]:
        """The words after `rltoolkit` that train one seed, or several side by side."""
        chosen = f"--seeds={','.join(map(str, seeds))}" if len(seeds) > 1 else f"--seed={seeds[0]}"
        return ["train", self.row["agent"], *self.flags, chosen]

    @property
    def tuning(self) -> str:
        """`preset` if the task's preset sets any hyperparameter, and else `defaults` with any number of envs."""
        distributed = self.topology == "distributed"
        tuned, plain = (
            experiments.preset(self.row["agent"], name, distributed=distributed)
            for name in (self.row["env_name"], "Untuned-v0")
        )
        if tuned.agent != plain.agent:
            return "preset"
        return "defaults" if tuned.num_envs == plain.num_envs else f"defaults, {tuned.num_envs * self.num_actors} envs"

    def settings(self) -> dict:
        """The values that decide what a run learns, defaults included."""
        config, flags = self.config(), cli.parse_flags(self.row["agent"], self.flags)
        agent = addon.sized_for(config.agent, self.num_actors * config.num_envs)
        preset = {f"agent.{name}": value for name, value in flags.hyperparameters.items()} | flags.settings
        preset = {name: value for name, value in preset.items() if name not in ("workdir", "label")}
        preset["num_envs"] = config.num_envs
        hyperparameters = agent_values.side_by_side(dataclasses.asdict(agent))
        values = preset | {f"agent.{name}": value for name, value in hyperparameters.items()}
        values |= {"agent": self.row["agent"], "env_name": self.row["env_name"]}
        unused = ["max_unroll_length", "max_batch_steps"]  # they only choose unroll_length
        if getattr(agent, "head", "categorical") != "categorical":
            unused += ["v_min", "v_max"]
        if not self.row.get("continuous"):
            unused += ["stiffness_cost", "min_std_scale"]
        values = {name: value for name, value in values.items() if name.removeprefix("agent.") not in unused}
        return json.loads(json.dumps(values, sort_keys=True))

    def runs(self) -> dict[int, dict]:
        """The stored runs by seed, or none if a setting has changed since.

        A hyperparameter that the agent has gained since is no change if it has the value that keeps the old behaviour.
        """
        if not self.path.exists():
            return {}
        stored = json.loads(self.path.read_text("utf-8"))
        gained = earlier_defaults.added(registry.agent_class(self.row["agent"]))
        then = {f"agent.{name}": value for name, value in gained.items()} | stored["settings"]
        if any(value != then.get(name, value) for name, value in self.settings().items()):
            return {}
        return {run["seed"]: run for run in stored["runs"]}

    def store(self, run: dict, settings: dict) -> None:
        RESULTS.mkdir(parents=True, exist_ok=True)
        with open(WORK / ".lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            runs = self.runs() | {run["seed"]: run}
            lines = ",\n".join(f"  {json.dumps(runs[seed])}" for seed in sorted(runs))
            head = f'"settings": {json.dumps(settings)}'
            partial = self.path.with_suffix(".partial")
            partial.write_text(f'{{{head},\n "runs": [\n{lines}\n]}}\n', "utf-8")
            partial.replace(self.path)

    def verdict(self) -> tuple[str, float | None]:
        """One of pass, FAIL, incomplete, out of date and not run, with the mean score so far."""
        runs = self.runs()
        if not runs:
            return "out of date" if self.path.exists() else "not run", None
        mean = statistics.fmean(run["score"] for run in runs.values())
        if self.missing_seeds():
            return "incomplete", mean
        passes = mean >= self.row["pass_mark"]
        if "solved_seeds" in self.row:
            fewest, most = self.row["solved_seeds"]
            passes = fewest <= sum(run["score"] >= self.row["pass_mark"] for run in runs.values()) <= most
        return "pass" if passes else "FAIL", mean

    @property
    def seeds(self) -> range:
        first = self.row.get("first_seed", FIRST_SEED)
        return range(first, first + self.row.get("num_seeds", NUM_SEEDS))

    def missing_seeds(self) -> list[int]:
        """Five seeds are needed unless the row says otherwise, or three if a run takes over five minutes."""
        runs = self.runs()
        slow = runs and statistics.fmean(run["seconds"] for run in runs.values()) > SLOW_SECONDS
        return [seed for seed in self.seeds[: NUM_SLOW_SEEDS if slow else None] if seed not in runs]

    @property
    def requirement(self) -> str:
        """The pass mark in words."""
        mark = f"{self.row['pass_mark']:,}"
        if "solved_seeds" not in self.row:
            return mark
        fewest, most = self.row["solved_seeds"]
        return f"{mark} on {fewest} seeds" if most else f"{mark} on no seed"


def all_cells() -> list[Cell]:
    return [Cell(name, each) for name, row in TABLE["rows"].items() for each in row.get("topologies", TOPOLOGIES)]


def score(row: dict, summary: dict) -> float:
    if summary["eval_episodes"] < EPISODES:
        raise RuntimeError(f"only {summary['eval_episodes']} of {EPISODES} evaluation episodes ended")
    if "success_above" in row:
        return statistics.fmean(value > row["success_above"] for value in summary["eval_returns"])
    return summary[row.get("metric", "eval_return_mean")] / row.get("reward_factor", 1)


def learning_curve(metrics: list[dict], steps: int, factor: float = 1) -> list[list[float]]:
    """[env steps, mean return of the training episodes that ended since the point before]."""
    bins, episodes = collections.defaultdict(list), 0
    for line in metrics:
        if "episode_return" in line:
            point = -(-line["actor_steps"] * CURVE_POINTS // steps)
            bins[point].append((line["actor_steps"], line["episode_return"] / factor, line["episodes"] - episodes))
            episodes = line["episodes"]
    return [
        [lines[-1][0], round(sum(mean * count for _, mean, count in lines) / sum(count for *_, count in lines), 2)]
        for lines in bins.values()
    ]


def train(cell: Cell, seeds: list[int]) -> None:
    """Runs one seed, or several side by side, and stores their results."""
    settings = cell.settings()
    workdir, log = WORK / f"{cell}.{seeds[0]}", WORK / f"{cell}.{seeds[0]}.log"
    command = [sys.executable, "-m", "rltoolkit", *cell.command(seeds), f"--workdir={workdir}"]
    began_with = WORK / f"{cell}.{seeds[0]}.json"  # a resume would keep a run's own settings, however outdated
    resumes = cell.row.get("resumes") and began_with.exists() and json.loads(began_with.read_text("utf-8")) == settings
    began_with.write_text(json.dumps(settings), "utf-8")
    command += [f"--overwrite={not resumes}", "--checkpoint_replay=false", "--keep_checkpoints=1"]
    started = time.monotonic()
    with open(log, "w") as output:
        process = subprocess.Popen(command, cwd=HERE.parent, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"exit code {process.returncode}. {log} ends:\n{log.read_text('utf-8')[-1500:]}")
    if cell.settings() != settings:
        raise RuntimeError("the preset changed during the run")
    # Capped by CPU time, so that a busy machine does not make a run count as slow.
    seconds = round(min(time.monotonic() - started, usage.ru_utime + usage.ru_stime) / len(seeds))
    for seed in seeds:
        run = result(cell, seed, workdir / f"seed_{seed}" if len(seeds) > 1 else workdir, seconds)
        cell.store(run, settings)
        print(f"{cell} seed {seed}: {run['score']:g} after {run['steps']:,} steps, {seconds} s", flush=True)


def result(cell: Cell, seed: int, workdir: pathlib.Path, seconds: int) -> dict:
    summary = json.loads((workdir / "summary.json").read_text("utf-8"))
    if summary["actor_steps"] > cell.row["budget"]:
        raise RuntimeError(f"the run took {summary['actor_steps']:,} steps, which is over its budget")
    metrics = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text("utf-8").splitlines()]
    return {
        "seed": seed,
        "version": __version__,
        "score": round(score(cell.row, summary), 3),
        "steps": summary["actor_steps"],
        "seconds": round(summary["seconds"]) if cell.row.get("resumes") else seconds,  # over all launches
        "curve": learning_curve(metrics, summary["actor_steps"], cell.row.get("reward_factor", 1)),
    }


def complete(cell: Cell, seeds: list[int] | None) -> None:
    """Runs the given seeds, or those that the cell needs, unless they are stored."""
    try:
        while todo := [seed for seed in seeds or cell.missing_seeds() if seed in set(cell.seeds) - cell.runs().keys()]:
            train(cell, todo if cell.topology == "compiled" else todo[:1])
    except RuntimeError as error:
        print(f"{cell}: {error}", file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(TABLE['rows'])}")
    parser.add_argument("--topology", choices=[*TOPOLOGIES, "compiled"], help="default: all that a row has")
    parser.add_argument("--seeds", nargs="+", type=int, help="some of a row's seeds. default: those that it needs")
    parser.add_argument("--jobs", type=int, default=1, help="rows or topologies to train side by side (default: 1)")
    parser.add_argument("--report", action="store_true", help="rewrite docs/scores.md from the stored results")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in TABLE["rows"]]:
        parser.error(f"there is no row {unknown[0]}. Choose from {', '.join(TABLE['rows'])}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")

    everything = all_cells()
    cells = [c for c in everything if c.name in (options.rows or [c.name]) and options.topology in (None, c.topology)]
    WORK.mkdir(parents=True, exist_ok=True)
    if options.report:
        import scores_report

        scores_report.write(everything, TABLE["sources"], HERE.parent / "docs" / "scores.md")
    else:
        with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(lambda cell: complete(cell, options.seeds), cells))

    verdicts = {cell: cell.verdict() for cell in cells}
    for cell, (verdict, mean) in verdicts.items():
        print(f"{cell!s:32}{verdict:13}" + ("" if mean is None else f"{mean:.5g}, needs {cell.requirement}"))
    return int(any(verdict != "pass" for verdict, _ in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
