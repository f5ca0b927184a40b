"""What SAC, TD3 and D4PG share: a policy and a critic over flat actions in [-1, 1], and their replay."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from rltoolkit import networks as nets
from rltoolkit.agents.blocks.returns import Transition, n_step_transition
from rltoolkit.core.protocol import Context
from rltoolkit.replay import Batch, Prioritized, Table, Transitions, Uniform
from rltoolkit.specs import Array, EnvironmentSpec, Tree, zeros


class Networks(NamedTuple):
    """Haiku functions. Actions are flat, [B, A], and lie in [-1, 1]."""

    policy: Callable[[Tree], Array]  # observations to actions before tanh; for SAC [B, 2A], means then log σ
    critic: Callable[[Tree, Array], Array]  # observations and actions to values [B, 1]; for D4PG, logits [B, K]
    action_shape: tuple[int, ...]  # the env's


def default_networks(
    spec: EnvironmentSpec, torso: nets.Torso | None, hidden_sizes: Sequence[int], policy_size: int, critic_size: int
) -> Networks:
    """Each network has its own copy of the torso, then an MLP. The action joins the critic between the two."""
    encode = torso or nets.default_torso(spec.observations, ())

    def mlp(features: Array, size: int) -> Array:
        for width in hidden_sizes:
            features = jax.nn.relu(hk.Linear(width)(features))
        # Small first outputs keep tanh away from saturation (Lillicrap et al., 2016, section 7).
        return hk.Linear(size, w_init=hk.initializers.RandomUniform(-3e-3, 3e-3), name="head")(features)

    return Networks(
        policy=lambda o: mlp(encode(o), policy_size),
        critic=lambda o, a: mlp(jnp.concatenate([encode(o), a], axis=-1), critic_size),
        action_shape=spec.actions.shape,
    )


def init_params(
    networks: Networks, spec: EnvironmentSpec, key: Array, num_critics: int
) -> tuple[hk.Params, tuple[hk.Params, ...]]:
    """The parameters of the policy, and of each critic."""
    observation, action = zeros(spec.observations, 1), jnp.zeros((1, math.prod(networks.action_shape)))
    policy_key, *keys = jax.random.split(key, 1 + num_critics)
    critics = tuple(hk.transform(networks.critic).init(key, observation, action) for key in keys)
    return hk.transform(networks.policy).init(policy_key, observation), critics


def apply(function: Callable[..., Array], params: hk.Params, *inputs: Tree) -> Array:
    return hk.transform(function).apply(params, None, *inputs)


def deterministic_action(networks: Networks, params: hk.Params, observation: Tree) -> Array:
    return jnp.tanh(apply(networks.policy, params, observation))


def q_values(networks: Networks, critics: Sequence[hk.Params], observation: Tree, action: Array) -> Array:
    """[C, B]. On a CPU, one call for each critic is faster than a batched matrix product."""
    return jnp.stack([apply(networks.critic, params, observation, action).reshape(len(action)) for params in critics])


def critic_loss(
    critics: Sequence[hk.Params], networks: Networks, transition: Transition, target: Array
) -> tuple[Array, Array]:
    """Half the squared error, summed over the critics, and their mean value."""
    q_tm1 = q_values(networks, critics, transition.o_tm1, transition.a_tm1)
    return 0.5 * jnp.square(target - q_tm1).mean(axis=1).sum(), q_tm1.mean()


def flat_transition(batch: Batch, discount: Array) -> Transition:
    transition = n_step_transition(batch, discount)
    return transition._replace(a_tm1=transition.a_tm1.reshape(len(transition.r_t), -1))


def add_noise(action: Array, key: Array, sigma: Array, limit: Array = jnp.inf) -> Array:
    """Every element of every row gets Gaussian noise of its own, clipped to ±limit."""
    return jnp.clip(action + jnp.clip(sigma * jax.random.normal(key, action.shape), -limit, limit), -1, 1)


def uniform_at_first(action: Array, key: Array, context: Context, env_steps: int) -> Array:
    """Uniform random actions for the run's first steps, and `action` after them."""
    return jnp.where(context.env_steps < env_steps, jax.random.uniform(key, action.shape, minval=-1), action)


def transition_table(agent: Any, sampler: Prioritized | None = None) -> Table:
    return Table(
        windows=Transitions(agent.n_step),
        sampler=sampler or Uniform(),
        batch_size=agent.batch_size,
        capacity=agent.max_replay_size,
        min_size=agent.min_replay_size,
        samples_per_insert=agent.samples_per_insert,
        updates_per_step=agent.num_sgd_steps_per_step,
    )
