"""Networks over time. Inputs are [T, N, ...], and acting is an unroll with T = 1."""

from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp

from rltoolkit.networks.layers import matmul
from rltoolkit.specs import FIRST, IDLE, Array, Tree


def over_time(function: Callable[[Tree], Tree], inputs: Tree) -> Tree:
    """Applies a function of [B, ...] to [T, N, ...] in one call. Torsos and heads belong here, not in a scan."""
    steps, size = jax.tree.leaves(inputs)[0].shape[:2]
    outputs = function(jax.tree.map(lambda leaf: leaf.reshape(steps * size, *leaf.shape[2:]), inputs))
    return jax.tree.map(lambda leaf: leaf.reshape(steps, size, *leaf.shape[1:]), outputs)


def gru(features: Array, step_type: Array, carry: Array) -> tuple[Array, Array]:
    """Unrolls a gated recurrent unit (Cho et al., 2014), with the reset gate applied after the matrix product.

    As in the actor, a slot's carry is zeroed at FIRST and held through IDLE.

    Args:
        features: [T, N, F].
        step_type: [T, N].
        carry: [N, H], from before the first step. Its width sets the size of the unit.

    Returns:
        The outputs [T, N, H], and the carry after the last step.
    """
    size = carry.shape[-1]
    with hk.name_scope("gru"):
        from_inputs = over_time(hk.Linear(3 * size, name="inputs"), features)
        weights = hk.get_parameter("w", (size, 3 * size), init=hk.initializers.TruncatedNormal(size**-0.5))

    def step(before: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        from_input, kind = inputs[0], inputs[1][:, None]
        before = jnp.where(kind == FIRST, 0, before)
        (r_x, z_x, n_x), (r_h, z_h, n_h) = jnp.split(from_input, 3, -1), jnp.split(matmul(before, weights), 3, -1)
        reset, keep = jax.nn.sigmoid(r_x + r_h), jax.nn.sigmoid(z_x + z_h)
        after = jnp.where(kind == IDLE, before, keep * before + (1 - keep) * jnp.tanh(n_x + reset * n_h))
        return after, after

    carry, outputs = jax.lax.scan(step, carry, (from_inputs, step_type), unroll=len(features) == 1)
    return outputs, carry
