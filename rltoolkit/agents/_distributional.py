"""Distributions of returns, and losses between them. Atoms or quantiles lie along the last axis."""

import jax
import jax.numpy as jnp
import optax

from rltoolkit.specs import Array


def project(support_from: Array, probabilities: Array, support_to: Array) -> Array:
    """Moves a distribution onto other atoms (Bellemare et al., 2017, eq. 7).

    Each atom's mass is split between its two neighbours, so the mean is kept. Mass beyond an end goes to that end.

    Args:
        support_from: [..., M] atoms, in any order.
        probabilities: [..., M] their masses.
        support_to: [K] at least two increasing atoms, not necessarily evenly spaced.

    Returns:
        [..., K] masses.
    """
    gaps = jnp.diff(support_to)
    offset = jnp.clip(support_from, support_to[0], support_to[-1])[..., None, :] - support_to[:, None]  # [..., K, M]
    above, below = jnp.append(gaps, gaps[-1]), jnp.append(gaps[0], gaps)
    distance = jnp.maximum(offset / above[:, None], -offset / below[:, None])
    return jnp.sum(jnp.maximum(1 - distance, 0) * probabilities[..., None, :], axis=-1)


def quantile_loss(quantiles: Array, samples: Array, huber_parameter: float) -> Array:
    """Quantile regression (Dabney et al., 2018, eq. 10), summed over quantiles and averaged over samples.

    Args:
        quantiles: [..., K] estimates at the midpoints (k + 0.5) / K.
        samples: [..., M] equally likely targets. They get no gradient.
        huber_parameter: κ. Smaller errors cost quadratically.
    """
    count = quantiles.shape[-1]
    midpoints = (jnp.arange(count) + 0.5) / count
    error = jax.lax.stop_gradient(samples)[..., :, None] - quantiles[..., None, :]  # [..., M, K]
    weight = jnp.where(error < 0, 1 - midpoints, midpoints)
    return jnp.sum(weight * optax.huber_loss(error, delta=huber_parameter), axis=-1).mean(axis=-1)
