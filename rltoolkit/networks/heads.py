"""Heads: from features to what an agent predicts."""

import haiku as hk
import jax
import jax.numpy as jnp

from rltoolkit.specs import Array


class NoisyLinear(hk.Module):
    """A linear layer with factorised Gaussian noise on its weights (Fortunato et al., 2018, eqs. 9 to 11).

    Each call draws one set of weights for its whole batch. Without a random key, the layer uses the mean weights.

    Args:
        size: The width of its output.
        noise: σ₀, the size of the noise at the start.
        name: The Haiku module's name.
    """

    def __init__(self, size: int, noise: float = 0.5, name: str | None = None) -> None:
        super().__init__(name=name)
        self._size, self._noise = size, noise

    def __call__(self, inputs: Array) -> Array:
        width = inputs.shape[-1]
        bound, shape = width**-0.5, (width + 1, self._size)  # the last row is the bias
        weights = hk.get_parameter("mean", shape, init=hk.initializers.RandomUniform(-bound, bound))
        scale = hk.get_parameter("scale", shape, init=hk.initializers.Constant(self._noise * bound))
        key = hk.maybe_next_rng_key()
        if key is not None:
            normal = jax.random.normal(key, (width + self._size,))
            noise = jnp.sign(normal) * jnp.sqrt(jnp.abs(normal))
            weights += scale * jnp.outer(jnp.append(noise[:width], 1), noise[width:])
        return inputs @ weights[:-1] + weights[-1]


def q_head(
    features: Array,
    num_actions: int,
    *,
    dueling: bool = False,
    num_atoms: int | None = None,
    noise: float | None = None,
) -> Array:
    """Action values [B, A], or their distributions [B, A, num_atoms].

    Args:
        features: [B, F].
        num_actions: A.
        dueling: Predict a state's value and each action's advantage, and add them (Wang et al., 2016, eq. 9).
        num_atoms: The size of a distribution. None: one value for each action.
        noise: If given, the layer is a `NoisyLinear` with this σ₀.
    """
    rows, name = (1 + num_actions, "value_and_advantages") if dueling else (num_actions, "q")
    size = rows * (num_atoms or 1)
    outputs = (hk.Linear(size, name=name) if noise is None else NoisyLinear(size, noise, name))(features)
    if num_atoms is not None:
        outputs = outputs.reshape(len(outputs), -1, num_atoms)
    if not dueling:
        return outputs
    value, advantages = outputs[:, :1], outputs[:, 1:]
    return value + advantages - advantages.mean(axis=1, keepdims=True)
