"""The points of a grid or a random search."""

import itertools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Range(NamedTuple):
    """The values from which a random search draws. For a flag that takes whole numbers, it draws those.

    Attributes:
        low: The lowest value.
        high: The highest value.
        log: Draw uniformly in the logarithm, as suits a learning rate.
    """

    low: float
    high: float
    log: bool = False

    def draw(self, source: random.Random) -> float:
        """A random value, rounded to three digits to keep the names of folders short."""
        whole = isinstance(self.low, int)
        low, high = self.low, (self.high + 1 if whole else self.high)
        value = math.exp(source.uniform(math.log(low), math.log(high))) if self.log else source.uniform(low, high)
        digits = 2 - math.floor(math.log10(min(abs(value), high - low) or 1))  # a narrow range needs more
        return min(max(math.floor(value) if whole else round(value, digits), self.low), self.high)


Space = Mapping[str, Sequence[Any] | Range]  # the values to try, for each varied flag
Point = dict[str, Any]  # one value for each varied flag


def grid(space: Space) -> list[Point]:
    """Every combination of the values."""
    return _distinct([dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())])


def draws(space: Space, count: int, seed: int) -> list[Point]:
    """Up to `count` distinct points. A larger count gives the same first ones, so that a search can be extended."""

    def draw(index: int, name: str) -> Any:
        source, choices = random.Random(f"{seed} {index} {name}"), space[name]
        return choices.draw(source) if isinstance(choices, Range) else choices[int(source.random() * len(choices))]

    return _distinct([{name: draw(index, name) for name in space} for index in range(20 * count)])[:count]


def _distinct(points: list[Point]) -> list[Point]:
    return list({repr(point): point for point in points}.values())
