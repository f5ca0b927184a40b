"""The parts of Q-learning that DQN and R2D2 share. An `agent` is either: they name their settings alike."""

import dataclasses
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from rltoolkit.agents.blocks.distributional import project, quantile_loss
from rltoolkit.agents.blocks.optimizers import Adam
from rltoolkit.core.actions import action_mask
from rltoolkit.core.protocol import Context
from rltoolkit.specs import Array, ArraySpec, Tree

_SLOPE = 1e-3  # the ε of value rescaling, as in R2D2


class State(NamedTuple):
    params: hk.Params
    target_params: hk.Params
    optimizer: optax.OptState
    steps: Array


def descend(agent: Any, state: State, gradients: hk.Params, context: Context) -> State:
    """One gradient step, and a copy to the target network if one is due."""
    learning_rate = agent.learning_rate * (1 + context.progress * (agent.final_learning_rate_scale - 1))
    adam = Adam(learning_rate, agent.max_gradient_norm, agent.adam_epsilon)
    params, optimizer = adam.step(state.params, gradients, state.optimizer)
    steps = state.steps + 1
    target_params = optax.periodic_update(params, state.target_params, steps, agent.target_update_period)
    return State(params, target_params, optimizer, steps)


def scale_to_bounds(specs: Tree, observation: Tree) -> Tree:
    """Maps each float that has two distinct, finite bounds to [-1, 1]."""

    def scale(spec: ArraySpec, value: Array) -> Array:
        if spec.discrete or spec.dtype.kind != "f":
            return value
        usable = spec.bounded & (spec.minimum < spec.maximum)
        low, high = np.where(usable, spec.minimum, -1), np.where(usable, spec.maximum, 1)
        return (value - (high + low) / 2) * (2 / (high - low))

    return jax.tree.map(scale, specs, observation)


def rescale(value: Array) -> Array:
    """h(x) = sign(x) (√(|x| + 1) − 1) + εx, which tames returns without clipping rewards (Pohlen et al., 2018)."""
    return value / (jnp.sqrt(jnp.abs(value) + 1) + 1) + _SLOPE * value  # the same, but precise for tiny values too


def unscale(scaled: Array) -> Array:
    """The inverse of `rescale`, in a form that loses no precision to cancellation."""
    slope = 1 + 2 * _SLOPE
    root = 2 * scaled / (slope + jnp.sqrt(slope**2 + 4 * _SLOPE * jnp.abs(scaled)))  # sign(x) (√(|x| + 1) − 1)
    return root * (jnp.abs(root) + 2)


def greedy(scores: Array, observation: Tree) -> Array:
    """The legal action with the highest score."""
    legal = action_mask(observation)
    return jnp.argmax(scores if legal is None else jnp.where(legal, scores, -jnp.inf), axis=-1)


def epsilon_greedy(q: Array, observation: Tree, epsilon: Array, key: Array) -> Array:
    """For q [B, A], and one ε or one for each slot. Random actions are legal too."""
    noise = jax.random.uniform(key, (len(q), 1 + q.shape[1]))
    return greedy(jnp.where((noise[:, 0] < epsilon)[:, None], noise[:, 1:], q), observation)


class Detour(NamedTuple):
    """A random action that each slot is repeating."""

    action: Array  # [B]
    steps_left: Array  # [B]


def epsilon_z_greedy(
    q: Array, observation: Tree, epsilon: Array, key: Array, detour: Detour, longest: int
) -> tuple[Array, Detour]:
    """Holds each random action for 1 to `longest` steps (Dabney et al., 2021). If it turns illegal, draws another."""
    noise = jax.random.uniform(key, (len(q), 2 + q.shape[1]))
    held, length = detour.steps_left > 0, 1 + (noise[:, 1] * longest).astype(jnp.int32)
    steps = jnp.where(held, detour.steps_left, jnp.where(noise[:, 0] < epsilon, length, 0))
    scores = noise[:, 2:] + held[:, None] * jax.nn.one_hot(detour.action, q.shape[1])
    action = greedy(jnp.where(steps[:, None] > 0, scores, q), observation)
    return action, Detour(action, jnp.maximum(steps - 1, 0))


