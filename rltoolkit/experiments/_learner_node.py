"""The learner node: samples, updates, and publishes the policy."""

import functools
import pickle
import time
from typing import Any

import jax
import numpy as np

from rltoolkit._errors import RunError
from rltoolkit.agents import _jax
from rltoolkit.agents._learner import Learned, Learner
from rltoolkit.agents._model import Model
from rltoolkit.experiments import _replay_node
from rltoolkit.experiments._config import ExperimentConfig
from rltoolkit.experiments._messages import LearnerCounts, LearnerReport, LearnerSnapshot, Turn
from rltoolkit.experiments._plan import Plan, seeds
from rltoolkit.launch._graph import Status, Waiting
from rltoolkit.specs import Tree

MAX_SKIPPED_IN_A_ROW = 20


class Published:
    """One version of the policy. Within a process it is passed as it is. For others it is serialised once."""

    def __init__(self, version: int, leaves: list[Any]) -> None:
        self.version, self.leaves = version, leaves

    @functools.cached_property
    def _bytes(self) -> bytes:
        return pickle.dumps([np.asarray(leaf) for leaf in self.leaves], pickle.HIGHEST_PROTOCOL)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.version, self._bytes)


def _load(version: int, data: bytes) -> Published:
    return Published(version, jax.device_put(pickle.loads(data)))


def fetch_policy(name: str, learner: Any, model: Model, version: int) -> tuple[int, Tree]:
    """The newest policy, which must be at least the version that the coordinator announced."""
    published = learner.policy()
    if published.version < version:
        raise RunError(
            f"New parameters are not reaching {name}: the learner has made version {version}, but it served "
            f"version {published.version}. The run stops rather than act on a stale policy."
        )
    return published.version, jax.tree.unflatten(jax.tree.structure(model.policy_shapes), published.leaves)


class LearnerNode:
    def __init__(self, config: ExperimentConfig, plan: Plan, coordinator: Any, replay: Any) -> None:
        self._plan, self._coordinator = plan, coordinator
        self._model = Model(config.agent, plan.spec, config.network_factory)
        self._learner = Learner(self._model, plan.batch_size, *seeds(config.seed, "learner", 0, 1))
        if saved := coordinator.restore_learner():
            restored = _jax.from_named_arrays(_saved_part(self._learner.learned), saved.state)
            self._learner.learned = Learned(restored["state"], restored["key"], *saved.counts)
        self._publish()
        self._replay = _replay_node.connect(plan, replay, "learner")
        self._turn: Turn | None = None
        self._skipped_in_a_row = 0
        coordinator.join("learner")

    def step(self) -> Status | Waiting:
        turn = self._turn or self._coordinator.learner_turn(None)
        if not isinstance(turn, Turn):
            return turn
        answer = self._coordinator.learner_turn(self._learn(turn))
        self._turn = answer if isinstance(answer, Turn) else None
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"{self._skipped_in_a_row} updates in a row had a loss or gradient that was not finite. None was "
                "applied, so the last checkpoint is good. Lower the learning rate, or scale rewards and observations."
            )
        return Status.WORKED

    def close(self) -> None:
        self._replay.close()

    def policy(self) -> Published:
        return self._published

    def snapshot(self) -> LearnerSnapshot:
        learned = self._learner.learned
        state, policy = _saved_part(learned), self._model.agent.policy(learned.state)
        return LearnerSnapshot(_counts(learned), *jax.device_get([_jax.named_arrays(state), _jax.named_arrays(policy)]))

    def _learn(self, turn: Turn) -> LearnerReport:
        started = time.perf_counter()
        sample = self._replay.sample(self._plan.learner_windows)
        sampled = time.perf_counter()
        outcome = self._learner.step(sample, turn.env_steps, turn.progress)
        self._publish()
        learned = time.perf_counter()
        if len(outcome.keys):
            self._replay.update_priorities(outcome.keys, outcome.priorities)
        for applied in outcome.applied:
            self._skipped_in_a_row = 0 if applied else self._skipped_in_a_row + 1
        seconds = {"learner": learned - sampled, "replay": sampled - started + time.perf_counter() - learned}
        max_priority = float(outcome.priorities.max(initial=0))
        return LearnerReport(_counts(self._learner.learned), outcome.metrics, outcome.lag, max_priority, seconds)

    def _publish(self) -> None:
        learned = self._learner.learned
        self._published = Published(learned.version, jax.tree.leaves(self._model.agent.policy(learned.state)))


def _saved_part(learned: Learned) -> Tree:
    return {"state": learned.state, "key": learned.key_data}


def _counts(learned: Learned) -> LearnerCounts:
    return LearnerCounts(learned.version, learned.gradient_steps, learned.skipped)
