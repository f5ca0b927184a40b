"""One evaluation of a fixed policy."""

import math
import statistics
import time

import numpy as np

from rltoolkit.adders._validation import Order, step_contents
from rltoolkit.environment_loop import BatchedActor, Episode
from rltoolkit.environments import BatchedEnvironment
from rltoolkit.environments._games import Game, Games
from rltoolkit.specs import Step


class Evaluation:
    """Takes an equal share of the episodes from each env. Taking the first to end would favour short ones.

    In a multi-agent env the policy takes every seat, and an episode is a whole game with its seats' mean return.

    Attributes:
        episodes: Those counted so far.
        cut_off: How many of them were stopped at `max_steps`. Such an env gives no more episodes.
    """

    def __init__(self, env: BatchedEnvironment, actor: BatchedActor, num_episodes: int, max_steps: int) -> None:
        self.episodes: list[Episode] = []
        self.cut_off = 0
        self._env, self._actor, self._max_steps = env, actor, max_steps
        self._games, count = Games(env.num_envs, env.seats), env.num_envs // env.seats
        self._owed = [(num_episodes + count - 1 - index) // count for index in range(count)]
        self._order = Order(env.num_envs)
        self._contents = step_contents(env.spec.observations, env.num_envs)
        self._step: Step | None = None

    def advance(self, seconds: float = math.inf) -> bool:
        """Steps for about this long, and returns whether the evaluation is complete."""
        deadline = time.monotonic() + seconds
        while any(self._owed) and time.monotonic() < deadline:
            env = self._env
            self._step = env.reset() if self._step is None else env.step(self._actor.decide(self._step).env_action)
            self._order.advance(self._contents.check(self._step)["step_type"])  # no adder sees these timesteps
            for game in self._games.advance(self._step)[1]:
                self._count(game)
            for index in np.flatnonzero(self._games.lengths >= self._max_steps).tolist():
                self.cut_off += self._count(self._games.take(index))
                self._owed[index] = 0
        return not any(self._owed)

    def _count(self, game: Game) -> bool:
        if not self._owed[game.number]:
            return False
        self._owed[game.number] -= 1
        self.episodes.append(Episode(game.number, statistics.fmean(game.returns), game.length))
        return True
