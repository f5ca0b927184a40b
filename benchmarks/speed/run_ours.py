"""Runs one workload in rltoolkit, through its public API, until it is stopped."""

import importlib
import json
import sys

import counting

from rltoolkit import environments, experiments, specs


class CountedNative(environments.BatchedEnvironment):
    """The vector env that `--env_name` gives."""

    def __init__(self, name: str, seed: int, num_envs: int) -> None:
        self._env = environments.to_batched(environments.NamedEnvironment(name)(seed, num_envs), seed)
        self.spec, self.num_envs, self.close = self._env.spec, num_envs, self._env.close
        self._counts = counting.counters()
        self._slot = counting.take_slot(self._counts)

    def reset(self) -> specs.Step:
        return self._env.reset()

    def step(self, action) -> specs.Step:
        step = self._env.step(action)
        self._counts[self._slot] += sum(map(step.step_type.tobytes().count, (specs.MID, specs.LAST)))
        return step


def make_agent(workload: dict):
    name = workload["algorithm"]
    return getattr(importlib.import_module(f"rltoolkit.agents.{name}"), name.upper())(**workload["agent"])


def main(workload: dict, workdir: str, num_actors: int = 0, native: bool = False, **settings) -> None:
    def make_env(seed: int, num_envs: int):
        return CountedNative(workload["env"], seed, num_envs) if native else counting.make(workload)

    config = experiments.ExperimentConfig(
        agent=make_agent(workload),
        environment_factory=make_env,
        max_num_actor_steps=workload["steps"],
        num_envs=workload["num_envs"] // max(1, num_actors),
        seed=workload["seed"],
        checkpoint_replay=False,
        workdir=workdir,
        **settings,
    )
    if num_actors:
        experiments.run_distributed(config, num_actors, quiet=True)
    else:
        experiments.run_experiment(config, quiet=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2], **json.loads(sys.argv[3]))
