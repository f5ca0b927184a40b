"""Checks the order, structure, shape, dtype and finiteness of what is about to be stored."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltoolkit._arrays import conform, flatten_like, named_leaves
from rltoolkit._errors import TimestepError
from rltoolkit.specs import FIRST, IDLE, LAST, MID, ArraySpec, Step, Tree

_BETWEEN, _DURING, _WRONG = 0, 1, 2
_NEXT_STATE = np.full((2, 256), _WRONG, np.uint8)  # by state and step type
_NEXT_STATE[_BETWEEN, [FIRST, IDLE]] = _DURING, _BETWEEN
_NEXT_STATE[_DURING, [MID, LAST, IDLE]] = _DURING, _BETWEEN, _DURING


class Order:
    """Follows where each env slot stands in its episode."""

    def __init__(self, num_envs: int) -> None:
        self._state = np.full(num_envs, _BETWEEN, np.uint8)
        self._all_mid, self._all_during = bytes([MID] * num_envs), bytes([_DURING] * num_envs)

    def advance(self, step_type: np.ndarray) -> None:
        """Raises, and changes nothing, if some slot cannot come to this step type next."""
        if step_type.tobytes() == self._all_mid and self._state.tobytes() == self._all_during:
            return
        state = _NEXT_STATE[self._state, step_type]
        slot = state.tobytes().find(_WRONG)
        if slot < 0:
            self._state = state
        elif step_type[slot] == FIRST:
            raise TimestepError(
                f"Env slot {slot} gave a FIRST timestep in mid-episode. The likely cause is a shared env, which "
                "something else has reset. Make the factory build a new env on every call."
            )
        elif step_type[slot] in (MID, LAST):
            raise TimestepError(
                f"Env slot {slot} gave a timestep outside an episode. After LAST, and at the start, "
                "reset the env and pass its FIRST timestep to add_first."
            )
        else:
            raise TimestepError(f"Env slot {slot} gave the unknown step type {step_type[slot]}.")


class EpisodeLimit(Order):
    """Also refuses a step after which an episode could not end within `limit` steps."""

    def __init__(self, num_envs: int, limit: int) -> None:
        super().__init__(num_envs)
        self._limit, self._lengths = limit, np.zeros(num_envs, np.int64)

    def advance(self, step_type: np.ndarray) -> None:
        lengths = np.where(step_type == LAST, 0, self._lengths + (step_type == MID))
        if lengths.max() >= self._limit:
            raise TimestepError(
                f"An episode of env slot {lengths.argmax()} is longer than the {self._limit} steps that replay "
                "has room for. Raise the length of Episodes, or give the env a time limit."
            )
        super().advance(step_type)
        self._lengths = lengths


class Contents:
    """Checks batched parts of a row, such as the reward and the observation, against their specs."""

    def __init__(self, specs: Mapping[str, Tree], num_envs: int) -> None:
        self._parts = [(tree_of_specs, f"The {name}") for name, tree_of_specs in specs.items()]
        self._leaves = [
            (leaf, (num_envs, *spec.shape), spec.dtype, spec.dtype.kind == "f")
            for name, tree_of_specs in specs.items()
            for leaf, spec in named_leaves(name, tree_of_specs).items()
        ]

    def check(self, parts: Sequence[Any]) -> dict[str, Any]:
        """Each leaf, cast to its spec, under its field's name. This runs on every step, so it makes few calls."""
        values = []
        for (specs, label), part in zip(self._parts, parts, strict=True):
            if type(specs) is ArraySpec:
                values.append(part)
            elif specs or part is not specs:  # anything but the usual () for no extras
                values += flatten_like(specs, part, label)
        checked = {}
        for (name, shape, dtype, is_float), array in zip(self._leaves, values, strict=True):
            if not (type(array) is np.ndarray and array.dtype is dtype and array.shape == shape):
                array = conform(array, shape, dtype, f"The {name}")
            if is_float and 0 in np.isfinite(array).tobytes():
                _refuse_infinite(name, array)
            checked[name] = array
        return checked


def _refuse_infinite(name: str, array: np.ndarray) -> None:
    where = tuple(np.argwhere(~np.isfinite(array))[0])
    origin = "policy" if name.startswith(("action", "extras", "carry")) else "env"
    raise TimestepError(
        f"The {name} of env slot {where[0]} holds {array[where]}, which would corrupt learning. "
        f"Make the {origin} give finite {array.dtype} values."
    )


def step_contents(observations: Tree, num_envs: int) -> Contents:
    """The checks for a whole `Step`."""
    scalar = ArraySpec((), np.float32)
    return Contents(Step(ArraySpec((), np.int8), scalar, scalar, observations)._asdict(), num_envs)
