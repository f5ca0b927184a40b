"""Narrows observations to the 32 bits that networks compute in, without losing their signal.

As float32, 1.7e9 and 1.7e9 + 1 are the same number. So a run subtracts an offset from each element that stays far
from 0. It chooses the offsets once and stores them in its spec, so that every node and every later use agree.
"""

import numpy as np
import tree

from rltoolkit.arrays import conform
from rltoolkit.errors import TimestepError
from rltoolkit.specs import Array, ArraySpec, Tree

FAR = 2**10  # from here on, neighbouring float32 values are about 0.0001 or more apart
_TOO_FAR = 2**24  # from here on, they are 2 or more apart


def is_wide(spec: ArraySpec) -> bool:
    """Whether it is a quantity that can have more digits than float32 holds."""
    return not spec.discrete and spec.dtype.itemsize >= (8 if spec.dtype.kind == "f" else 4)


def choose(spec: ArraySpec, seen: Array) -> Array | None:
    """The offset of one leaf, given its first observations [T, ...].

    It is the value nearest to 0, so it brings them all nearer, and a large value that stands for "no reading" is
    not taken. An element gets one only if float32 cannot count in ones there, or if it varies in its last digits alone.
    """
    if spec.discrete:
        return spec.minimum if np.any(np.abs(spec.minimum) >= _TOO_FAR) else None
    if not is_wide(spec):
        return None
    seen = np.where(np.isfinite(seen), seen, 0).astype(float)
    nearest, spread = np.clip(0, seen.min(axis=0), seen.max(axis=0)), np.ptp(seen, axis=0)
    varies_little = (np.abs(nearest) >= FAR) & (spread > 0) & (spread < np.abs(nearest) / FAR)
    return np.where(varies_little | (np.abs(nearest) >= _TOO_FAR), np.trunc(nearest), 0)


def narrow_spec(spec: ArraySpec, offset: Array | None) -> ArraySpec:
    """The spec of what `narrow` makes of the env's values. A shifted count, such as a clock, may outgrow int32."""
    shift = 0 if offset is None else offset
    if np.any(shift):
        dtype = np.int32 if spec.discrete else np.float32
    elif spec.dtype.itemsize >= 8:
        dtype = np.float32 if spec.dtype.kind == "f" else np.int32
    else:
        dtype = spec.dtype
    return ArraySpec(spec.shape, dtype, spec.minimum - shift, spec.maximum - shift, spec.discrete, offset)


def narrow(spec: ArraySpec, values: np.ndarray, label: str) -> np.ndarray:
    """The env's own values as the run sees them. `spec` is the run's."""
    if spec.shifted:
        values = _subtract(values, spec.offset)
    if values.dtype == spec.dtype:
        return values
    if spec.dtype == np.int32 and values.dtype.kind in "iu":
        narrowed = values.astype(np.int32)
        if (wrapped := narrowed != values).any():
            raise TimestepError(
                f"{label} holds {values[wrapped][0]}, but the run keeps it in int32, because it started near 0. "
                "Give the env a Box of float64 for it, or count it in larger units."
            )
        return narrowed
    return conform(values, values.shape, spec.dtype, label)


def restore(specs: Tree, observation: Tree) -> Tree:
    """Adds the offsets back. A leaf that has one becomes float64."""
    return tree.map_structure(lambda spec, leaf: leaf + spec.offset if spec.shifted else leaf, specs, observation)


def _subtract(values: np.ndarray, offset: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return np.asarray(values - offset)
    # Integers stay exact. Unsigned ones wrap around below the offset, and the cast undoes that.
    kind = np.uint64 if values.dtype.kind == "u" else np.int64
    return np.asarray(np.subtract(values, offset.astype(kind), dtype=kind)).astype(np.int64)


class SignalWatch:
    """Refuses a leaf that has moved so far from its offset that float32 shows none of its changes.

    It looks at an env's first steps only, so it costs a long run nothing.
    """

    STEPS = 100

    def __init__(self, spec: ArraySpec, label: str) -> None:
        self._offset, self._label, self._steps = spec.offset, label, 0
        self._lowest: Array = np.nan  # of the values that were too far, for each slot and element
        self._highest: Array = np.nan

    def see(self, values: np.ndarray) -> None:
        distances = _subtract(values, self._offset)
        too_far = np.where(np.abs(distances) >= _TOO_FAR, distances, np.nan)
        self._lowest, self._highest = np.fmin(self._lowest, too_far), np.fmax(self._highest, too_far)
        self._steps += 1
        if self._steps < self.STEPS:
            return
        spread = self._highest - self._lowest
        lost = (spread > 0) & (spread < np.abs(self._highest) * np.finfo(np.float32).eps / 2)
        if lost.any():
            raise TimestepError(
                f"{self._label} varies by only {spread[lost][0]:g} around {(self._highest + self._offset)[lost][0]:g}, "
                "and float32 cannot show that. A run subtracts a large value only if all its first observations have "
                "it. Make the env subtract the large part, or give it from the first reset on."
            )
