"""The inference node: runs the policy for actors that hold none, on all their requests at once."""

import concurrent.futures
import threading
from typing import Any

import tree

from rltoolkit.arrays import take_slots
from rltoolkit.core.model import Model, blank_step
from rltoolkit.core.xla import settings
from rltoolkit.environment_loop import Choice
from rltoolkit.experiments.config import ExperimentConfig
from rltoolkit.launch.graph import Waiting
from rltoolkit.nodes.follower import Follower, for_all_players
from rltoolkit.nodes.messages import Turn
from rltoolkit.nodes.plan import Plan
from rltoolkit.seeding import seeds
from rltoolkit.specs import IDLE, Step


class InferenceNode:
    """It keeps every slot's carry and frames, so a request holds one observation for each slot."""

    @settings.for_run()
    def __init__(self, config: ExperimentConfig, plan: Plan, coordinator: Any, learner: Any) -> None:
        model = Model(config.agent, plan.spec, config.network_factory, plan.rules.tuned)
        player_seeds = seeds(config.seed, "inference", coordinator.join("inference"), plan.rules.players)
        followers = for_all_players("inference", model, plan, range(plan.num_actors), player_seeds, learner)
        self._batchers = [_Batcher(plan, player, follower) for player, follower in enumerate(followers)]

    def step(self) -> Waiting:
        return Waiting("requests", pause=0.2)

    def close(self) -> None:
        """It holds nothing."""

    def decide(self, actor: int, player: int, step: Step, turn: Turn | None) -> tuple[int, Choice]:
        """The policy's version, and its decision. An actor sends its turn with the first request of that turn."""
        return self._batchers[player].decide(actor, step, turn)


class _Batcher:
    """Runs the policy when every actor has asked, or a request has waited for the deadline. The rest are IDLE."""

    def __init__(self, plan: Plan, player: int, follower: Follower) -> None:
        self._plan, self._player, self._follower, self._lanes = plan, player, follower, plan.lanes(player)
        self._batch = blank_step(plan.spec, plan.num_actors * self._lanes)
        self._waiting: dict[int, tuple[Step, concurrent.futures.Future[tuple[int, Choice]]]] = {}
        self._changed = threading.Condition()

    def decide(self, actor: int, step: Step, turn: Turn | None) -> tuple[int, Choice]:
        answer: concurrent.futures.Future[tuple[int, Choice]] = concurrent.futures.Future()
        with self._changed:
            if turn:
                self._follower.follow(self._player, turn)
            if actor in self._waiting:  # from its last incarnation
                self._run()
            self._waiting[actor] = step, answer
            if len(self._waiting) < self._plan.num_actors:
                self._changed.wait_for(answer.done, self._plan.settings.inference_deadline)
            if not answer.done():
                self._run()
        return answer.result()

    def _run(self) -> None:
        waiting, self._waiting = self._waiting, {}
        self._batch.step_type[:] = IDLE
        for actor, (step, _) in waiting.items():
            for batch, own in zip(tree.flatten(self._batch), tree.flatten(step), strict=True):
                batch[self._part(actor)] = own
        try:
            decision = self._follower.decide(self._batch)
            for actor, (_, answer) in waiting.items():
                answer.set_result((self._follower.version, take_slots(decision, self._part(actor))))
        except Exception as error:
            for _, answer in waiting.values():
                answer.set_exception(error)
        self._changed.notify_all()

    def _part(self, actor: int) -> slice:
        return slice(actor * self._lanes, (actor + 1) * self._lanes)


class Remote:
    """Stands in for a `Follower` in an actor node."""

    def __init__(self, inference: Any, actor: int) -> None:
        self.version = 0
        self._inference, self._actor = inference, actor
        self._player = 0
        self._news: Turn | None = None

    def follow(self, player: int, turn: Turn) -> None:
        self._player, self._news, self.version = player, turn, max(self.version, turn.players[player].version)

    def decide(self, step: Step) -> Choice:
        self.version, decision = self._inference.decide(self._actor, self._player, step, self._news)
        self._news = None
        return decision
