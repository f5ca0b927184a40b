"""Runs one workload in rltoolkit, through its public API, until it is stopped."""

import importlib
import json
import sys

import counting

from rltoolkit import experiments


def make_config(workload: dict, num_actors: int, workdir: str | None) -> experiments.ExperimentConfig:
    name, env_name = workload["algorithm"], workload["env"]
    agent = getattr(importlib.import_module(f"rltoolkit.agents.{name}"), name.upper())(**workload["agent"])
    return experiments.ExperimentConfig(
        agent=agent,
        environment_factory=lambda seed: counting.make(env_name),
        max_num_actor_steps=10**8,
        num_envs=workload["num_envs"] // max(1, num_actors),
        checkpoint_replay=False,
        workdir=workdir,
    )


def main(workload: dict, num_actors: int, workdir: str) -> None:
    config = make_config(workload, num_actors, workdir)
    if num_actors:
        experiments.run_distributed(config, num_actors, quiet=True)
    else:
        experiments.run_experiment(config, quiet=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
