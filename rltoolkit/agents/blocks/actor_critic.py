"""Runs an `ActorCritic` over one step or over unrolls, and the equations of policy gradients."""

from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from rltoolkit import networks as nets
from rltoolkit.agents.blocks.exploration import correlated_noise
from rltoolkit.agents.blocks.normalizers import ObservationMoments, normalize_observations
from rltoolkit.environments import masks
from rltoolkit.replay import Batch
from rltoolkit.specs import Array, Step, Tree, zeros


class ActorCriticPolicy(NamedTuple):
    """All that acting with an `ActorCritic` needs."""

    params: hk.Params
    observations: ObservationMoments  # by which observations are standardised on their way in


class ActorCriticOutputs(NamedTuple):
    """What the networks make of the steps and the actions in a batch."""

    log_prob: Array  # [T, N] of the actions taken
    entropy: Array  # [T, N]
    stiffness: Array  # [T, N] as in `networks.ActionDistribution`
    value: Array  # [T + 1, N], or [T, N] if the batch's last step has been cut off
    params: hk.Params  # as in `networks.TrainingPass`
    auxiliary: Tree  # likewise


def init_actor_critic(
    networks: nets.ActorCritic, observation_specs: Tree, moments: ObservationMoments, key: Array
) -> ActorCriticPolicy:
    """The policy before any learning. `moments` comes from `observation_moments`."""
    observation = normalize_observations(moments, zeros(observation_specs, 1, 1))
    params = nets.init(networks.unroll, key, observation, jnp.zeros((1, 1), jnp.int8), networks.initial_carry(1))
    return ActorCriticPolicy(params, moments)


def actor_critic_carry(networks: nets.ActorCritic, batch_size: int, slow_noise: float = 0.0) -> tuple[Array, ...]:
    """The networks' memory at the start of an episode and, with `slow_noise`, the noise of each continuous action."""
    continuous = [spec for spec in jax.tree.leaves(networks.action_specs) if slow_noise and not spec.discrete]
    return *networks.initial_carry(batch_size), *(jnp.zeros((batch_size, *spec.shape)) for spec in continuous)


def step_actor_critic(
    networks: nets.ActorCritic,
    policy: ActorCriticPolicy,
    carry: Tree,
    step: Step,
    key: Array,
    *,
    greedy: bool,
    slow_noise: Array | None = None,
) -> tuple[Tree, Tree, Array]:
    """Samples an action for each of B envs, or takes the likeliest if `greedy`.

    With `slow_noise` [], continuous actions are drawn with that share of `correlated_noise`, which `actor_critic_carry`
    makes room for. Their log probabilities ignore the correlation (Hollenstein et al., 2023), which biases a gradient.

    Returns:
        As `Agent.act` does: the actions [B, ...], the next carry, and the actions' log probabilities [B].
    """
    unroll = jax.tree.map(lambda leaf: leaf[None], step)  # of length 1
    parameters, _, memory = nets.apply(networks.unroll, policy.params, *_inputs(networks, policy, unroll, carry))
    distribution = nets.ActionDistribution(networks.action_specs, parameters, _legal_actions(unroll))
    slow = carry[len(networks.carry_sizes) :]
    if slow_noise is not None and slow and not greedy:
        key, *keys = jax.random.split(key, 1 + len(slow))
        pairs = zip(keys, slow, strict=True)
        noise, slow = zip(*(correlated_noise(old.shape, key, old, step, slow_noise) for key, old in pairs), strict=True)
        action = distribution.sample_with(key, noise)
    else:
        action = distribution.mode() if greedy else distribution.sample(key)
    action, log_prob = jax.tree.map(lambda leaf: leaf[0], (action, distribution.log_prob(action)))
    return action, (*memory, *slow), log_prob


def critic_value(networks: nets.ActorCritic, policy: ActorCriticPolicy, carry: Tree, step: Step) -> Array:
    """What the critic predicts for each of B envs, [B], in the units that it was trained in."""
    step = jax.tree.map(lambda leaf: leaf[None], step)
    _, value, _ = nets.apply(networks.unroll, policy.params, *_inputs(networks, policy, step, carry))
    return value[0]


def unroll_actor_critic(
    networks: nets.ActorCritic,
    policy: ActorCriticPolicy,
    batch: Batch,
    training_key: Array | None = None,
    min_std: Array | float = 0.0,
) -> ActorCriticOutputs:
    """Runs the networks over N unrolls of T actions: as the actors did, or with `training_key` as a training pass.

    `min_std` [] only enters the `stiffness` of the result.
    """
    inputs = _inputs(networks, policy, batch.step, batch.carry)
    if training_key is None:
        outputs, params, auxiliary = nets.apply(networks.unroll, policy.params, *inputs), policy.params, None
    else:
        outputs, params, auxiliary = nets.apply_in_training(networks.unroll, policy.params, training_key, *inputs)
    parameters, value, _ = outputs
    parameters, legal = jax.tree.map(lambda leaf: leaf[: len(batch.mask)], (parameters, _legal_actions(batch.step)))
    distribution = nets.ActionDistribution(networks.action_specs, parameters, legal)
    log_prob, stiffness = distribution.log_prob(batch.action), distribution.stiffness(min_std)
    return ActorCriticOutputs(log_prob, distribution.entropy(), stiffness, value, params, auxiliary)


def log_probability_ratio(log_prob: Array, actor_log_prob: Array, mask: Array) -> Array:
    """log(π / μ), capped at 20 so that the ratio stays finite when a Gaussian over many dimensions has moved far.

    Args:
        log_prob: [T, N] log π of each action, under the learner's policy.
        actor_log_prob: [T, N] log μ, under the policy that chose it.
        mask: [T, N] bool. The result is 0 where it is false.
    """
    return jnp.where(mask, jnp.minimum(log_prob - actor_log_prob, 20), 0)


def kl_estimate(log_ratio: Array) -> Array:
    """r − 1 − log r for each log r = log(π / μ). It is never negative, and its mean over μ's actions is KL(μ ‖ π)."""
    return jnp.expm1(log_ratio) - log_ratio


def clipped_surrogate_loss(ratio: Array, advantage: Array, epsilon: Array) -> Array:
    """−min(rA, clip(r, 1 − ε, 1 + ε) A) for each step (Schulman et al., 2017, eq. 7).

    Args:
        ratio: [...] r = π / μ of the actions taken.
        advantage: [...] A.
        epsilon: [] ε.
    """
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - epsilon, 1 + epsilon) * advantage)


def _inputs(networks: nets.ActorCritic, policy: ActorCriticPolicy, step: Step, carry: Tree) -> tuple[Tree, Array, Tree]:
    observation = normalize_observations(policy.observations, step.observation)
    return observation, step.step_type, carry[: len(networks.carry_sizes)]


def _legal_actions(step: Step) -> Array | None:
    """The observation's `action_mask`, whose parts may have any shape, as [T, N, A] bool."""
    if not masks.has_mask(step.observation):
        return None
    parts = jax.tree.leaves(step.observation[masks.KEY])
    return jnp.concatenate([part.reshape(*step.step_type.shape, -1) != 0 for part in parts], axis=-1)
