"""The one form of environment that the toolkit steps."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltoolkit.specs import EnvironmentSpec, Step, Tree


class BatchedEnvironment(abc.ABC):
    """A fixed number of env slots that step together.

    Each slot follows dm_env: FIRST, any number of MID, LAST, and then FIRST again without being asked. A slot
    may report IDLE at any point. Its last action then stays pending, and further ones are ignored until it
    reports again. Every call returns new arrays.

    Attributes:
        spec: Of one slot.
        num_envs: The number of slots.
        seats: In a multi-agent env, the slots of each game, which lie side by side. A game lasts for as long as
            any of its seats is in an episode.
    """

    spec: EnvironmentSpec
    num_envs: int
    seats: int = 1

    @abc.abstractmethod
    def reset(self) -> Step:
        """Starts an episode in every slot."""

    @abc.abstractmethod
    def step(self, action: Tree) -> Step:
        """Takes one action, with leaves [num_envs, ...], for each slot."""

    def scalars(self) -> dict[str, np.ndarray]:
        """Numbers [num_envs] that came with the last step, as in Gymnasium's `info`. NaN where a slot gave none."""
        return {}

    def close(self) -> None:  # noqa: B027 - optional
        """Frees the simulators."""


def scalars_of(infos: Sequence[Mapping[Any, Any] | None]) -> dict[str, np.ndarray]:
    """The numbers in each slot's `info`."""
    found: dict[str, np.ndarray] = {}
    for slot, info in enumerate(infos):
        for key, value in info.items() if info else ():
            if isinstance(value, float | int | np.floating | np.integer | np.bool_):
                if str(key) not in found:
                    found[str(key)] = np.full(len(infos), np.nan)
                found[str(key)][slot] = value
    return found
