"""Each member's score over one period, and how sure it is."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ELO = 400 / math.log(10)  # rating points for each unit of log-odds
_POOLED_WEIGHT = 4  # how many episodes' worth the other members' variance counts for in a member's own


class Standing(NamedTuple):
    score: float
    error: float | None  # its standard error, if there is anything to estimate it from

    def is_clearly_below(self, other: "Standing", members: int) -> bool:
        """Whether the gap is significant (p < 0.05, corrected for the number of pairs among this many members).

        The test does not depend on the scores' sign or scale.
        """
        if self.error is None or other.error is None:
            return False
        threshold = statistics.NormalDist().inv_cdf(1 - 0.05 / (members * (members - 1)))
        return other.score - self.score > threshold * math.hypot(self.error, other.error)


def from_episodes(scores: Sequence[Sequence[float]]) -> list[Standing | None]:
    """The mean of each member's episodes. Few episodes say little of its variance, so that is pooled with the rest."""
    squares = [statistics.pvariance(each) * len(each) if each else 0.0 for each in scores]
    freedom = sum(len(each) - 1 for each in scores if each)

    def standing(own: Sequence[float], own_squares: float) -> Standing:
        if freedom < _POOLED_WEIGHT:
            return Standing(statistics.fmean(own), None)
        variance = (own_squares + _POOLED_WEIGHT * sum(squares) / freedom) / (len(own) - 1 + _POOLED_WEIGHT)
        return Standing(statistics.fmean(own), math.sqrt(variance / len(own)))

    return [standing(*own) if own[0] else None for own in zip(scores, squares, strict=True)]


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
