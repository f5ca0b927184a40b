"""Each member's score over one period, and how sure it is."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ELO = 400 / math.log(10)  # points for each unit of log-odds


class Standing(NamedTuple):
    score: float
    error: float  # its standard error

    def is_clearly_below(self, other: "Standing") -> bool:
        """By more than two standard errors of the difference, which does not depend on the scores' sign or scale."""
        return other.score - self.score > 2 * math.hypot(self.error, other.error)


def from_episodes(scores: Sequence[Sequence[float]]) -> list[Standing | None]:
    """The mean of each member's episodes. A single episode is taken to vary as those of the other members do."""
    variances = [statistics.variance(each) if len(each) > 1 else None for each in scores]
    known = [variance for variance in variances if variance is not None]
    usual = statistics.fmean(known) if known else 0.0
    return [
        Standing(statistics.fmean(each), math.sqrt((usual if variance is None else variance) / len(each)))
        if each
        else None
        for each, variance in zip(scores, variances, strict=True)
    ]


def from_matches(wins: Sequence[Sequence[float]]) -> list[Standing | None]:
    """Bradley-Terry ratings on Elo's scale, by Zermelo's iteration. `wins[i][j]` counts a draw as a half.

    Each player also gets one draw against a player rated 0, so that a perfect record has a finite rating.
    """
    won = np.asarray(wins, float)
    played, strength = won + won.T, np.ones(len(won))
    for _ in range(500):
        expected = (played / (strength[:, None] + strength)).sum(axis=1) + 1 / (strength + 1)
        strength = (won.sum(axis=1) + 0.5) / expected
        strength /= np.exp(np.log(strength).mean())
    chance = strength[:, None] / (strength[:, None] + strength)
    information = (played * chance * (1 - chance)).sum(axis=1)
    return [
        Standing(_ELO * math.log(own), _ELO / math.sqrt(amount)) if amount else None
        for own, amount in zip(strength, information, strict=True)
    ]
