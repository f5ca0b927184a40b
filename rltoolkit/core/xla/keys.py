"""The random keys of the actor and the learner, in the form that costs a compiled call least."""

import jax
import numpy as np

from rltoolkit.specs import Array


def key_data(seed: int | list[int]) -> np.ndarray:
    """A random key as four plain integers, which are quicker to pass to a compiled function than a typed key."""
    return np.random.SeedSequence(seed).generate_state(4)


def wrap_key(data: Array) -> Array:
    """A key of XLA's own generator. With JAX's default one, random numbers take half of a small policy call."""
    return jax.random.wrap_key_data(data, impl="rbg")
