"""The ways of using JAX that are fast on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.core.xla import compiler
from rltoolkit.errors import InputError
from rltoolkit.specs import Array, Tree

# Every result is read at once, so handing a call to another thread only adds latency.
jax.config.update("jax_cpu_enable_async_dispatch", False)

_CHANNELS_LAST = jax.lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))


def key_data(seed: int | list[int]) -> np.ndarray:
    """A random key as plain numbers, which cost less to pass to a compiled function."""
    return np.random.SeedSequence(seed).generate_state(4)


def wrap_key(data: Array) -> Array:
    """XLA's own generator: with JAX's default one, random numbers take half of a small policy call."""
    return jax.random.wrap_key_data(data, impl="rbg")


def where(condition: Array, chosen: Tree, others: Tree) -> Tree:
    """`jnp.where` over trees, with the condition on the leading axes."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(condition.reshape(condition.shape + (1,) * (b.ndim - condition.ndim)), a, b)

    return jax.tree.map(select, chosen, others)


def total(values: Array) -> Array:
    """The sum of all elements. A large matrix is summed by columns first, which a CPU does ten times as fast."""
    if values.ndim > 1 and values.size >= 2**14:
        values = jax.lax.optimization_barrier(values.reshape(-1, values.shape[-1]).sum(axis=0))
    return values.sum()


def all_finite(arrays: Tree) -> Array:
    """A sum is finite only if its terms are. One that overflows counts as not finite, too."""
    floats = [leaf for leaf in jax.tree.leaves(arrays) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return jnp.isfinite(sum(total(leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf) for leaf in floats))


def slow_in_loops(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether the function convolves on a CPU in a layout other than channels last, as `hk.Conv2D`'s gradient does.

    XLA converts such layouts only outside loops and branches. Inside one they are ten times slower.
    """
    layouts = [
        equation.params["dimension_numbers"]
        for equation, _ in compiler.operations(jax.make_jaxpr(function)(*arguments))
        if equation.primitive.name == "conv_general_dilated"
    ]
    return any(layout != _CHANNELS_LAST for layout in layouts) and jax.default_backend() == "cpu"


def scan(function: Callable[[Any, Any], tuple[Any, Any]], carry: Tree, inputs: Tree) -> tuple[Any, Any]:
    """`jax.lax.scan` for gradient steps: unrolled if a loop would be slow."""
    step = jax.jit(function)  # so that it is traced once
    return jax.lax.scan(step, carry, inputs, unroll=slow_in_loops(step, carry, jax.tree.map(lambda x: x[0], inputs)))


def named_arrays(arrays: Tree) -> dict[str, Any]:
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


def from_named_arrays(template: Tree, arrays: dict[str, np.ndarray]) -> Tree:
    """The inverse of `named_arrays`, on the device."""

    def restored(like: Any, array: Any) -> Any:
        if not _is_key(like):
            return array
        return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(jnp.zeros((), like.dtype)))

    leaves = [arrays[name] for name in named_arrays(template)]
    return jax.device_put(jax.tree.map(restored, template, jax.tree.unflatten(jax.tree.structure(template), leaves)))


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
