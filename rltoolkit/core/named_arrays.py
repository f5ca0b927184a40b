"""A state or a policy as the flat dict of arrays that a checkpoint holds, and back."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.errors import InputError
from rltoolkit.specs import Array, Tree


def named_arrays(arrays: Tree) -> dict[str, Array]:
    """The leaves of a tree by path, such as `params/linear/w`. A random key becomes its plain numbers."""
    named = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(arrays):
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "/"
        if name in named:
            raise InputError(f"Two arrays of the agent's state would be saved as {name!r}. Rename one of their keys.")
        if _is_key(leaf):
            is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
            leaf = jax.eval_shape(jax.random.key_data, leaf) if is_shape else jax.random.key_data(leaf)
        named[name] = leaf
    return named


def from_named_arrays(template: Tree, arrays: Mapping[str, np.ndarray]) -> Tree:
    """The inverse of `named_arrays`: a tree like `template`, on the device."""

    def restored(like: Array, array: np.ndarray) -> Array:
        if not _is_key(like):
            return array
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(jnp.zeros((), like.dtype)))

    leaves = [arrays[name] for name in named_arrays(template)]
    return jax.device_put(jax.tree.map(restored, template, jax.tree.unflatten(jax.tree.structure(template), leaves)))


def _is_key(leaf: Array) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
