"""The learner node: samples, updates, and publishes the policy of every player."""

import functools
import pickle
import time
from typing import Any

import jax
import numpy as np

from rltoolkit.core.learner import Learned, Learner
from rltoolkit.core.model import Model
from rltoolkit.core.named_arrays import from_named_arrays, named_arrays
from rltoolkit.core.tunable import Tuned
from rltoolkit.core.xla import settings
from rltoolkit.experiments.config import ExperimentConfig
from rltoolkit.launch.graph import Status, Waiting
from rltoolkit.nodes import learner_group
from rltoolkit.nodes.messages import LearnerCounts, LearnerReport, LearnerSnapshot, Turn
from rltoolkit.nodes.plan import Plan
from rltoolkit.nodes.replay import reader
from rltoolkit.population.selection import Copy
from rltoolkit.run_folder import network_probe
from rltoolkit.seeding import seeds
from rltoolkit.specs import Tree


class Published:
    """One version of a policy. Within a process it is passed as it is. For others it is serialised once."""

    def __init__(self, version: int, leaves: list[Any]) -> None:
        self.version, self.leaves = version, leaves

    @functools.cached_property
    def _bytes(self) -> bytes:
        return pickle.dumps([np.asarray(leaf) for leaf in self.leaves], pickle.HIGHEST_PROTOCOL)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.version, self._bytes)


def _load(version: int, data: bytes) -> Published:
    return Published(version, jax.device_put(pickle.loads(data)))


class LearnerNode:
    """Players share one compiled update. Several learner nodes hold the same state, and each gives part of a batch."""

    @settings.for_run()
    def __init__(self, config: ExperimentConfig, plan: Plan, index: int, coordinator: Any, shards: list[Any]) -> None:
        self._plan, self._index, self._coordinator = plan, index, coordinator
        if plan.num_learners > 1:
            learner_group.join(plan, index, coordinator)
        self._model = Model(config.agent, plan.spec, config.network_factory, plan.rules.tuned, plan.num_slots)
        if index == 0:
            coordinator.keep_probe(network_probe.check(config.agent, plan.spec, config.network_factory, plan.record))
        player_seeds = seeds(config.seed, "learner", 0, plan.rules.players)
        self._learner = Learner(self._model, plan.batch_size // plan.num_learners, player_seeds[0])
        self._learned: dict[int, Learned] = {}
        self._published: dict[int, Published] = {}
        for player, seed in enumerate(player_seeds):
            self._keep(player, self._restore(player, seed))
        self._replays = [reader(plan, shards, member) for member in range(plan.rules.members)]
        self._turn: Turn | None = None
        if index == 0:
            coordinator.join("learner")

    def step(self) -> Status | Waiting:
        turn = self._turn or self._coordinator.learner_turn(self._index, None)
        if not isinstance(turn, Turn):
            return turn
        answer = self._coordinator.learner_turn(self._index, self._learn(turn))
        self._turn = answer if isinstance(answer, Turn) else None
        return Status.WORKED

    def close(self) -> None:
        for replay in self._replays:
            replay.close()

    def policy(self, player: int) -> Published:
        return self._published[player]

    def snapshot(self, player: int) -> LearnerSnapshot:
        learned = self._learned[player]
        saved = self._learner.devices.local(_saved_part(learned))
        parts = [named_arrays(saved), named_arrays(self._model.agent.policy(saved["state"]))]
        return LearnerSnapshot(_counts(learned), *jax.device_get(parts))

    def copy(self, order: Copy) -> int:
        """Gives a player a donor's whole state, under its own next version, which it returns. Not during a turn."""
        own = self._learned[order.player]
        state = self._with_values(self._learned[order.donor].state, order.values)
        self._keep(order.player, own._replace(state=state, version=own.version + 1, valid_from=own.version + 1))
        return own.version + 1

    def _restore(self, player: int, seed: int) -> Learned:
        fresh = self._learner.initial(seed) if player else self._learner.learned
        saved = self._coordinator.restore_learner(player)
        if not isinstance(saved, LearnerSnapshot):
            return fresh._replace(state=self._with_values(fresh.state, saved))
        restored = self._learner.devices.replicate(from_named_arrays(_saved_part(fresh), dict(saved.state)))
        return Learned(restored["state"], restored["key"], *saved.counts)

    def _with_values(self, state: Tree, values: dict[str, float]) -> Tree:
        if not isinstance(state, Tuned):
            return state
        chosen = jax.device_put({name: np.float32(values[name]) for name in state.hyperparameters})
        return state._replace(hyperparameters=self._learner.devices.replicate(chosen))

    def _learn(self, turn: Turn) -> LearnerReport:
        member, replay, started = turn.member, self._replays[turn.member], time.perf_counter()
        sample = replay.sample(self._plan.learner_windows // self._plan.num_learners)
        sampled = time.perf_counter()
        self._learner.learned = self._learned[member]
        outcome = self._learner.step(dict.fromkeys(self._model.tables, sample), turn.env_steps, turn.progress)
        self._keep(member, self._learner.learned)
        learned = time.perf_counter()
        if len(outcome.keys):
            replay.update_priorities(outcome.keys, outcome.priorities)
        seconds = {"learner": learned - sampled, "replay": sampled - started + time.perf_counter() - learned}
        counts, max_priority = _counts(self._learned[member]), float(outcome.priorities.max(initial=0))
        return LearnerReport(member, counts, outcome.metrics, outcome.lag, outcome.applied, max_priority, seconds)

    def _keep(self, player: int, learned: Learned) -> None:
        self._learned[player] = learned
        self._publish(player)

    def _publish(self, player: int) -> None:
        learned = self._learned[player]
        policy = self._learner.devices.local(self._model.agent.policy(learned.state))
        self._published[player] = Published(learned.version, jax.tree.leaves(policy))


def _saved_part(learned: Learned) -> Tree:
    return {"state": learned.state, "key": learned.key_data}


def _counts(learned: Learned) -> LearnerCounts:
    return LearnerCounts(learned.version, learned.gradient_steps, learned.skipped)
