"""The actor node: steps a batch of envs with the newest policy, and writes what happens to replay."""

import math
import time
from typing import Any

import numpy as np

from rltoolkit._errors import InputError
from rltoolkit.adders import Adder
from rltoolkit.agents._actor import Actor
from rltoolkit.agents._model import Model
from rltoolkit.agents._priorities import InitialPriorities
from rltoolkit.environment_loop import EnvironmentLoop, Episode
from rltoolkit.environments import BatchedEnvironment
from rltoolkit.environments._factory import make_batch
from rltoolkit.experiments import _replay_node
from rltoolkit.experiments._config import ExperimentConfig
from rltoolkit.experiments._learner_node import fetch_policy
from rltoolkit.experiments._messages import ActorReport, Turn
from rltoolkit.experiments._plan import LOCAL, Plan, seeds
from rltoolkit.launch._graph import Status, Waiting
from rltoolkit.replay import Prioritized
from rltoolkit.replay._rows import Chunk

SLICE_SECONDS = 0.2  # a turn is taken in slices, so that a slow env delays neither a stop nor a heartbeat


def make_environment(
    config: ExperimentConfig, plan: Plan, env_seeds: list[int], first_index: int, evaluation: bool
) -> BatchedEnvironment:
    """One node's envs. Staggered starts take their places in one line, in the order of `env_index`."""
    interval = config.env_start_interval
    time.sleep(interval * (bool(first_index) if plan.launcher == LOCAL else first_index))
    env = make_batch(config.environment_factory, env_seeds, first_index, evaluation, interval)
    if env.spec != plan.spec or not (evaluation or env.num_envs == plan.num_envs):
        env.close()
        raise InputError(
            f"The factory made {env.num_envs} envs of {env.spec} from env_index {first_index}, but the run was "
            f"planned for {plan.num_envs} of {plan.spec}. Make it give the same spaces and sizes on every call."
        )
    return env


class ActorNode:
    def __init__(
        self, config: ExperimentConfig, plan: Plan, index: int, coordinator: Any, learner: Any, replay: Any
    ) -> None:
        self._name, self._plan, self._coordinator, self._learner = (
            f"actor_{index}",
            plan,
            coordinator,
            learner,
        )
        actor_seed, *env_seeds = seeds(config.seed, self._name, coordinator.join(self._name), 1 + plan.num_envs)
        slots = np.arange(plan.num_envs) + index * plan.num_envs
        self._model = Model(config.agent, plan.spec, config.network_factory)
        self._actor = Actor(self._model, slots / max(1, plan.num_slots - 1), actor_seed, evaluation=False)
        self._priorities = None
        if isinstance(plan.table.sampler, Prioritized) and plan.table.sampler.from_actor:
            self._priorities = InitialPriorities(self._model, plan.turn_windows, actor_seed)
        self._replay = _replay_node.connect(plan, replay, self._name)
        self._writer = self._replay.writer()
        # The margin is for steps spent on resets, so that a turn mostly ends in one write.
        flush_every = math.ceil(1.25 * plan.turn_steps / plan.num_envs) + 2
        self._adder = Adder(self._model.row_format, self, plan.num_envs, 1 if plan.table.is_queue else flush_every)
        self._env = make_environment(config, plan, env_seeds, int(slots[0]), evaluation=False)
        self._loop = EnvironmentLoop(self._env, self._actor, self._adder)
        self._loop._reset()  # a slow first reset is start-up, not a hang
        self._turn: Turn | None = None
        self._episodes: list[Episode] = []

    def step(self) -> Status | Waiting:
        if self._turn is None:
            answer = self._ask(None)
            if not isinstance(answer, Turn):
                return answer
        deadline = time.monotonic() + SLICE_SECONDS
        while not self._turn_is_over():
            self._episodes += self._loop.step()
            if time.monotonic() > deadline:
                return Status.DONE if self._coordinator.is_ending() else Status.WORKING
        self._ask(self._report())
        return Status.WORKED

    def close(self) -> None:
        self._env.close()
        self._replay.close()

    def write(self, chunk: Chunk) -> int:
        """The adder's way into replay, which gives new windows their priorities."""
        if isinstance(self._plan.table.sampler, Prioritized) and self._turn:
            priorities = np.full(len(chunk.windows), self._turn.max_priority)
            if self._priorities:
                own = self._priorities(self._actor.policy, chunk, self._turn.env_steps, self._turn.progress)
                priorities = np.where(np.isfinite(own), own, priorities)  # an overflow is for the learner to skip
            chunk = chunk._replace(priorities=priorities)
        return self._writer.write(chunk)

    def _ask(self, report: ActorReport | None) -> Turn | Status | Waiting:
        answer = self._coordinator.actor_turn(self._name, report)
        self._turn = answer if isinstance(answer, Turn) else None
        if self._turn:
            if self._actor.policy is None or self._turn.version > self._adder.version:
                fetched = fetch_policy(self._name, self._learner, self._model, self._turn.version)
                self._adder.version, self._actor.policy = fetched
            self._actor.set_progress(self._turn.env_steps, self._turn.progress)
        return answer

    def _turn_is_over(self) -> bool:
        assert self._turn
        return self._loop.steps >= self._turn.budget or (self._plan.table.is_queue and self._adder.inserted > 0)

    def _report(self) -> ActorReport:
        started = time.perf_counter()
        self._adder.flush()
        seconds = self._loop._take_seconds()
        seconds["replay"] = time.perf_counter() - started
        returns, lengths = [e.episode_return for e in self._episodes], [e.length for e in self._episodes]
        report = ActorReport(
            self._loop.steps, self._adder.inserted, self._adder.version, returns, lengths, dict(seconds)
        )
        self._loop.steps, self._adder.inserted, self._episodes = 0, 0, []
        return report
