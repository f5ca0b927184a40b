"""Checks the order, structure, shape, dtype and finiteness of what is about to be stored."""

from typing import Any

import numpy as np

from rltoolkit._arrays import conform, flatten_like, named_leaves
from rltoolkit._errors import TimestepError
from rltoolkit.specs import FIRST, IDLE, LAST, MID, ArraySpec, Tree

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
    """Checks one batched part of a row, such as the observation, against its specs."""

    def __init__(self, name: str, specs: Tree, num_envs: int) -> None:
        self._label, self._specs = f"The {name}", specs
        self._leaves = [
            (leaf, f"The {leaf}", (num_envs, *spec.shape), spec.dtype)
            for leaf, spec in named_leaves(name, specs).items()
        ]

    def check(self, value: Any, into: dict[str, Any]) -> None:
        """Puts each leaf, cast to its spec, into `into` under its field's name."""
        parts = [value] if type(self._specs) is ArraySpec else flatten_like(self._specs, value, self._label)
        for (name, label, shape, dtype), part in zip(self._leaves, parts, strict=True):
            into[name] = array = conform(part, shape, dtype, label)
            if dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) != array.size:
                where = tuple(np.argwhere(~np.isfinite(array))[0])
                origin = "policy" if name.startswith(("action", "extras", "carry")) else "env"
                raise TimestepError(
                    f"{label} of env slot {where[0]} holds {array[where]}, which would corrupt learning. "
                    f"Make the {origin} give finite {dtype} values."
                )
