"""One policy's part of an actor node."""

import math
from typing import Any

import numpy as np

from rltoolkit.adders import Adder
from rltoolkit.core.model import Model
from rltoolkit.core.priorities import InitialPriorities
from rltoolkit.environment_loop import Choice
from rltoolkit.nodes.messages import Turn
from rltoolkit.nodes.plan import Plan
from rltoolkit.population.rules import reward_weights
from rltoolkit.replay import Prioritized
from rltoolkit.replay.rows import Chunk, Writer
from rltoolkit.specs import Step


class Player:
    """Acts on its lanes, and writes what happens to its own table.

    Args:
        policy: A `Follower`, or its `Remote` stand-in.
        writer: None for a frozen player.
    """

    def __init__(
        self,
        index: int,
        plan: Plan,
        model: Model,
        policy: Any,
        writer: Writer | None,
        priorities: InitialPriorities | None,
    ) -> None:
        self.lanes, self.reward_weights = plan.lanes(index), reward_weights(plan.rules.values)
        self._index, self._policy, self._writer, self._priorities = index, policy, writer, priorities
        self._prioritized = isinstance(plan.table.sampler, Prioritized)
        self._turn: Turn | None = None
        # The margin is for steps spent on resets, so that a turn mostly ends in one write.
        flush_every = 1 if plan.table.is_queue else math.ceil(1.25 * plan.turn_steps / plan.num_envs) + 2
        self.adder = Adder(model.row_format, self, self.lanes, flush_every) if writer else None

    @property
    def version(self) -> int:
        return self._policy.version

    def start_turn(self, turn: Turn) -> None:
        self._turn, self.reward_weights = turn, turn.players[self._index].reward_weights
        self._policy.follow(self._index, turn)

    def decide(self, step: Step) -> Choice:
        decision = self._policy.decide(step)
        if self.adder:
            self.adder.version = self._policy.version
        return decision

    def write(self, chunk: Chunk) -> int:
        """The adder's way into replay, which gives new windows their priorities."""
        assert self._writer
        if self._prioritized and (turn := self._turn):
            priorities = np.full(len(chunk.windows), turn.players[self._index].max_priority)
            if self._priorities:
                own = self._priorities(self._policy.actor.policy, chunk, turn.env_steps, turn.progress)
                priorities = np.where(np.isfinite(own), own, priorities)  # an overflow is for the learner to skip
            chunk = chunk._replace(priorities=priorities)
        return self._writer.write(chunk)
