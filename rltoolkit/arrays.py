"""Fits values from user code to their specs, refusing whatever a cast would silently change."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from rltoolkit.errors import TimestepError
from rltoolkit.specs import ArraySpec, Tree


def conform(value: Any, shape: tuple[int, ...], dtype: np.dtype, label: str) -> np.ndarray:
    """`value` as an array of this shape and dtype. `label` names it in errors."""
    if type(value) is np.ndarray and value.dtype == dtype and value.shape == shape:
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        raise TimestepError(f"{label} is ragged, but its spec has shape {shape}.") from None
    if array.dtype.kind not in "biuf":
        raise TimestepError(f"{label} must be numeric, but it is {value!r}.")
    if array.shape != shape:
        raise TimestepError(
            f"{label} has shape {array.shape}, but its spec has shape {shape}. Make the env and its spec agree."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(cast, array):
        raise TimestepError(
            f"{label} holds {array.dtype} values that its spec's dtype, {dtype}, cannot hold. "
            "Make the env and its spec agree."
        )
    return cast


def check_categories(spec: ArraySpec, values: np.ndarray, label: str) -> None:
    """Refuses a value that names no category of a discrete spec. A network would see it as all zeros."""
    outside = (values < spec.minimum) | (values > spec.maximum)
    if outside.any():
        where = tuple(np.argwhere(outside)[0])
        low, high = (np.broadcast_to(bound, values.shape)[where] for bound in (spec.minimum, spec.maximum))
        raise TimestepError(
            f"{label} holds {values[where]}, which is outside its space: the discrete values {low:.0f} to {high:.0f}. "
            "Correct the value, or widen the space."
        )


def flatten_like(specs: Tree, value: Any, label: str) -> list[Any]:
    """The parts of `value` that stand where `specs` has leaves, in the order of `tree.flatten(specs)`."""
    if isinstance(specs, ArraySpec):
        return [value]
    if isinstance(specs, Mapping):
        if isinstance(value, Mapping) and specs.keys() == value.keys():
            return [leaf for key in sorted(specs) for leaf in flatten_like(specs[key], value[key], label)]
        expected = f"a dict with the keys {sorted(specs)}"
    else:
        if isinstance(value, tuple | list) and len(value) == len(specs):
            return [leaf for pair in zip(specs, value, strict=True) for leaf in flatten_like(*pair, label)]
        expected = f"a tuple of {len(specs)}"
    found = f"the keys {list(value)}" if isinstance(value, Mapping) else f"{value!r:.80}"
    raise TimestepError(f"{label} must have {expected}, as its spec does, but it has {found}.")


def unflatten(specs: Tree, leaves: list[Any]) -> Tree:
    """The inverse of `flatten_like`."""
    return leaves[0] if isinstance(specs, ArraySpec) else tree.unflatten_as(specs, leaves)


def take_slots(batch: Tree, slots: Any) -> Tree:
    """A copy of `leaf[slots]` for each leaf."""
    if type(batch) is np.ndarray:
        return batch[slots].copy()
    return tree.map_structure(lambda leaf: leaf[slots].copy(), batch)


def named_leaves(prefix: str, specs: Tree) -> dict[str, ArraySpec]:
    """The leaves of `specs` by path, such as `observation/position`."""
    return {"/".join([prefix, *map(str, path)]): spec for path, spec in tree.flatten_with_path(specs)}


def conform_tree(specs: Tree, value: Any, leading: tuple[int, ...], label: str) -> Tree:
    """A copy of `value` in the structure and dtypes of `specs`."""
    pairs = zip(named_leaves(label, specs).items(), flatten_like(specs, value, label), strict=True)
    leaves = [conform(leaf, leading + spec.shape, spec.dtype, name).copy() for (name, spec), leaf in pairs]
    return unflatten(specs, leaves)
