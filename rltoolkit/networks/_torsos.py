"""Torsos: from observations to one feature vector."""

import dataclasses
from collections.abc import Callable, Sequence

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import tree

from rltoolkit.specs import Array, ArraySpec, Tree


@dataclasses.dataclass(frozen=True)
class Torso:
    """A Haiku function from observations [B, ...] to features [B, F], on which an agent builds its heads."""

    function: Callable[[Tree], Array]

    def __call__(self, observation: Tree) -> Array:
        return self.function(observation)


def default_torso(specs: Tree, hidden_sizes: Sequence[int], activation: Callable = jax.nn.relu) -> Torso:
    """Encodes each part of the observation as its spec suggests, and joins the parts in an MLP."""

    def torso(observation: Tree) -> Array:
        pairs = zip(tree.flatten(specs), jax.tree.leaves(observation), strict=True)
        features = jnp.concatenate([_encode(spec, value) for spec, value in pairs], axis=-1)
        for size in hidden_sizes:
            features = activation(hk.Linear(size)(features))
        return features

    return Torso(torso)


def _encode(spec: ArraySpec, value: Array) -> Array:
    """[B, *spec.shape] to [B, F]."""
    if spec.discrete and np.max(spec.num_values) > 2:
        value = jax.nn.one_hot(value - spec.minimum.astype(np.int32), np.max(spec.num_values))
        return value.reshape(len(value), -1)
    value = value.astype(jnp.float32)
    if spec.discrete:
        value -= spec.minimum.astype(np.float32)
    elif spec.dtype == np.uint8:
        value /= float(np.clip(spec.maximum.max(), 1, 255))
    if len(spec.shape) == 2 and min(spec.shape) >= 36:
        value = value[..., None]
    if value.ndim == 4:
        if value.shape[1] <= 4 < value.shape[3]:  # channels first
            value = jnp.moveaxis(value, 1, 3)
        value = _convolve(value)
    return value.reshape(len(value), -1)


def _convolve(image: Array) -> Array:
    """The Nature network (Mnih et al., 2015) if it fits, else MinAtar's one layer (Young and Tian, 2019)."""
    side = min(image.shape[1:3])
    layers = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if side >= 36 else [(16, 3, 1)] if side >= 5 else []
    for channels, kernel, stride in layers:
        image = jax.nn.relu(hk.Conv2D(channels, kernel, stride, padding="VALID")(image))
    return image
