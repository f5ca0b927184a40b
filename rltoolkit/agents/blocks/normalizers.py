"""Running means and variances, as values that an agent keeps in its state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.core import where
from rltoolkit.replay import Batch
from rltoolkit.specs import IDLE, Array, ArraySpec, Tree

MAX_DEVIATIONS = 10.0  # normalised observations are clipped to this


class Moments(NamedTuple):
    """The mean and variance of each element of all the values seen. Before any, it changes nothing."""

    count: Array  # [] float32, which outlasts int32
    mean: Array
    variance: Array

    @property
    def std(self) -> Array:
        return jnp.sqrt(self.variance + 1e-8)

    def normalize(self, values: Array) -> Array:
        return (values - self.mean) / self.std

    def denormalize(self, values: Array) -> Array:
        return values * self.std + self.mean

    def including(self, values: Array, mask: Array) -> "Moments":
        """Adds the values where `mask`, which covers their leading axes, is true (Chan et al., 1979)."""
        added = mask.sum(dtype=jnp.float32)
        share = added / jnp.maximum(self.count + added, 1)
        mean = masked_mean(values, mask)
        variance, shift = masked_mean((values - mean) ** 2, mask), mean - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * variance
        return Moments(self.count + added, self.mean + share * shift, variance)


ObservationMoments = tuple[Moments | None, ...]  # for each leaf of the observation


def no_moments(shape: tuple[int, ...] = ()) -> Moments:
    return Moments(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))


def masked_mean(values: Array, mask: Array) -> Array:
    """The mean over the leading axes that `mask` covers, or 0 if it is false everywhere."""
    total = where(mask, values, jnp.zeros_like(values)).sum(tuple(range(mask.ndim)), jnp.float32)
    return total / jnp.maximum(mask.sum(), 1)


def observation_moments(specs: Tree, quantities: bool = True, pixels: bool = False) -> ObservationMoments:
    """Chooses what to normalise: bytes are pixels, and categories and booleans are always left to the torso."""

    def moments(spec: ArraySpec) -> Moments | None:
        if not _is_chosen(spec, quantities, pixels):
            return None
        scale = 255.0 if spec.dtype == np.uint8 else 1.0
        return no_moments(spec.shape)._replace(variance=jnp.full(spec.shape, scale**2))

    return tuple(moments(spec) for spec in jax.tree.leaves(specs))


def normalized_specs(specs: Tree, quantities: bool, pixels: bool) -> Tree:
    """The specs of what `normalize_observations` returns."""

    def normalized(spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.shape, np.float32) if _is_chosen(spec, quantities, pixels) else spec

    return jax.tree.map(normalized, specs)


def normalize_observations(moments: ObservationMoments, observation: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(observation)
    for index, each in enumerate(moments):
        if each is not None:
            leaves[index] = jnp.clip(each.normalize(leaves[index]), -MAX_DEVIATIONS, MAX_DEVIATIONS)
    return jax.tree.unflatten(structure, leaves)


def including_unrolls(moments: ObservationMoments, batch: Batch) -> ObservationMoments:
    """Counts every observation once, final ones too. A window's last real row is counted in the next window."""
    real, leaves = batch.step.step_type != IDLE, jax.tree.leaves(batch.step.observation)
    return tuple(
        None if each is None else each.including(leaves[index][:-1], real[:-1] & real[1:])
        for index, each in enumerate(moments)
    )


def _is_chosen(spec: ArraySpec, quantities: bool, pixels: bool) -> bool:
    return not spec.discrete and spec.dtype != np.bool_ and (pixels if spec.dtype == np.uint8 else quantities)
