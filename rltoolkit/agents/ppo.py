"""Proximal policy optimisation (Schulman et al., 2017), with GAE (Schulman et al., 2016).

In one process, actors wait for each update. When distributed they work on while the learner does, up to `max_lag`
updates behind it, which is Sample Factory's asynchronous PPO (Petrenko et al., 2020).
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from rltoolkit import core
from rltoolkit import networks as nets
from rltoolkit.agents import Checked, Context, Update, param
from rltoolkit.agents.blocks import actor_critic
from rltoolkit.agents.blocks.actor_critic import Networks, Outputs, Policy
from rltoolkit.agents.blocks.normalizers import Moments, including_unrolls, masked_mean, no_moments
from rltoolkit.agents.blocks.optimizers import Adam
from rltoolkit.agents.blocks.returns import gae, rewards_of, vtrace
from rltoolkit.networks.torsos import ImageNetwork
from rltoolkit.replay import Batch, Queue, Table, Unrolls
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree

__all__ = ["PPO", "Networks"]


class State(NamedTuple):
    policy: Policy
    optimizer: optax.OptState
    returns: Moments  # the critic predicts returns normalised by these
    learning_rate_scale: Array  # what `target_kl` adapts


class Targets(NamedTuple):
    advantage: Array  # [T, N]
    value: Array  # [T, N], normalised


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(Checked):
    """The defaults suit small tasks. Presets hold the settings for Atari, MuJoCo and VizDoom."""

    learning_rate: float = param(1e-3, "Adam's step size.", low=0, tune=(1e-5, 1e-2))
    final_learning_rate_scale: float = param(
        0.0, "The learning rate falls linearly over the run to this multiple of itself.", low=0
    )
    target_kl: float | None = param(
        None, "The learning rate is also scaled, by 0.01 to 10, to keep an update's KL divergence near this.", above=0
    )
    adam_epsilon: float = param(1e-5, "Added to Adam's denominator.", above=0)
    max_gradient_norm: float | None = param(0.5, "Gradients are clipped to this norm.", above=0)
    discount: float = param(0.99, "γ.", low=0, high=1, tune=(0.9, 0.999))
    gae_lambda: float = param(0.95, "λ: 0 trusts the critic, 1 the rewards.", low=0, high=1, tune=(0.8, 1.0))
    vtrace: bool = param(False, "Correct returns for the policy's lag with V-trace.")
    ppo_clipping_epsilon: float = param(0.2, "ε: how far the probability ratio may leave 1.", above=0, tune=(0.05, 0.4))
    value_cost: float = param(0.5, "The weight of the critic's squared error.", low=0, tune=(0.1, 2.0))
    entropy_cost: float = param(0.003, "The weight of the entropy bonus.", low=0, tune=(1e-5, 0.05))
    max_abs_reward: float | None = param(None, "Rewards are clipped to this for learning.", above=0)

    normalize_observations: bool = param(True, "Standardise observations, except bytes and categories.", fixed=True)
    normalize_pixels: bool = param(False, "Standardise bytes too, each pixel by itself.", fixed=True)
    normalize_value: bool = param(True, "The critic predicts standardised returns.", fixed=True)
    normalize_advantage: bool = param(True, "Standardise the advantages of each batch.")

    hidden_sizes: tuple[int, ...] = param((64, 64), "Widths of the torso's dense layers.", low=1)
    activation: Literal["tanh", "relu", "elu"] | None = param(None, "None: relu with images, else tanh.", fixed=True)
    image_network: ImageNetwork = param("nature", "The convolutions for images.", fixed=True)
    shared_torso: bool | None = param(None, "The actor and the critic share a torso. None: only with images.")
    recurrent: bool = param(False, "Put a GRU after the torso.")
    recurrent_size: int = param(64, "The GRU's width.", low=1)
    initial_std: float = param(0.6, "Of continuous actions, whose bounds count as -1 and 1.", above=1e-4, high=7)
    greedy_evaluation: bool | None = param(
        None, "Evaluate the likeliest action, or else a sample. None: both, and the sample if it is clearly better."
    )

    unroll_length: int | None = param(None, "Steps in an unroll. None: the most within the next two limits.", low=1)
    max_unroll_length: int = param(64, "The length of an unroll while there are few envs.", low=1)
    max_batch_steps: int = param(1_024, "With more envs, unrolls shrink to keep this many steps in a batch.", low=1)
    batch_size: int | None = param(None, "Unrolls in an update. None: one from each env of the run.", low=1)
    num_minibatches: int = param(4, "Gradient steps in an epoch. If recurrent, at most one for each unroll.", low=1)
    num_epochs: int = param(4, "Passes over each batch.", low=1)
    max_lag: int = param(2, "Steps made more than this many updates ago are masked. 0 is synchronous.", low=0)

    default_num_envs = 16  # unless the run chooses `num_envs`
    exploration_settings = ("entropy_cost",)  # which a population tunes only when asked to

    def sized_for(self, num_slots: int) -> "PPO":
        return dataclasses.replace(self, unroll_length=actor_critic.unroll_length(self, num_slots))

    def networks(self, spec: EnvironmentSpec, torso: nets.Torso | None = None) -> Networks:
        return actor_critic.default_networks(self, spec, torso)

    def replay(self, spec: EnvironmentSpec) -> Table:
        windows = Unrolls(self.unroll_length or self.max_unroll_length)
        return Table(windows=windows, sampler=Queue(self.max_lag), batch_size=self.batch_size)

    def init(self, networks: Networks, spec: EnvironmentSpec, key: Array) -> State:
        policy = actor_critic.initial_policy(self, networks, spec, key)
        return State(policy, Adam(self.learning_rate).init(policy.params), no_moments(), jnp.ones(()))

    def policy(self, state: State) -> Policy:
        return state.policy

    def initial_carry(self, networks: Networks, batch_size: int) -> Tree:
        return actor_critic.initial_carry(networks, batch_size)

    def act(
        self,
        networks: Networks,
        policy: Policy,
        carry: Tree,
        step: Step,
        key: Array,
        context: Context,
        *,
        evaluation: bool,
    ) -> tuple[Tree, Tree, Tree]:
        greedy = evaluation and self.greedy_evaluation is not False
        return actor_critic.act(networks, policy, carry, step, key, greedy)

    def update(self, networks: Networks, state: State, batch: Batch, key: Array, context: Context) -> Update:
        learning_rate = self.learning_rate * (1 + context.progress * (self.final_learning_rate_scale - 1))
        adam = Adam(learning_rate * state.learning_rate_scale, self.max_gradient_norm, self.adam_epsilon)
        # These apply from the next batch on, so that the learner sees this one as the actors did.
        observations = including_unrolls(state.policy.observations, batch)

        # A single pass over whole unrolls gets its targets from the forward passes that it makes anyway.
        targets = None
        if self.num_epochs > 1 or batch.mask.shape[1] % self.num_minibatches:
            targets, returns = self._targets(actor_critic.evaluate(networks, state.policy, batch), batch, state)
            state = state._replace(returns=returns)
            batch = batch._replace(step=jax.tree.map(lambda leaf: leaf[:-1], batch.step))
            if not networks.carry_sizes:  # without memory, steps can be shuffled one by one
                batch, targets = _over_steps(lambda leaf: leaf.reshape(1, -1, *leaf.shape[2:]), batch, targets)

        def gradient_step(state: State, columns: Array) -> tuple[State, dict[str, Array]]:
            gradients, (returns, metrics) = jax.grad(self._loss, has_aux=True)(
                state.policy.params, networks, state, *_select(batch, targets, columns)
            )
            params, optimizer = adam.step(state.policy.params, gradients, state.optimizer)
            policy = state.policy._replace(params=params)
            return state._replace(policy=policy, optimizer=optimizer, returns=returns), metrics

        minibatches = _shuffle(key, batch.mask.shape[1], self.num_minibatches, self.num_epochs)
        state, metrics = core.scan(gradient_step, state, minibatches)
        scale = state.learning_rate_scale
        if self.target_kl is not None:
            moved = actor_critic.evaluate(networks, state.policy, batch)
            kl = masked_mean(actor_critic.kl_estimate(moved.log_ratio), batch.mask)
            factor = jnp.where(kl > 2 * self.target_kl, 1 / 1.5, jnp.where(kl < self.target_kl / 2, 1.5, 1))
            scale = jnp.clip(scale * jnp.where(batch.mask.any(), factor, 1), 0.01, 10)
        return Update(
            state._replace(policy=Policy(state.policy.params, observations), learning_rate_scale=scale),
            metrics={**jax.tree.map(jnp.mean, metrics), "learning_rate": adam.learning_rate},
            gradient_steps=len(minibatches),
        )

    def _targets(self, outputs: Outputs, batch: Batch, state: State) -> tuple[Targets, Moments]:
        """What the loss aims at, and the moments of the returns with this batch's included."""
        rewards = rewards_of(batch, self.discount, self.max_abs_reward)
        v = state.returns.denormalize(outputs.value)
        if self.vtrace:
            target, advantage = vtrace(rewards, v, jnp.exp(outputs.log_ratio), self.gae_lambda)
        else:
            advantage = gae(rewards, v, self.gae_lambda)
            target = v[:-1] + advantage
        returns = state.returns.including(target, batch.mask) if self.normalize_value else state.returns
        advantage /= returns.std
        if self.normalize_advantage:
            advantage = no_moments().including(advantage, batch.mask).normalize(advantage)
        return Targets(advantage, returns.normalize(target)), returns

    def _loss(
        self, params: hk.Params, networks: Networks, state: State, batch: Batch, targets: Targets | None
    ) -> tuple[Array, tuple[Moments, dict[str, Array]]]:
        """The negative of the paper's eq. 9."""
        outputs, returns = actor_critic.evaluate(networks, state.policy._replace(params=params), batch), state.returns
        if targets is None:
            targets, returns = self._targets(jax.lax.stop_gradient(outputs), batch, state)
        ratio = jnp.exp(outputs.log_ratio)
        clipped = jnp.clip(ratio, 1 - self.ppo_clipping_epsilon, 1 + self.ppo_clipping_epsilon)
        terms = {
            "policy_loss": -jnp.minimum(ratio * targets.advantage, clipped * targets.advantage),
            "value_loss": (outputs.value[: len(ratio)] - targets.value) ** 2,
            "entropy": outputs.entropy,
            "kl": actor_critic.kl_estimate(outputs.log_ratio),
            "clip_fraction": ratio != clipped,
        }
        means = {name: masked_mean(term, batch.mask) for name, term in terms.items()}
        loss = means["policy_loss"] + self.value_cost * means["value_loss"] - self.entropy_cost * means["entropy"]
        return loss, (returns, {**means, "loss": loss})


