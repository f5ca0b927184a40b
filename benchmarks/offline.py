"""The scores of the offline agents, on data that this script records.

    python -m benchmarks.offline                        # every run that results/offline.json lacks
    python -m benchmarks.offline hopper --agents iql    # only some of them
    python -m benchmarks.offline --report               # only rewrite the table in docs/agents/offline.md

It trains a policy for each task, records it, and trains each agent on the recording with five seeds. Policies and
datasets are kept in .work/offline and each score is stored as it comes, so the same command carries on after an
interruption. It exits with 1 if a row misses its mark.
"""

import argparse
import dataclasses
import json
import pathlib
import re
import shutil
import statistics
import sys
from collections.abc import Iterator
from typing import Any

import rltoolkit
from rltoolkit import analysis, datasets, experiments

HERE = pathlib.Path(__file__).parent
WORK, RESULTS = HERE / ".work" / "offline", HERE / "results" / "offline.json"
PAGE = HERE.parent / "docs" / "agents" / "offline.md"
SEEDS, EPISODES = range(100, 105), 50
AGENTS = ("bc", "td3_bc", "iql", "cql")


@dataclasses.dataclass(frozen=True)
class Task:
    """A dataset, and how it is made.

    Attributes:
        env_name: Where it is recorded.
        source: The agent that is trained, with seed 0, to be recorded.
        hyperparameters: Its values that are not the defaults.
        settings: Of that agent's run. With `stop_at_return` it is half-trained, and its actions are sampled.
        episodes: How many are recorded.
    """

    env_name: str
    source: str
    hyperparameters: dict[str, Any]
    settings: dict[str, int]
    episodes: int

    @property
    def is_expert(self) -> bool:
        return "stop_at_return" not in self.settings

    @property
    def agents(self) -> tuple[str, ...]:
        return ("bc",) if self.is_expert else AGENTS


_PPO = {"hidden_sizes": (64, 64), "slow_noise": 0.0, "stiffness_cost": 0.0}
_LANDER = _PPO | {"max_batch_steps": 2_048, "num_minibatches": 8, "learning_rate": 1e-3}
_LANDER |= {"discount": 0.995, "gae_lambda": 0.97, "entropy_cost": 0.005}
_HOPPER = _PPO | {"discount": 0.99, "gae_lambda": 0.95, "entropy_cost": 0.0, "initial_std": 0.4}
_SAC = {"n_step": 1, "tau": 0.005, "final_learning_rate_scale": 1.0, "slow_noise": 0.0, "layer_norm": False}
_SAC |= {"normalize_observations": False, "normalize_rewards": False}

# A half-trained policy stops about halfway between the returns of random actions and of a trained policy.
TASKS = {
    "lunar_lander": Task(
        "LunarLander-v3", "ppo", _LANDER, {"num_envs": 16, "max_num_actor_steps": 250_000, "eval_episodes": 100}, 20
    ),
    "pendulum": Task("Pendulum-v1", "sac", _SAC, {"stop_at_return": -700, "eval_every": 250, "eval_episodes": 20}, 200),
    "hopper": Task(
        "Hopper-v5",
        "ppo",
        _HOPPER,
        {"num_envs": 16, "stop_at_return": 1_200, "eval_every": 10_000, "eval_episodes": 10},
        250,
    ),
}


def expert_lunar_lander() -> tuple[pathlib.Path, float]:
    """The folder of 20 expert episodes of LunarLander-v3, and the expert's mean return over 100 other episodes."""
    folder, about = recorded("lunar_lander")
    return folder, about["source_return"]


def recorded(name: str) -> tuple[pathlib.Path, dict[str, Any]]:
    """The folder of a task's dataset, and some figures about it. The first call makes it."""
    task, source, folder = TASKS[name], WORK / name / "source", (WORK / name / "dataset").resolve()
    summary = source / "summary.json"
    if not (summary.exists() and json.loads(summary.read_text())["status"] == "finished"):
        hyperparameters = task.hyperparameters | {"greedy_evaluation": task.is_expert}
        config = experiments.preset(task.source, task.env_name, hyperparameters=hyperparameters, **task.settings)
        experiments.run_experiment(dataclasses.replace(config, workdir=source), overwrite=True, quiet=True)
    if not folder.exists():
        analysis.record(source, folder, episodes=task.episodes, sample=not task.is_expert)
    trained, rewards = (
        json.loads(summary.read_text()),
        [each.rewards for each in datasets.from_minari(folder).episodes()],
    )
    return folder, {
        "source_steps": trained["actor_steps"],
        "source_return": round(trained["eval_return_mean"], 1),
        "episodes": len(rewards),
        "steps": sum(map(len, rewards)),
        "return": round(statistics.fmean(each.sum(dtype=float) for each in rewards), 1),
    }


