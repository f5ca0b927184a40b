"""IMPALA (Espeholt et al., 2018): one gradient step on each batch of unrolls, corrected for lag by V-trace."""

import dataclasses
from typing import Literal, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from rltoolkit import networks as nets
from rltoolkit.agents import Checked, Context, Update, param
from rltoolkit.agents.blocks import actor_critic
from rltoolkit.agents.blocks.actor_critic import Networks, Policy
from rltoolkit.agents.blocks.normalizers import Moments, including_unrolls, masked_mean, no_moments
from rltoolkit.agents.blocks.optimizers import Adam
from rltoolkit.agents.blocks.returns import rewards_of, vtrace
from rltoolkit.networks.torsos import ImageNetwork
from rltoolkit.replay import Batch, Queue, Table, Unrolls
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree

__all__ = ["IMPALA", "Networks"]


class State(NamedTuple):
    policy: Policy
    optimizer: optax.OptState
    returns: Moments  # the critic predicts returns normalised by these


@dataclasses.dataclass(frozen=True, kw_only=True)
class IMPALA(Checked):
    """The defaults suit small tasks. Unlike the paper's, they normalise observations and returns, and use Adam."""

    learning_rate: float = param(2e-3, "Adam's step size.", low=0, tune=(1e-5, 1e-2))
    final_learning_rate_scale: float = param(
        0.0, "The learning rate falls linearly over the run to this multiple of itself.", low=0
    )
    adam_epsilon: float = param(1e-5, "Added to Adam's denominator.", above=0)
    max_gradient_norm: float | None = param(1.0, "Gradients are clipped to this norm.", above=0)
    discount: float = param(0.99, "γ.", low=0, high=1, tune=(0.9, 0.999))
    vtrace_lambda: float = param(1.0, "λ: below 1, traces are shorter.", low=0, high=1, tune=(0.8, 1.0))
    baseline_cost: float = param(0.5, "The weight of half the critic's squared error.", low=0, tune=(0.1, 2.0))
    entropy_cost: float = param(0.01, "The weight of the entropy bonus.", low=0, tune=(1e-5, 0.05))
    max_abs_reward: float | None = param(None, "Rewards are clipped to this for learning.", above=0)

    normalize_observations: bool = param(True, "Standardise observations, except bytes and categories.", fixed=True)
    normalize_pixels: bool = param(False, "Standardise bytes too, each pixel by itself.", fixed=True)
    normalize_value: bool = param(True, "Values and advantages are in standard deviations of the return.", fixed=True)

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
    max_unroll_length: int = param(20, "The length of an unroll while there are few envs.", low=1)
    max_batch_steps: int = param(640, "With more envs, unrolls shrink to keep this many steps in a batch.", low=1)
    batch_size: int | None = param(None, "Unrolls in an update. None: one from each env of the run.", low=1)
    max_lag: int = param(32, "Steps made more than this many updates ago are masked. 0 is synchronous.", low=0)

    default_num_envs = 32  # unless the run chooses `num_envs`
    exploration_settings = ("entropy_cost",)  # which a population tunes only when asked to

    def sized_for(self, num_slots: int) -> "IMPALA":
        return dataclasses.replace(self, unroll_length=actor_critic.unroll_length(self, num_slots))

    def networks(self, spec: EnvironmentSpec, torso: nets.Torso | None = None) -> Networks:
        return actor_critic.default_networks(self, spec, torso)

    def replay(self, spec: EnvironmentSpec) -> Table:
        windows = Unrolls(self.unroll_length or self.max_unroll_length)
        return Table(windows=windows, sampler=Queue(self.max_lag), batch_size=self.batch_size)

    def init(self, networks: Networks, spec: EnvironmentSpec, key: Array) -> State:
        policy = actor_critic.initial_policy(self, networks, spec, key)
        return State(policy, Adam(self.learning_rate).init(policy.params), no_moments())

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
        gradients, (returns, metrics) = jax.grad(self._loss, has_aux=True)(state.policy.params, networks, state, batch)
        learning_rate = self.learning_rate * (1 + context.progress * (self.final_learning_rate_scale - 1))
        adam = Adam(learning_rate, self.max_gradient_norm, self.adam_epsilon)
        params, optimizer = adam.step(state.policy.params, gradients, state.optimizer)
        policy = Policy(params, including_unrolls(state.policy.observations, batch))
        return Update(State(policy, optimizer, returns), metrics)

    def _loss(
        self, params: hk.Params, networks: Networks, state: State, batch: Batch
    ) -> tuple[Array, tuple[Moments, dict[str, Array]]]:
        """The three terms of the paper's section 4.2, as means over the real steps."""
        outputs = actor_critic.evaluate(networks, state.policy._replace(params=params), batch)
        v, rho = jax.lax.stop_gradient((state.returns.denormalize(outputs.value), jnp.exp(outputs.log_ratio)))
        rewards = rewards_of(batch, self.discount, self.max_abs_reward)
        target, advantage = vtrace(rewards, v, rho, self.vtrace_lambda)
        returns = state.returns.including(target, batch.mask) if self.normalize_value else state.returns
        terms = {
            "policy_loss": -jnp.minimum(rho, 1) * advantage / returns.std * outputs.log_prob,
            "value_loss": optax.l2_loss(outputs.value[:-1], returns.normalize(target)),
            "entropy": outputs.entropy,
            "kl": actor_critic.kl_estimate(outputs.log_ratio),
        }
        means = {name: masked_mean(term, batch.mask) for name, term in terms.items()}
        loss = means["policy_loss"] + self.baseline_cost * means["value_loss"] - self.entropy_cost * means["entropy"]
        return loss, (returns, {**means, "loss": loss})
