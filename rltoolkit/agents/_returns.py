"""Returns over windows. Time comes first, and index t is the step from state t to state t + 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rltoolkit.agents._jax import where
from rltoolkit.replay import Batch
from rltoolkit.specs import Array, Tree


class Transition(NamedTuple):
    """A window folded into one step. Leaves are [N, ...]."""

    o_tm1: Tree
    a_tm1: Tree
    r_t: Array  # the discounted sum of the window's rewards
    discount_t: Array  # the factor on the value of o_t
    o_t: Tree  # the window's last real observation


def n_step_transition(batch: Batch, discount: Array, max_abs_reward: float | None = None) -> Transition:
    """Folds windows of `Transitions` (Sutton and Barto, 2018, eq. 7.1). Padding has no effect."""
    rewards = batch.step.reward[1:]
    if max_abs_reward is not None:
        rewards = jnp.clip(rewards, -max_abs_reward, max_abs_reward)
    o_tm1, a_tm1 = jax.tree.map(lambda leaf: leaf[0], (batch.step.observation, batch.action))
    r_t, discount_t = rewards[0], discount * batch.step.discount[1]
    o_t = jax.tree.map(lambda leaf: leaf[1], batch.step.observation)
    for t in range(1, len(rewards)):
        real = batch.mask[t]
        r_t += jnp.where(real, discount_t * rewards[t], 0)
        discount_t *= jnp.where(real, discount * batch.step.discount[t + 1], 1)
        o_t = where(real, jax.tree.map(lambda leaf, t=t: leaf[t + 1], batch.step.observation), o_t)
    return Transition(o_tm1, a_tm1, r_t, discount_t, o_t)
