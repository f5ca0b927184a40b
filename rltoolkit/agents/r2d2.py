"""Recurrent replay distributed DQN (Kapturowski et al., 2019).

Replay holds overlapping sequences, each with the actor's recurrent state at its start. That state is stale, so the
learner first refreshes it over a burn-in, and learns from the steps after. The core is a GRU where the paper has an
LSTM, and it sees the previous action but not the previous reward, which a deployed policy does not have.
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
from rltoolkit.agents.blocks import q_learning as ql
from rltoolkit.agents.blocks.optimizers import Adam
from rltoolkit.agents.blocks.returns import n_step_returns, rewards_of
from rltoolkit.core.actions import require_one_choice
from rltoolkit.networks.torsos import ImageNetwork
from rltoolkit.replay import Batch, Prioritized, Sequences, Table, Uniform
from rltoolkit.specs import FIRST, Array, EnvironmentSpec, Step, Tree, zeros

__all__ = ["R2D2", "Networks"]


class Networks(NamedTuple):
    # A Haiku function of observations, previous actions (-1 for none) and step types, all [T, N, ...], and a core
    # state [N, ...]. It returns action values [T, N, A] and the next core state, which it must reset at FIRST.
    unroll: Callable[[Tree, Array, Array, Tree], tuple[Array, Tree]]
    initial_core: Callable[[int], Tree]  # from N
    action_shape: tuple[int, ...] = ()


class Carry(NamedTuple):
    core: Tree
    action: Array  # [N] the previous one


@dataclasses.dataclass(frozen=True, kw_only=True)
class R2D2(Checked):
    """The defaults suit small tasks. Presets hold the settings for Atari."""

    learning_rate: float = param(2e-3, "Adam's step size.", low=0, tune=(1e-5, 1e-2))
    final_learning_rate_scale: float = param(0.0, "The run ends at this multiple of the learning rate.", low=0)
    adam_epsilon: float = param(1e-6, "Added to Adam's denominator.", above=0)
    max_gradient_norm: float | None = param(10.0, "Gradients are clipped to this norm.", above=0)
    discount: float = param(0.99, "γ.", low=0, high=1, tune=(0.9, 0.999))
    n_step: int = param(5, "Rewards in a return; fewer near the end of a sequence.", low=1)
    value_rescaling: bool = param(True, "Predict about the square root of the return.", fixed=True)
    target_update_period: int = param(25, "Gradient steps between copies to the target network.", low=1)

    hidden_sizes: tuple[int, ...] = param((32,), "Widths of the torso's dense layers.", low=1)
    image_network: ImageNetwork = param("nature", "The convolutions for images.", fixed=True)
    scale_observations: bool = param(False, "Map observations to [-1, 1] by the bounds of their space.", fixed=True)
    recurrent_size: int = param(32, "The width of the GRU, and of the dense layer after it.", low=1)
    burn_in_length: int = param(4, "Steps that only refresh the stored state.", low=0)
    trace_length: int = param(16, "Steps that are learned from, after the burn-in.", low=1)
    sequence_period: int = param(8, "Steps between the starts of sequences.", low=1)

    epsilon_start: float = param(1.0, "The chance of a random action at first.", low=0, high=1)
    epsilon_end: float = param(0.1, "The chance after the decay.", low=0, high=1, tune=(0.005, 0.5))
    epsilon_decay_steps: int = param(10_000, "Env steps over which ε falls linearly.", low=0)
    epsilon_alpha: float = param(1.0, "The envs' final ε range from epsilon_end to its power 1 + α.", low=0)
    evaluation_epsilon: float = param(0.0, "The chance of a random action in evaluation.", low=0, high=1)

    batch_size: int = param(32, "Sequences in a gradient step.", low=1)
    min_replay_size: int = param(200, "Sequences collected before learning starts.", low=0)
    max_replay_size: int = param(20_000, "Sequences that replay holds.", low=1)
    samples_per_insert: float = param(8.0, "Sequences sampled for each one collected.", above=0)
    num_sgd_steps_per_step: int = param(8, "Gradient steps between publications of the policy.", low=1)
    prioritized: bool = param(True, "Sample sequences by their TD errors.")
    priority_exponent: float = param(0.9, "α: 0 is uniform, 1 is proportional.", low=0)
    importance_sampling_exponent: float = param(0.6, "β at the start: 1 undoes the bias of priorities.", low=0, high=1)
    final_importance_sampling_exponent: float = param(1.0, "β moves linearly to this over the run.", low=0, high=1)
    max_priority_weight: float = param(0.9, "η: a priority mixes the largest error with the mean.", low=0, high=1)
    actor_priorities: bool = param(False, "With `prioritized`, new sequences get their error, not the largest.")

    default_num_envs = 16  # unless the run chooses `num_envs`
    exploration_settings = ("epsilon_end",)  # which a population tunes only when asked to

    def networks(self, spec: EnvironmentSpec, torso: nets.Torso | None = None) -> Networks:
        num_actions = require_one_choice(self, spec)
        encode = torso or nets.default_torso(spec.observations, self.hidden_sizes, image_network=self.image_network)

        def head(features: Array) -> Array:
            return nets.q_head(jax.nn.relu(hk.Linear(self.recurrent_size)(features)), num_actions, dueling=True)

        def unroll(observation: Tree, action: Array, step_type: Array, core: Array) -> tuple[Array, Array]:
            if self.scale_observations:
                observation = ql.scale_to_bounds(spec.observations, observation)
            features = jnp.concatenate([nets.over_time(encode, observation), jax.nn.one_hot(action, num_actions)], -1)
            memory, core = nets.gru(features, step_type, core)
            return nets.over_time(head, jnp.concatenate([features, memory], -1)), core

        return Networks(unroll, lambda size: jnp.zeros((size, self.recurrent_size)), spec.actions.shape)

    def replay(self, spec: EnvironmentSpec) -> Table:
        return Table(
            windows=Sequences(self.trace_length, self.sequence_period, self.burn_in_length),
            sampler=Prioritized(self.priority_exponent, self.actor_priorities) if self.prioritized else Uniform(),
            batch_size=self.batch_size,
            capacity=self.max_replay_size,
            min_size=self.min_replay_size,
            samples_per_insert=self.samples_per_insert,
            updates_per_step=self.num_sgd_steps_per_step,
        )

    def init(self, networks: Networks, spec: EnvironmentSpec, key: Array) -> ql.State:
        inputs = zeros(spec.observations, 1, 1), jnp.zeros((1, 1), jnp.int32), jnp.zeros((1, 1), jnp.int8)
        params = hk.transform(networks.unroll).init(key, *inputs, networks.initial_core(1))
        return ql.State(params, params, Adam(self.learning_rate).init(params), jnp.int32(0))

    def policy(self, state: ql.State) -> hk.Params:
        return state.params

    def initial_carry(self, networks: Networks, batch_size: int) -> Carry:
        return Carry(networks.initial_core(batch_size), jnp.zeros(batch_size, jnp.int32))

    def act(
        self,
        networks: Networks,
        policy: hk.Params,
        carry: Carry,
        step: Step,
        key: Array,
        context: Context,
        *,
        evaluation: bool,
    ) -> tuple[Array, Carry, Tree]:
        q, core = _unroll(networks, policy, jax.tree.map(lambda leaf: leaf[None], (step, carry.action)), carry.core)
        epsilon = self.evaluation_epsilon if evaluation else ql.exploration_rate(self, context)
        action = ql.epsilon_greedy(q[0], step.observation, epsilon, key)
        return action.reshape(-1, *networks.action_shape), Carry(core, action), ()

    def update(self, networks: Networks, state: ql.State, batch: Batch, key: Array, context: Context) -> Update:
        real = batch.mask[self.burn_in_length :]
        weight = 1.0
        if self.prioritized:
            weight = ql.importance_weights(self, batch.probability, context)
        target_q = self._q(networks, state.target_params, batch)

        def loss(params: hk.Params) -> tuple[Array, tuple[Array, Array]]:
            q = self._q(networks, params, batch)
            errors = self._errors(q, target_q, batch)
            return jnp.sum(weight * optax.l2_loss(errors)) / jnp.maximum(real.sum(), 1), (errors, q)

        (value, (errors, q)), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        q_tm1 = self._unscale(ql.select(q[:-1], _actions(batch)[self.burn_in_length :]))
        return Update(
            ql.descend(self, state, gradients, context),
            metrics={"loss": value, "q": jnp.mean(q_tm1, where=real)},
            priorities=self._priorities(errors, batch) if self.prioritized else None,
        )

    def priorities(self, networks: Networks, policy: hk.Params, batch: Batch, key: Array, context: Context) -> Array:
        """An actor has no target network, so its policy stands in for that too."""
        q = self._q(networks, policy, batch)
        return self._priorities(self._errors(q, q, batch), batch)

    def _q(self, networks: Networks, params: hk.Params, batch: Batch) -> Array:
        """The network's outputs [trace_length + 1, N, A]. No gradient flows into the burn-in."""
        inputs = batch.step, jnp.concatenate([batch.carry.action[None], _actions(batch)])
        core, start = batch.carry.core, self.burn_in_length
        if start:
            burn_in = jax.tree.map(lambda leaf: leaf[:start], inputs)
            _, core = _unroll(networks, jax.lax.stop_gradient(params), burn_in, core)
        return _unroll(networks, params, jax.tree.map(lambda leaf: leaf[start:], inputs), core)[0]

    def _errors(self, q: Array, target_q: Array, batch: Batch) -> Array:
        """Double Q-learning's n-step errors [trace_length, N] (section 2.3). They are 0 in padding."""
        observation, action, rewards = jax.tree.map(
            lambda leaf: leaf[self.burn_in_length :],
            (batch.step.observation, _actions(batch), rewards_of(batch, self.discount)),
        )
        returns = n_step_returns(rewards, self._unscale(ql.select(target_q, ql.greedy(q, observation))), self.n_step)
        target = ql.rescale(returns) if self.value_rescaling else returns
        return jnp.where(rewards.mask, target - ql.select(q[:-1], action), 0)

    def _priorities(self, errors: Array, batch: Batch) -> Array:
        mean = jnp.abs(errors).sum(axis=0) / jnp.maximum(batch.mask[self.burn_in_length :].sum(axis=0), 1)
        return self.max_priority_weight * jnp.abs(errors).max(axis=0) + (1 - self.max_priority_weight) * mean

    def _unscale(self, q: Array) -> Array:
        return ql.unscale(q) if self.value_rescaling else q


def _unroll(networks: Networks, params: hk.Params, inputs: tuple[Step, Array], core: Tree) -> tuple[Array, Tree]:
    step, previous = inputs
    previous = jnp.where(step.step_type == FIRST, -1, previous)
    return hk.transform(networks.unroll).apply(params, None, step.observation, previous, step.step_type, core)


def _actions(batch: Batch) -> Array:
    return batch.action.reshape(batch.mask.shape)
