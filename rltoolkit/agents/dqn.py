"""Deep Q-learning (Mnih et al., 2015).

With double Q-learning (van Hasselt et al., 2016), a duelling head (Wang et al., 2016), n-step returns and
prioritised replay (Schaul et al., 2016).
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from rltoolkit import networks as nets
from rltoolkit.agents import Checked, Context, Update, param
from rltoolkit.agents._actions import action_mask, require_one_choice
from rltoolkit.agents._optimizers import Adam
from rltoolkit.agents._returns import n_step_transition
from rltoolkit.replay import Batch, Prioritized, Table, Transitions, Uniform
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree, zeros

__all__ = ["DQN", "Networks"]


class Networks(NamedTuple):
    q: Callable[[Tree], Array]  # a Haiku function from observations [B, ...] to action values [B, A]
    action_shape: tuple[int, ...] = ()


class State(NamedTuple):
    params: hk.Params
    target_params: hk.Params
    optimizer: optax.OptState
    steps: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQN(Checked):
    """The defaults suit small tasks. Presets hold the settings for Atari."""

    learning_rate: float = param(1e-3, "Adam's step size.", low=0, tune=(1e-5, 1e-2))
    final_learning_rate_scale: float = param(
        0.0, "The learning rate falls linearly over the run to this multiple of itself.", low=0
    )
    adam_epsilon: float = param(1e-5, "Added to Adam's denominator.", above=0)
    max_gradient_norm: float | None = param(10.0, "Gradients are clipped to this norm.", above=0)
    discount: float = param(0.99, "γ.", low=0, high=1, tune=(0.9, 0.999))
    n_step: int = param(3, "Rewards in a return before it bootstraps.", low=1)
    double_q: bool = param(True, "The online network picks the action that the target network values.")
    target_update_period: int = param(100, "Gradient steps between copies to the target network.", low=1)
    huber_loss_parameter: float | None = param(None, "Errors beyond this cost linearly, not squared.", above=0)
    max_abs_reward: float | None = param(None, "Rewards are clipped to this for learning.", above=0)

    hidden_sizes: tuple[int, ...] = param((64, 64), "Widths of the torso's dense layers.", low=1)
    dueling: bool = param(True, "Predict a state value and advantages.")

    epsilon_start: float = param(1.0, "The chance of a random action at first.", low=0, high=1)
    epsilon_end: float = param(0.05, "The chance after the decay.", low=0, high=1, tune=(0.005, 0.3))
    epsilon_decay_steps: int = param(10_000, "Env steps over which ε falls linearly.", low=1)
    evaluation_epsilon: float = param(0.0, "The chance of a random action in evaluation.", low=0, high=1)

    batch_size: int = param(64, "Transitions in a gradient step.", low=1)
    min_replay_size: int = param(1_000, "Transitions collected before learning starts.", low=0)
    max_replay_size: int = param(100_000, "Transitions that replay holds.", low=1)
    samples_per_insert: float = param(32.0, "Transitions sampled for each one collected.", above=0)
    num_sgd_steps_per_step: int = param(32, "Gradient steps between publications of the policy.", low=1)
    prioritized: bool = param(False, "Sample transitions by their TD error.")
    priority_exponent: float = param(0.6, "α: 0 is uniform, 1 is proportional.", low=0)
    importance_sampling_exponent: float = param(0.4, "β at the start. It rises to 1 over the run.", low=0, high=1)

    def networks(self, spec: EnvironmentSpec, torso: nets.Torso | None = None) -> Networks:
        num_actions = require_one_choice(self, spec)
        encode = torso or nets.default_torso(spec.observations, self.hidden_sizes)
        return Networks(lambda o: nets.q_head(encode(o), num_actions, self.dueling), spec.actions.shape)

    def replay(self, spec: EnvironmentSpec) -> Table:
        return Table(
            windows=Transitions(self.n_step),
            sampler=Prioritized(self.priority_exponent) if self.prioritized else Uniform(),
            batch_size=self.batch_size,
            capacity=self.max_replay_size,
            min_size=self.min_replay_size,
            samples_per_insert=self.samples_per_insert,
            updates_per_step=self.num_sgd_steps_per_step,
        )

    def init(self, networks: Networks, spec: EnvironmentSpec, key: Array) -> State:
        params = hk.transform(networks.q).init(key, zeros(spec.observations, 1))
        return State(params, params, Adam(self.learning_rate).init(params), jnp.int32(0))

    def policy(self, state: State) -> hk.Params:
        return state.params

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
        decayed = jnp.minimum(context.env_steps / self.epsilon_decay_steps, 1)
        epsilon = self.epsilon_start + decayed * (self.epsilon_end - self.epsilon_start)
        epsilon = self.evaluation_epsilon if evaluation else epsilon
        q = _q(networks, policy, step.observation)
        noise = jax.random.uniform(key, (len(q), 1 + q.shape[1]))
        action = _best(jnp.where(noise[:, :1] < epsilon, noise[:, 1:], q), step.observation)
        return action.reshape(-1, *networks.action_shape), carry, ()

    def update(self, networks: Networks, state: State, batch: Batch, key: Array, context: Context) -> Update:
        o_tm1, a_tm1, r_t, discount_t, o_t = n_step_transition(batch, self.discount, self.max_abs_reward)
        q_t = _q(networks, state.target_params, o_t)
        a_t = _best(_q(networks, state.params, o_t) if self.double_q else q_t, o_t)
        target = r_t + discount_t * _select(q_t, a_t)
        weight = 1.0
        if self.prioritized:
            beta = self.importance_sampling_exponent + context.progress * (1 - self.importance_sampling_exponent)
            weight = (batch.probability.min() / batch.probability) ** beta

        def loss(params: hk.Params) -> tuple[Array, Array]:
            q_tm1 = _select(_q(networks, params, o_tm1), a_tm1.reshape(-1))
            if self.huber_loss_parameter is None:
                return jnp.mean(weight * optax.l2_loss(q_tm1, target)), q_tm1
            return jnp.mean(weight * optax.huber_loss(q_tm1, target, delta=self.huber_loss_parameter)), q_tm1

        (value, q_tm1), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        learning_rate = self.learning_rate * (1 + context.progress * (self.final_learning_rate_scale - 1))
        adam = Adam(learning_rate, self.max_gradient_norm, self.adam_epsilon)
        params, optimizer = adam.step(state.params, gradients, state.optimizer)
        steps = state.steps + 1
        target_params = optax.periodic_update(params, state.target_params, steps, self.target_update_period)
        return Update(
            State(params, target_params, optimizer, steps),
            metrics={"loss": value, "q": q_tm1.mean()},
            priorities=jnp.abs(target - q_tm1) if self.prioritized else None,
        )


def _q(networks: Networks, params: hk.Params, observation: Tree) -> Array:
    return hk.transform(networks.q).apply(params, None, observation)


def _best(scores: Array, observation: Tree) -> Array:
    """The legal action with the highest score."""
    legal = action_mask(observation)
    return jnp.argmax(scores if legal is None else jnp.where(legal, scores, -jnp.inf), axis=-1)


def _select(q: Array, action: Array) -> Array:
    """q[i, action[i]], without a gather, whose gradient is a slow scatter."""
    return jnp.sum(q * jax.nn.one_hot(action, q.shape[-1]), axis=-1)
