"""What PPO and IMPALA share: the networks, and how they are run over a step or a window."""

from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from rltoolkit import networks as nets
from rltoolkit.agents.blocks import normalizers
from rltoolkit.agents.blocks.normalizers import ObservationMoments
from rltoolkit.environments import masks
from rltoolkit.networks.torsos import is_image
from rltoolkit.replay import Batch
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree, zeros


class Networks(NamedTuple):
    """An actor and a critic.

    Attributes:
        unroll: A Haiku function from observations [T, N, ...], step types [T, N] and a carry, to the parameters
            of an `ActionDistribution`, values [T, N] and the next carry.
        action_specs: The `actions` of the spec that the networks were made for.
        carry_sizes: The carry is a tuple of arrays [N, size], which are zeros at the start of an episode.
    """

    unroll: Callable[[Tree, Array, tuple[Array, ...]], tuple[Tree, Array, tuple[Array, ...]]]
    action_specs: Tree
    carry_sizes: tuple[int, ...] = ()


class Policy(NamedTuple):
    params: hk.Params
    observations: ObservationMoments


class Outputs(NamedTuple):
    """The networks' view of the actions in a batch."""

    log_prob: Array  # [T, N]
    log_ratio: Array  # [T, N] over the actor's probability; 0 where masked
    entropy: Array  # [T, N]
    value: Array  # for every step of the batch, which may be one more than it has actions


def default_networks(agent: Any, spec: EnvironmentSpec, torso: nets.Torso | None) -> Networks:
    """Builds what the agent's network settings describe. PPO and IMPALA give them the same names."""
    images = any(map(is_image, jax.tree.leaves(spec.observations)))
    shared = images if agent.shared_torso is None else agent.shared_torso
    towers = ("shared",) if shared else ("actor", "critic")
    activation = getattr(jax.nn, agent.activation or ("relu" if images else "tanh"))
    encode = torso or nets.default_torso(
        normalizers.normalized_specs(spec.observations, agent.normalize_observations, agent.normalize_pixels),
        agent.hidden_sizes,
        activation,
        image_network=agent.image_network,
        image_activation=activation,
    )

    def unroll(observation: Tree, step_type: Array, carry: tuple[Array, ...]) -> tuple[Tree, Array, tuple[Array, ...]]:
        features, carries = [], list(carry)
        for index, name in enumerate(towers):
            with hk.name_scope(name):
                features.append(nets.over_time(encode, observation))
                if agent.recurrent:
                    features[index], carries[index] = nets.gru(features[index], step_type, carry[index])
        parameters = nets.over_time(lambda x: nets.policy_head(x, spec.actions, agent.initial_std), features[0])
        return parameters, nets.over_time(hk.Linear(1, name="value"), features[-1])[..., 0], tuple(carries)

    return Networks(unroll, spec.actions, (agent.recurrent_size,) * len(towers) if agent.recurrent else ())


def unroll_length(agent: Any, num_slots: int) -> int:
    """A batch has one unroll from each slot. If it grew with their number, the run would have too few updates."""
    if agent.unroll_length or agent.batch_size:
        return agent.unroll_length or agent.max_unroll_length
    shortest = 16 if agent.recurrent else 4  # memory is learned only within an unroll
    return min(agent.max_unroll_length, max(shortest, agent.max_batch_steps // num_slots))


def initial_carry(networks: Networks, batch_size: int) -> tuple[Array, ...]:
    return tuple(jnp.zeros((batch_size, size)) for size in networks.carry_sizes)


def initial_policy(agent: Any, networks: Networks, spec: EnvironmentSpec, key: Array) -> Policy:
    moments = normalizers.observation_moments(spec.observations, agent.normalize_observations, agent.normalize_pixels)
    observation = normalizers.normalize_observations(moments, zeros(spec.observations, 1, 1))
    inputs = observation, jnp.zeros((1, 1), jnp.int8), initial_carry(networks, 1)
    return Policy(hk.transform(networks.unroll).init(key, *inputs), moments)


def act(
    networks: Networks, policy: Policy, carry: Tree, step: Step, key: Array, greedy: bool
) -> tuple[Tree, Tree, Tree]:
    """The actions, the next carry, and as extras the actions' log probabilities."""
    distribution, _, carry = _unroll(networks, policy, carry, jax.tree.map(lambda leaf: leaf[None], step), 1)
    action = distribution.mode() if greedy else distribution.sample(key)
    action, log_prob = jax.tree.map(lambda leaf: leaf[0], (action, distribution.log_prob(action)))
    return action, carry, log_prob


def evaluate(networks: Networks, policy: Policy, batch: Batch) -> Outputs:
    distribution, value, _ = _unroll(networks, policy, batch.carry, batch.step, len(batch.mask))
    log_prob = distribution.log_prob(batch.action)
    # The limit keeps the ratio finite when a Gaussian over many dimensions has moved far.
    log_ratio = jnp.where(batch.mask, jnp.minimum(log_prob - batch.extras, 20), 0)
    return Outputs(log_prob, log_ratio, distribution.entropy(), value)


def kl_estimate(log_ratio: Array) -> Array:
    """Its mean over the actor's actions is KL(actor's policy, learner's policy). It is never negative."""
    return jnp.expm1(log_ratio) - log_ratio


def _unroll(
    networks: Networks, policy: Policy, carry: Tree, step: Step, num_actions: int
) -> tuple[nets.ActionDistribution, Array, Tree]:
    observation = normalizers.normalize_observations(policy.observations, step.observation)
    parameters, value, carry = hk.transform(networks.unroll).apply(
        policy.params, None, observation, step.step_type, carry
    )
    parameters, legal = jax.tree.map(lambda leaf: leaf[:num_actions], (parameters, _legal(step)))
    return nets.ActionDistribution(networks.action_specs, parameters, legal), value, carry


def _legal(step: Step) -> Array | None:
    """The observation's `action_mask`, which may be a tree with a part for each action, as [T, N, A] bool."""
    if not masks.has_mask(step.observation):
        return None
    parts = jax.tree.leaves(step.observation[masks.KEY])
    return jnp.concatenate([part.reshape(*step.step_type.shape, -1) != 0 for part in parts], axis=-1)
