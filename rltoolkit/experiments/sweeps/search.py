"""The points of a grid or a random search."""

import itertools
import math
import random
from collections.abc import Mapping
from typing import Any, NamedTuple


class Range(NamedTuple):
    """Both ends are included. Whole ends give whole numbers."""

    low: float
    high: float
    log: bool

    def draw(self, source: random.Random) -> float:
        """To three digits, which keeps the names of folders short."""
        whole = isinstance(self.low, int)
        low, high = self.low, self.high + whole
        value = math.exp(source.uniform(math.log(low), math.log(high))) if self.log else source.uniform(low, high)
        digits = 2 - math.floor(math.log10(min(abs(value), high - low) or 1))  # a narrow range needs more
        return min(max(math.floor(value) if whole else round(value, digits), self.low), self.high)


Space = Mapping[str, list[Any] | Range]


def grid(space: Space) -> list[dict[str, Any]]:
    return _distinct([dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())])


def draws(space: Space, count: int, seed: int) -> list[dict[str, Any]]:
    """Up to `count` distinct points. A larger count gives the same first ones, so that a search can be extended."""

    def draw(index: int, name: str) -> Any:
        source, choices = random.Random(f"{seed} {index} {name}"), space[name]
        return choices.draw(source) if isinstance(choices, Range) else choices[int(source.random() * len(choices))]

    return _distinct([{name: draw(index, name) for name in space} for index in range(20 * count)])[:count]


def _distinct(points: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return list({repr(point): point for point in points}.values())