def score(name: str, agent: str, seed: int, dataset: pathlib.Path) -> dict[str, Any]:
    """Trains with the agent's preset, and plays the final policy's likeliest actions."""
    workdir = WORK / name / f"{agent}_{seed}"
    config = experiments.preset(
        agent,
        TASKS[name].env_name,
        hyperparameters={} if agent == "td3_bc" else {"greedy_evaluation": True},
        dataset=dataset,
        seed=seed,
        eval_episodes=EPISODES,
        workdir=workdir,
    )
    result = experiments.run_experiment(config, overwrite=True, quiet=True)
    shutil.rmtree(workdir)
    return {
        "score": round(result.eval_return_mean, 1),
        "updates": result.learner_steps,
        "version": rltoolkit.__version__,
    }


def measure(results: dict[str, Any], name: str, agents: list[str]) -> None:
    """Makes the runs that `results` lacks, and stores each."""
    for agent in [each for each in TASKS[name].agents if each in agents]:
        for seed in SEEDS:
            if str(seed) in results.get(name, {}).get("runs", {}).get(agent, {}):
                continue
            dataset, about = recorded(name)
            stored = results.setdefault(name, {"data": about, "runs": {}})
            if stored["data"] != about:
                sys.exit(f"The stored scores of {name} are from another recording. Remove them from {RESULTS}.")
            run = stored["runs"].setdefault(agent, {})[str(seed)] = score(name, agent, seed, dataset)
            print(name, agent, seed, run, flush=True)
            partial = RESULTS.with_suffix(".partial")
            partial.write_text(json.dumps(results, indent=1) + "\n")
            partial.replace(RESULTS)


def rows(results: dict[str, Any]) -> Iterator[list[str]]:
    """For each agent on each dataset. On the half-trained ones, `bc` only sets the mark for the others."""
    for name, task in TASKS.items():
        if name not in results:
            continue
        data, runs = results[name]["data"], results[name]["runs"]
        scores = {agent: [run["score"] for run in runs.get(agent, {}).values()] for agent in task.agents}
        means = {agent: statistics.fmean(each) for agent, each in scores.items() if len(each) == len(SEEDS)}
        for agent in task.agents:
            if agent not in means or "bc" not in means:
                yield [task.env_name, f"`{agent}`", "", "", "", "", "**unfinished**"]
                continue
            mark = 0.9 * data["source_return"] if task.is_expert else max(data["return"], means["bc"])
            verdict = [f"{mark:.1f}", "pass" if means[agent] > mark else "**fail**"]
            yield [
                task.env_name,
                f"`{agent}`",
                f"{max(run['updates'] for run in runs[agent].values()):,}",
                ", ".join(f"{each:.1f}" for each in scores[agent]),
                f"{means[agent]:.1f}",
                *(verdict if task.is_expert or agent != "bc" else ["", ""]),
            ]


def fill_in(page: str, results: dict[str, Any]) -> str:
    """The page, with the tables of these results between its markers."""
    data = [["env", "recorded policy", "episodes", "steps", "mean return of the data"]]
    for name, task in TASKS.items():
        if about := results.get(name, {}).get("data"):
            source = f"`{task.source}` after {about['source_steps']:,} steps, which scored {about['source_return']}"
            data.append([task.env_name, source, str(about["episodes"]), f"{about['steps']:,}", str(about["return"])])
    scores = [["env", "agent", "updates", "each seed", "mean", "pass mark", "result"], *rows(results)]
    tables = [
        "\n".join(f"| {' | '.join(line)} |" for line in [top, ["---"] * len(top), *rest])
        for top, *rest in (data, scores)
    ]
    return re.sub(r"(?s)(?<=<!-- offline: start -->\n).*(?=<!-- offline: end -->)", "\n\n".join(tables) + "\n", page)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", nargs="?", choices=TASKS)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--report", action="store_true")
    flags = parser.parse_args()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    if not flags.report:
        for name in [flags.task] if flags.task else TASKS:
            measure(results, name, flags.agents)
    PAGE.write_text(fill_in(PAGE.read_text("utf-8"), results), "utf-8")
    print("\n".join("  ".join(row) for row in rows(results)))
    return int(any(row[-1] == "**fail**" for row in rows(results)))


if __name__ == "__main__":
    sys.exit(main())
