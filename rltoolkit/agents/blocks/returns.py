"""Returns over windows. Time comes first, and index t is the step from state t to state t + 1.

A masked step ends a sub-sequence: the step before it bootstraps from its own next state, and sees nothing beyond.
That is how episode ends, padding and stale steps are all handled. Results at masked steps mean nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rltoolkit.core import where
from rltoolkit.replay import Batch
from rltoolkit.specs import Array, Tree


class Transition(NamedTuple):
    """A window folded into one step. As in RLax, `tm1` is the time before the step and `t` the time after it."""

    o_tm1: Tree  # [N, ...] the window's first observation
    a_tm1: Tree  # [N, ...] the action taken there
    r_t: Array  # [N] the discounted sum of the window's rewards
    discount_t: Array  # [N] the factor on the value of o_t
    o_t: Tree  # [N, ...] the window's last real observation


def n_step_transition(batch: Batch, discount: Array, max_abs_reward: float | None = None) -> Transition:
    """Folds windows of `Transitions` (Sutton and Barto, 2018, eq. 7.1). Padding has no effect.

    Args:
        batch: N windows of up to n steps.
        discount: [] γ.
        max_abs_reward: Each reward is first clipped to ± this. None: it is not.
    """
    rewards = _clipped(batch.step.reward[1:], max_abs_reward)
    o_tm1, a_tm1 = jax.tree.map(lambda leaf: leaf[0], (batch.step.observation, batch.action))
    r_t, discount_t = rewards[0], discount * batch.step.discount[1]
    o_t = jax.tree.map(lambda leaf: leaf[1], batch.step.observation)
    for t in range(1, len(rewards)):
        real = batch.mask[t]
        r_t += jnp.where(real, discount_t * rewards[t], 0)
        discount_t *= jnp.where(real, discount * batch.step.discount[t + 1], 1)
        o_t = where(real, jax.tree.map(lambda leaf, t=t: leaf[t + 1], batch.step.observation), o_t)
    return Transition(o_tm1, a_tm1, r_t, discount_t, o_t)


class Rewards(NamedTuple):
    """What the env paid over a window. Each field is [T, ...]. Values beside it are [T + 1, ...]."""

    r_t: Array  # the reward of each step
    discount_t: Array  # γ times the env's own discount
    mask: Array  # bool: a real step to learn from


def rewards_of(batch: Batch, discount: Array, max_abs_reward: float | None = None) -> Rewards:
    """A batch's rewards, discounts and mask, each [T, N]. The arguments are those of `n_step_transition`."""
    return Rewards(_clipped(batch.step.reward[1:], max_abs_reward), discount * batch.step.discount[1:], batch.mask)


def n_step_returns(rewards: Rewards, v: Array, n: int) -> Array:
    """Returns of n steps, or of as many as the sub-sequence has left (Sutton and Barto, 2018, eq. 7.1).

    Args:
        rewards: [T, ...].
        v: [T + 1, ...] state values to bootstrap from.
        n: How many rewards a return has.
    """
    returns = v[:-1]
    for _ in range(min(n, len(returns))):
        following = jnp.concatenate([returns[1:], v[-1:]])
        returns = jnp.where(rewards.mask, rewards.r_t + rewards.discount_t * following, v[:-1])
    return returns


def gae(rewards: Rewards, v: Array, lambda_: Array) -> Array:
    """Generalised advantage estimates (Schulman et al., 2016, eq. 16).

    Args:
        rewards: [T, ...].
        v: [T + 1, ...] state values.
        lambda_: [] λ. With 0 an advantage is one TD error, and with 1 it counts all the later rewards.
    """
    return _accumulate(rewards, _td_errors(rewards, v[:-1], v[1:]), lambda_)


def lambda_returns(rewards: Rewards, v: Array, lambda_: Array) -> Array:
    """Truncated λ-returns (Sutton and Barto, 2018, section 12.3). The arguments are those of `gae`."""
    return v[:-1] + gae(rewards, v, lambda_)


def vtrace(rewards: Rewards, v: Array, rho: Array, lambda_: Array = 1.0) -> tuple[Array, Array]:
    """V-trace (Espeholt et al., 2018, eq. 1), with both kinds of importance weight clipped at 1.

    Args:
        rewards: [T, ...].
        v: [T + 1, ...] state values.
        rho: [T, ...] the chance of each action under the learner's policy, over that under the actor's.
        lambda_: [] Below 1, it shortens the traces further.

    Returns:
        The value targets, and each action's advantage without an importance weight of its own. On-policy,
        these are the λ-returns and GAE.
    """
    rho, errors = jnp.minimum(rho, 1), _td_errors(rewards, v[:-1], v[1:])
    corrections = _accumulate(rewards, rho * errors, lambda_ * rho)
    return v[:-1] + corrections, errors + rewards.discount_t * lambda_ * _next(corrections)


def retrace(rewards: Rewards, q: Array, v: Array, rho: Array, lambda_: Array = 1.0) -> Array:
    """Retrace(λ) targets for q (Munos et al., 2016).

    Args:
        rewards: [T, ...].
        q: [T, ...] values of the actions taken.
        v: [T + 1, ...] expected action values under the learner's policy.
        rho: [T, ...] as for `vtrace`.
        lambda_: [] Below 1, it shortens the traces further.
    """
    traces = lambda_ * jnp.where(rewards.mask, jnp.minimum(rho, 1), 0)
    return q + _accumulate(rewards, _td_errors(rewards, q, v[1:]), _next(traces))


def _clipped(reward: Array, limit: float | None) -> Array:
    return reward if limit is None else jnp.clip(reward, -limit, limit)


def _td_errors(rewards: Rewards, v_tm1: Array, v_t: Array) -> Array:
    if not rewards.r_t.shape == rewards.mask.shape == v_tm1.shape == v_t.shape:
        raise ValueError(
            f"Rewards {rewards.r_t.shape} and their mask {rewards.mask.shape} need values for one more step, "
            f"but those give {v_tm1.shape} before the steps and {v_t.shape} after them."
        )
    return rewards.r_t + rewards.discount_t * v_t - v_tm1


def _accumulate(rewards: Rewards, errors: Array, traces: Array) -> Array:
    """x[t] = errors[t] + discount[t] * traces[t] * x[t + 1], and 0 at masked steps."""

    def step(following: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        total = inputs[0] + inputs[1] * following
        return total, total

    inputs = jnp.where(rewards.mask, errors, 0), jnp.where(rewards.mask, rewards.discount_t * traces, 0)
    return jax.lax.scan(step, jnp.zeros_like(errors[0]), inputs, reverse=True)[1]


def _next(values: Array) -> Array:
    """values[t + 1], and 0 past the end."""
    return jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])