def exploration_rate(agent: Any, context: Context) -> Array:
    """Falls linearly to epsilon_end ** (1 + α rank), which is Ape-X's ε (Horgan et al., 2018)."""
    end = agent.epsilon_end ** (1 + agent.epsilon_alpha * context.rank) if agent.epsilon_alpha else agent.epsilon_end
    if not agent.epsilon_decay_steps:
        return end
    return end + jnp.maximum(1 - context.env_steps / agent.epsilon_decay_steps, 0) * (agent.epsilon_start - end)


def log_softmax_policy(q: Array, observation: Tree, temperature: Array) -> Array:
    """Over the legal actions. It stays finite where none is legal, as at the end of a game."""
    legal = action_mask(observation)
    return jax.nn.log_softmax(q / temperature if legal is None else jnp.where(legal, q / temperature, -1e30))


def importance_weights(agent: Any, probability: Array, context: Context) -> Array:
    """Undoes the bias of priorities, the more so as β rises over the run (Schaul et al., 2016, section 3.4)."""
    first, last = agent.importance_sampling_exponent, agent.final_importance_sampling_exponent
    return (probability.min() / probability) ** (first + context.progress * (last - first))


def select(values: Array, action: Array) -> Array:
    """The action's entry in values [..., A] or [..., A, K], without a gather, whose gradient is a slow scatter."""
    chosen = jax.nn.one_hot(action, values.shape[action.ndim])
    return jnp.sum(values * (chosen if chosen.ndim == values.ndim else chosen[..., None]), axis=action.ndim)


@dataclasses.dataclass(frozen=True)
class Quantiles:
    """Outputs [N, A, K] that are equally likely returns (Dabney et al., 2018). With K = 1, the mean return."""

    rescaled: bool
    huber_parameter: float | None

    def q(self, outputs: Array) -> Array:
        """Mean returns, in the units of the rewards."""
        return (unscale(outputs) if self.rescaled else outputs).mean(axis=-1)

    def target(self, outputs_t: Array, pi_t: Array, r_t: Array, discount_t: Array, online: Any) -> Array:
        """[N, K]: a reward, then the returns of the policy pi_t [N, A], for a network whose form is `online`."""
        returns_t = jnp.sum(pi_t[..., None] * (unscale(outputs_t) if self.rescaled else outputs_t), axis=1)
        target = r_t[:, None] + discount_t[:, None] * returns_t
        return rescale(target) if self.rescaled else target

    def loss(self, outputs: Array, target: Array) -> tuple[Array, Array]:
        """The losses and priorities [N] of the outputs [N, K] for the actions taken."""
        if outputs.shape[-1] > 1:
            loss = quantile_loss(outputs, target, self.huber_parameter or 1.0)
            return loss, loss
        error = (target - outputs)[:, 0]
        loss = error**2 / 2 if self.huber_parameter is None else optax.huber_loss(error, delta=self.huber_parameter)
        return loss, jnp.abs(error)


@dataclasses.dataclass(frozen=True)
class Categorical:
    """Outputs [N, A, K] that are the logits of fixed returns (Bellemare et al., 2017). Used as `Quantiles` is."""

    rescaled: bool
    support: Array  # [K], rescaled if the values are

    @property
    def returns(self) -> Array:
        return unscale(self.support) if self.rescaled else self.support

    def q(self, outputs: Array) -> Array:
        return jnp.sum(jax.nn.softmax(outputs) * self.returns, axis=-1)

    def target(self, outputs_t: Array, pi_t: Array, r_t: Array, discount_t: Array, online: Any) -> Array:
        probabilities = jnp.sum(pi_t[..., None] * jax.nn.softmax(outputs_t), axis=1)
        # Rescaling only spaces the atoms unevenly. Projecting in the units of the rewards keeps the mean.
        return project(r_t[:, None] + discount_t[:, None] * self.returns, probabilities, online.returns)

    def loss(self, outputs: Array, target: Array) -> tuple[Array, Array]:
        """The KL divergence is also the priority, as in Rainbow."""
        divergence = jnp.sum(jax.scipy.special.xlogy(target, target) - target * jax.nn.log_softmax(outputs), axis=-1)
        return divergence, jnp.maximum(divergence, 0)
