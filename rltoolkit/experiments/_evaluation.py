"""One evaluation of a fixed policy."""

import math
import time

import numpy as np

from rltoolkit.adders._validation import Order, step_contents
from rltoolkit.environment_loop import BatchedActor, Decision, EnvironmentLoop, Episode
from rltoolkit.environments import BatchedEnvironment
from rltoolkit.specs import Step


class Evaluation:
    """Takes an equal share of the episodes from each slot. Taking the first to end would favour short ones.

    Attributes:
        episodes: Those counted so far.
        cut_off: How many of them were stopped at `max_steps`. Such a slot gives no more episodes.
    """

    def __init__(self, env: BatchedEnvironment, actor: BatchedActor, num_episodes: int, max_steps: int) -> None:
        self.episodes: list[Episode] = []
        self.cut_off = 0
        self._actor, self._max_steps = actor, max_steps
        self._loop = EnvironmentLoop(env, self)
        self._owed = [(num_episodes + env.num_envs - 1 - slot) // env.num_envs for slot in range(env.num_envs)]
        self._order = Order(env.num_envs)
        self._contents = step_contents(env.spec.observations, env.num_envs)
        self._ticks = 0

    def advance(self, seconds: float = math.inf) -> bool:
        """Steps for about this long, and returns whether the evaluation is complete."""
        deadline = time.monotonic() + seconds
        while any(self._owed) and time.monotonic() < deadline:
            for episode in self._loop.step():
                if self._owed[episode.slot]:
                    self._owed[episode.slot] -= 1
                    self.episodes.append(episode)
            self._ticks += 1
            if self._ticks >= self._max_steps:
                self._cut_off()
        if not all(math.isfinite(episode.episode_return) for episode in self.episodes) and self._loop._step:
            self.decide(self._loop._step)  # names the last reward, which no decision has followed
        return not any(self._owed)

    def decide(self, step: Step) -> Decision:
        """No adder sees these timesteps, so they are checked here."""
        self._order.advance(self._contents.check(step)["step_type"])
        return self._actor.decide(step)

    def _cut_off(self) -> None:
        for slot in np.flatnonzero(self._loop._lengths >= self._max_steps).tolist():
            if self._owed[slot]:
                self._owed[slot] = 0
                self.cut_off += 1
                self.episodes.append(Episode(slot, float(self._loop._returns[slot]), self._max_steps))
