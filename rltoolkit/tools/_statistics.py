"""Means with confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Estimate(NamedTuple):
    """A mean, and half the width of its 95% confidence interval. One value gives no interval."""

    mean: float
    margin: float | None

    def __str__(self) -> str:
        scale = max(abs(self.mean), self.margin or 0)
        digits = max(1, min(6, 2 - math.floor(math.log10(scale)))) if scale else 1
        return f"{self.mean:.{digits}f}" + ("" if self.margin is None else f" ± {self.margin:.{digits}f}")


def estimate(values: Sequence[float]) -> Estimate:
    """By Student's t. For five values, the usual 1.96 standard errors would cover the mean only 88% of the time."""
    from scipy.special import stdtrit

    mean, count = statistics.fmean(values), len(values)
    if count < 2:
        return Estimate(mean, None)
    return Estimate(mean, float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count))