def _shuffle(key: Array, size: int, num_minibatches: int, num_epochs: int) -> Array:
    """Each minibatch's columns. Those from `size` up fill out a batch that does not divide evenly."""
    count = min(num_minibatches, size)
    width = math.ceil(size / count)
    columns = jnp.tile(jnp.arange(count * width), (num_epochs, 1))
    if count > 1:
        columns = columns.at[:, :size].set(jax.random.permutation(key, columns[:, :size], axis=1, independent=True))
    return columns.reshape(num_epochs, width, count).swapaxes(1, 2).reshape(-1, width)


def _select(batch: Batch, targets: Targets | None, columns: Array) -> tuple[Batch, Targets | None]:
    real = columns < batch.mask.shape[1]
    batch, targets = _over_steps(lambda leaf: jnp.take(leaf, columns, axis=1, mode="clip"), batch, targets)
    carry = jax.tree.map(lambda leaf: jnp.take(leaf, columns, axis=0, mode="clip"), batch.carry)
    return batch._replace(carry=carry, mask=batch.mask & real), targets


def _over_steps(function: Callable[[Array], Array], batch: Batch, targets: Tree) -> tuple[Batch, Tree]:
    """Applies a function to every array whose first axis is time."""
    mapped, targets = jax.tree.map(function, (batch._replace(carry=(), probability=()), targets))
    return mapped._replace(carry=batch.carry), targets
