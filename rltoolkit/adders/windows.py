"""Decides which windows are complete. A position counts the rows that one env slot has produced."""

from typing import NamedTuple

import numpy as np

from rltoolkit.replay import RowFormat
from rltoolkit.specs import FIRST, LAST

_NEVER = np.iinfo(np.int64).max


class Spans(NamedTuple):
    """Where W windows lie."""

    slot: np.ndarray  # [W] the env slot whose rows it holds
    start: np.ndarray  # [W] the position of the first step after any burn-in
    lowest: np.ndarray  # [W] positions below this are padding
    highest: np.ndarray  # [W] and so are those above this


class Cutter:
    """Finds the windows that have become complete, in all slots at once. It gives each window once."""

    def __init__(self, row_format: RowFormat, num_envs: int) -> None:
        self._windows = row_format.windows
        self._slots = np.arange(num_envs)
        self._next = np.zeros(num_envs, np.int64)  # no window before this position is still to come
        self._episode_start = np.zeros(num_envs, np.int64)  # of the row before _next

    def steps_waiting(self, counts: np.ndarray) -> int:
        """The most steps that any slot has taken since its last unroll."""
        return int((counts - 1 - self._next).max())

    def unrolls(self, counts: np.ndarray) -> Spans:
        """One window for each slot, up to its latest row, which also starts its next window."""
        start, self._next = self._next, np.maximum(counts - 1, 0)
        return Spans(self._slots, start, np.zeros_like(start), counts - 1)

    def within_episodes(self, step_types: np.ndarray, counts: np.ndarray) -> Spans:
        """The windows that are full or whose episode has ended, oldest first.

        Args:
            step_types: [ring, B], with position p of a slot at p % ring.
            counts: [B] rows so far.
        """
        length, stride = self._windows.length, self._windows.stride
        positions = self._next + np.arange(max(1, (counts - self._next).max()))[:, None]
        exists = positions < counts  # [P, B], like all that follows: each position at which a window might start
        types = step_types[positions % len(step_types), self._slots]
        # Where each position's episode starts, and where it ends if that is known yet.
        starts = np.maximum.accumulate(np.where(exists & (types == FIRST), positions, self._episode_start))
        ends = np.minimum.accumulate(np.where(exists & (types == LAST), positions, _NEVER)[::-1])[::-1]

        complete = (ends < _NEVER) | (positions + length < counts)
        self._next = self._next + complete.sum(axis=0)
        self._episode_start = np.where(complete, starts, self._episode_start).max(axis=0)
        chosen = complete & (types != LAST)
        if stride > 1:
            chosen &= (positions - starts) % stride == 0
        return Spans(np.nonzero(chosen)[1], positions[chosen], starts[chosen], ends[chosen])
