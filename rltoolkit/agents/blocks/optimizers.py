"""The gradient step that agents share."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from rltoolkit import core
from rltoolkit.specs import Array, Tree


@dataclasses.dataclass(frozen=True)
class Adam:
    """Adam after clipping by global norm. No setting lives in its state, so any may change mid-run."""

    learning_rate: Array
    max_gradient_norm: Array | None = None
    epsilon: float = 1e-8

    def init(self, params: Tree) -> optax.OptState:
        return optax.scale_by_adam().init(params)

    def step(self, params: Tree, gradients: Tree, state: optax.OptState) -> tuple[Tree, optax.OptState]:
        if self.max_gradient_norm is not None:
            norm = jnp.sqrt(sum(core.total(leaf**2) for leaf in jax.tree.leaves(gradients)))
            scale = self.max_gradient_norm / jnp.maximum(norm, self.max_gradient_norm)
            scale = jnp.where(jnp.isfinite(norm), scale, jnp.nan)  # a scale of 0 would drop the update unnoticed
            gradients = optax.tree.scale(scale, gradients)
        direction, state = optax.scale_by_adam(eps=self.epsilon).update(gradients, state)
        return optax.tree.add_scale(params, -self.learning_rate, direction), state
