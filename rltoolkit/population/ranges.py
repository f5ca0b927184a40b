"""The values that a tuned hyperparameter may take, and how they are explored."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

_RESAMPLE_CHANCE, _STEP = 0.25, 0.1


class Range(NamedTuple):
    """On a log scale if it is positive and spans a factor of 10 or more, and otherwise on a linear one."""

    low: float
    high: float

    def at(self, position: float) -> float:
        """The value this far along, from 0 to 1."""
        low, high = map(self._scaled, self)
        value = low + position * (high - low)
        return self._clipped(math.exp(value) if self._is_logarithmic else value)

    def position(self, value: float) -> float:
        low, high = map(self._scaled, self)
        return (self._scaled(self._clipped(value)) - low) / (high - low)

    @property
    def _is_logarithmic(self) -> bool:
        return 0 < 10 * self.low <= self.high

    def _scaled(self, value: float) -> float:
        return math.log(value) if self._is_logarithmic else value

    def _clipped(self, value: float) -> float:
        return min(max(value, self.low), self.high)


def spread(ranges: Mapping[str, Range], count: int, rng: np.random.Generator) -> list[dict[str, float]]:
    """A Latin hypercube: each range is cut into `count` parts, and each part is used once."""
    positions = {name: (rng.permutation(count) + rng.random(count)) / max(1, count) for name in ranges}
    return [{name: ranges[name].at(float(positions[name][index])) for name in ranges} for index in range(count)]


def mutate(values: Mapping[str, float], ranges: Mapping[str, Range], rng: np.random.Generator) -> dict[str, float]:
    """Each value is drawn afresh, or moved a tenth of its range. From an end of the range it moves inwards."""
    mutated = dict(values)
    for name, allowed in ranges.items():
        position = allowed.position(values[name])
        moves = [move for move in (-_STEP, _STEP) if position != (1 if move > 0 else 0)]
        resample = rng.random() < _RESAMPLE_CHANCE
        mutated[name] = allowed.at(rng.random() if resample else position + float(rng.choice(moves)))
    return mutated
