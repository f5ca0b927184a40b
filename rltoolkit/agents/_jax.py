"""The ways of using JAX that are fast on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.agents import _compilation_cache
from rltoolkit.specs import Array, Tree

# Every result is read at once, so handing a call to another thread only adds latency.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def jit(function: Callable[..., Any]) -> Any:
    """`jax.jit` with a cache on disk, and with XLA's older CPU runtime where it still exists.

    That runtime compiles a whole program into one function. The newer one dispatches each operation, which
    makes a small gradient step half as slow again.
    """
    _compilation_cache.enable()
    options = {"xla_cpu_use_thunk_runtime": False} if jax.__version_info__ < (0, 7) else None
    return jax.jit(function, compiler_options=options)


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


def slow_in_loops(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether the function convolves on a CPU, where a convolution's gradient is ten times slower in a loop."""
    return "conv_general_dilated" in str(jax.make_jaxpr(function)(*arguments)) and jax.default_backend() == "cpu"


def scan(function: Callable[[Any, Any], tuple[Any, Any]], carry: Tree, inputs: Tree) -> tuple[Any, Any]:
    """`jax.lax.scan` for gradient steps: unrolled if a loop would be slow."""
    unroll = slow_in_loops(function, carry, jax.tree.map(lambda leaf: leaf[0], inputs))
    return jax.lax.scan(function, carry, inputs, unroll=unroll)


def named_arrays(arrays: Tree) -> dict[str, Any]:
    """The leaves of a tree by path, such as `params/linear/w`."""
    leaves = jax.tree_util.tree_leaves_with_path(arrays)
    return {jax.tree_util.keystr(path, simple=True, separator="/") or "/": leaf for path, leaf in leaves}


def from_named_arrays(template: Tree, arrays: dict[str, np.ndarray]) -> Tree:
    """The inverse of `named_arrays`, on the device."""
    leaves = [arrays[name] for name in named_arrays(template)]
    return jax.device_put(jax.tree.unflatten(jax.tree.structure(template), leaves))
