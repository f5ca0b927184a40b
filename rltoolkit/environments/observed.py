"""Shows each whole episode to the user's observers."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tree

from rltoolkit.arrays import take_slots
from rltoolkit.environments import offsets
from rltoolkit.environments.batched import BatchedEnvironment, scalars_of
from rltoolkit.errors import InputError
from rltoolkit.specs import FIRST, IDLE, LAST, Array, Step, Tree


class Trajectory(NamedTuple):
    """An episode of T steps, in the env's own spaces. `actions[t]` leads from `observations[t]` to the next."""

    observations: Tree  # [T + 1, ...]
    actions: Tree  # [T, ...]
    rewards: Array  # [T]
    terminated: bool  # rather than truncated


Observer = Callable[[Trajectory], Mapping[str, float]]


class Observed(BatchedEnvironment):
    """Its scalars are the env's own, under `info/`, and at an episode's end the observers' too."""

    def __init__(self, env: BatchedEnvironment, observers: Sequence[Observer]) -> None:
        self.spec, self.num_envs, self.seats = env.spec, env.num_envs, env.seats
        self._env, self._observers = env, observers
        self._steps: list[list[Step]] = [[] for _ in range(env.num_envs)]
        self._actions: list[list[Tree]] = [[] for _ in range(env.num_envs)]
        self._results: dict[int, dict[str, float]] = {}

    def reset(self) -> Step:
        self._steps = [[] for _ in range(self.num_envs)]
        return self._record(self._env.reset())

    def step(self, action: Tree) -> Step:
        for slot in range(self.num_envs) if self._observers else ():
            if len(self._actions[slot]) < len(self._steps[slot]):  # else its action is pending, or it has no episode
                self._actions[slot].append(take_slots(action, slot))
        return self._record(self._env.step(action))

    def scalars(self) -> dict[str, np.ndarray]:
        own = {f"info/{name}": values for name, values in self._env.scalars().items()}
        return own | scalars_of([self._results.get(slot) for slot in range(self.num_envs)] if self._results else [])

    def close(self) -> None:
        self._env.close()

    def _record(self, step: Step) -> Step:
        self._results = {}
        for slot in np.flatnonzero(step.step_type != IDLE).tolist() if self._observers else ():
            if step.step_type[slot] == FIRST:
                self._steps[slot], self._actions[slot] = [], []
            self._steps[slot].append(take_slots(step, slot))
            if step.step_type[slot] == LAST and self._actions[slot]:
                steps, actions = (_stack(each[slot]) for each in (self._steps, self._actions))
                observations = offsets.restore(self.spec.observations, steps.observation)
                episode = Trajectory(observations, actions, steps.reward[1:], not steps.discount[-1])
                self._results[slot], self._steps[slot], self._actions[slot] = self._observe(episode), [], []
        return step

    def _observe(self, episode: Trajectory) -> dict[str, float]:
        results: dict[str, float] = {}
        for observer in self._observers:
            result = observer(episode)
            if not (isinstance(result, Mapping) and all(map(_is_number, result.values()))):
                raise InputError(
                    f"The episode observer {observer!r} returned {result!r:.80}. Return a dict of names to numbers."
                )
            results |= {f"episode/{name}": float(value) for name, value in result.items()}
        return results


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | np.bool_)


def _stack(items: list[Tree]) -> Tree:
    return tree.map_structure(lambda *leaves: np.stack(leaves), *items)
