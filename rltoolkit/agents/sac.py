"""Soft actor-critic, with a learned temperature.

Equation numbers are those of "Soft Actor-Critic Algorithms and Applications" (Haarnoja et al., 2018).
"""

import dataclasses
import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from rltoolkit import networks as nets
from rltoolkit.agents import Checked, Context, Update, param
from rltoolkit.agents.blocks import continuous as continuous
from rltoolkit.agents.blocks.continuous import Networks
from rltoolkit.agents.blocks.optimizers import Adam
from rltoolkit.core.actions import require_bounded_box
from rltoolkit.replay import Batch, Table
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree

__all__ = ["SAC", "Networks"]


class State(NamedTuple):
    policy: hk.Params
    critics: tuple[hk.Params, ...]
    target_critics: tuple[hk.Params, ...]
    log_temperature: Array
    policy_optimizer: optax.OptState  # of the policy and the temperature
    critic_optimizer: optax.OptState


@dataclasses.dataclass(frozen=True, kw_only=True)
class SAC(Checked):
    """The defaults suit small tasks. Presets hold the paper's settings, for MuJoCo and dm_control."""

    learning_rate: float = param(1e-3, "Adam's step size.", low=0, tune=(1e-5, 1e-2))
    discount: float = param(0.99, "γ.", low=0, high=1, tune=(0.9, 0.999))
    n_step: int = param(1, "Rewards in a return before it bootstraps. Entropy counts only at that point.", low=1)
    tau: float = param(0.005, "How far the target critics move in a gradient step.", low=0, high=1, tune=(1e-3, 0.05))
    entropy_coefficient: float | None = param(None, "A fixed temperature α. None: it is learned.", low=0)
    initial_temperature: float = param(0.1, "Where a learned temperature starts.", above=0)
    target_entropy: float | None = param(
        None, "What a learned temperature aims for, with actions in [-1, 1]. None: -1 for each element."
    )
    greedy_evaluation: bool | None = param(
        None, "Evaluate the likeliest action, or else a sample. None: both, and the sample if it is clearly better."
    )
    hidden_sizes: tuple[int, ...] = param((64, 64), "Widths of the dense layers of each network.", low=1)

    batch_size: int = param(64, "Transitions in a gradient step.", low=1)
    min_replay_size: int = param(1_000, "Transitions collected, with uniform random actions, before learning.", low=0)
    max_replay_size: int = param(100_000, "Transitions that replay holds.", low=1)
    samples_per_insert: float = param(64.0, "Transitions sampled for each one collected.", above=0)
    num_sgd_steps_per_step: int = param(32, "Gradient steps between publications of the policy.", low=1)

    def networks(self, spec: EnvironmentSpec, torso: nets.Torso | None = None) -> Networks:
        return continuous.default_networks(spec, torso, self.hidden_sizes, 2 * require_bounded_box(self, spec), 1)

    def replay(self, spec: EnvironmentSpec) -> Table:
        return continuous.transition_table(self)

    def init(self, networks: Networks, spec: EnvironmentSpec, key: Array) -> State:
        policy, critics = continuous.init_params(networks, spec, key, num_critics=2)
        log_temperature, adam = jnp.float32(math.log(self.initial_temperature)), Adam(self.learning_rate)
        return State(
            policy, critics, critics, log_temperature, adam.init((policy, log_temperature)), adam.init(critics)
        )

    def policy(self, state: State) -> hk.Params:
        return state.policy

    def initial_carry(self, networks: Networks, batch_size: int) -> Tree:
        return ()

    def act(
        self,
        networks: Networks,
        policy: hk.Params,
        carry: Tree,
        step: Step,
        key: Array,
        context: Context,
        *,
        evaluation: bool,
    ) -> tuple[Array, Tree, Tree]:
        if evaluation and self.greedy_evaluation is not False:
            action = jnp.tanh(_gaussian(networks, policy, step.observation)[0])
        else:
            action, _ = _sample(networks, policy, step.observation, key)
        if not evaluation:
            action = continuous.uniform_at_first(action, key, context, self.min_replay_size)
        return action.reshape(-1, *networks.action_shape), carry, ()

    def update(self, networks: Networks, state: State, batch: Batch, key: Array, context: Context) -> Update:
        o_tm1, a_tm1, r_t, discount_t, o_t = transition = continuous.flat_transition(batch, self.discount)
        target_key, policy_key = jax.random.split(key)
        adam = Adam(self.learning_rate)
        alpha = jnp.exp(state.log_temperature) if self.entropy_coefficient is None else self.entropy_coefficient
        target_entropy = -a_tm1.shape[1] if self.target_entropy is None else self.target_entropy

        # The critics learn the soft value (eqs. 3 and 5), judged by the lower of the two target critics.
        a_t, log_pi_t = _sample(networks, state.policy, o_t, target_key)
        v_t = continuous.q_values(networks, state.target_critics, o_t, a_t).min(axis=0) - alpha * log_pi_t
        (critic_loss, q), gradients = jax.value_and_grad(continuous.critic_loss, has_aux=True)(
            state.critics, networks, transition, r_t + discount_t * v_t
        )
        critics, critic_optimizer = adam.step(state.critics, gradients, state.critic_optimizer)

        def loss(params: tuple[hk.Params, Array]) -> tuple[Array, dict[str, Array]]:
            """The policy's loss (eq. 9) plus the temperature's (eq. 18), which here is linear in log α."""
            policy, log_temperature = params
            action, log_pi = _sample(networks, policy, o_tm1, policy_key)
            policy_loss = jnp.mean(alpha * log_pi - continuous.q_values(networks, critics, o_tm1, action).min(axis=0))
            entropy = -jax.lax.stop_gradient(log_pi.mean())
            temperature_loss = log_temperature * (entropy - target_entropy) if self.entropy_coefficient is None else 0
            return policy_loss + temperature_loss, {"policy_loss": policy_loss, "entropy": entropy}

        params = state.policy, state.log_temperature
        gradients, metrics = jax.grad(loss, has_aux=True)(params)
        (policy, log_temperature), policy_optimizer = adam.step(params, gradients, state.policy_optimizer)
        target_critics = optax.incremental_update(critics, state.target_critics, self.tau)
        return Update(
            State(policy, critics, target_critics, log_temperature, policy_optimizer, critic_optimizer),
            metrics={"critic_loss": critic_loss, "q": q, "temperature": alpha, **metrics},
        )


def _gaussian(networks: Networks, params: hk.Params, observation: Tree) -> tuple[Array, Array]:
    """The mean and log σ of the action before tanh."""
    mean, log_sigma = jnp.split(continuous.apply(networks.policy, params, observation), 2, axis=-1)
    return mean, jnp.clip(log_sigma, -20, 2)


def _sample(networks: Networks, params: hk.Params, observation: Tree, key: Array) -> tuple[Array, Array]:
    """Reparameterised actions [B, A] and their log densities [B] (appendix C)."""
    mean, log_sigma = _gaussian(networks, params, observation)
    noise = jax.random.normal(key, mean.shape)
    u = mean + jnp.exp(log_sigma) * noise
    log_gaussian = -0.5 * (jnp.square(noise) + math.log(2 * math.pi)) - log_sigma
    log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))  # log(1 - tanh(u)²), finite where tanh saturates
    return jnp.tanh(u), jnp.sum(log_gaussian - log_slope, axis=-1)
