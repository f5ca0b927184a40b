"""Proximal policy optimisation (Schulman et al., 2017), with GAE (Schulman et al., 2016).

In one process, actors wait for each update. When distributed they work on while the learner does, up to `max_lag`
updates behind it, which is Sample Factory's asynchronous PPO (Petrenko et al., 2020).
"""

import dataclasses
from typing import Literal, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from rltoolkit import agents, core
from rltoolkit import networks as nets
from rltoolkit.agents import ActorCriticPolicy, Checked, Context, Loss, Moments, Update, param
from rltoolkit.replay import Batch, Queue, Table, Unrolls
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree

__all__ = ["PPO", "Networks", "State", "Targets"]

Networks = nets.ActorCritic


class State(NamedTuple):
    """All that learning changes."""

    policy: ActorCriticPolicy  # the weights of the actor and the critic, and the moments of the observations
    optimizer: optax.OptState
    returns: Moments  # the critic predicts returns standardised by these
    learning_rate_scale: Array  # [] the factor on each step that `target_kl` adapts


class Targets(NamedTuple):
    """What stays fixed over the epochs of one batch. It reaches `loss` as the minibatch's `extras`."""

    actor_log_prob: Array  # [T, N] of each action, under the policy that chose it
    advantage: Array  # [T, N]
    value: Array  # [T, N] the return for the critic to predict, standardised


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(Checked):
    """Several gradient steps on each batch, which may move the policy only a little.

    Presets hold the settings for Atari and VizDoom.
    """

    learning_rate: float = param(6e-4, "How far a gradient step moves the weights.", low=0, tune=(1e-5, 1e-2))
    final_learning_rate_scale: float = param(
        0.0, "The learning rate falls linearly over the run to this multiple of itself.", low=0
    )
    target_kl: float | None = param(
        None, "The learning rate is also scaled, by 0.01 to 10, to keep an update's KL divergence near this.", above=0
    )
    adam_epsilon: float = param(1e-5, "Added to Adam's denominator, so that tiny gradients take small steps.", above=0)
    max_gradient_norm: float | None = param(0.5, "Larger gradients are scaled down to this norm.", above=0)
    discount: float = param(0.997, "How much a reward one step later counts (γ).", low=0, high=1, tune=(0.9, 0.999))
    gae_lambda: float = param(
        0.98, "What advantages trust (λ): 0 the critic alone, 1 the rewards alone.", low=0, high=1, tune=(0.8, 1.0)
    )
    vtrace: bool = param(False, "Correct returns with V-trace for steps that an older policy chose.")
    ppo_clipping_epsilon: float = param(
        0.2, "The share by which an update is paid to change an action's probability (ε).", above=0, tune=(0.05, 0.4)
    )
    value_cost: float = param(0.5, "The weight of the critic's squared error in the loss.", low=0, tune=(0.1, 2.0))
    entropy_cost: float = param(0.003, "How much the policy is paid for staying random.", low=0, tune=(1e-5, 0.05))
    stiffness_cost: float = param(
        0.1, "What a continuous action pays for a mean past its bounds, and for noise below its floor.", low=0
    )
    max_abs_reward: float | None = param(None, "Rewards are clipped to ± this for learning.", above=0)

    normalize_observations: bool = param(True, "Standardise observations, except bytes and categories.", fixed=True)
    normalize_pixels: bool = param(False, "Standardise bytes too, each pixel by itself.", fixed=True)
    normalize_value: bool = param(True, "The critic predicts standardised returns.", fixed=True)
    normalize_advantage: bool = param(True, "Standardise the advantages of each batch.")

    hidden_sizes: tuple[int, ...] | None = param(
        None, "Widths of the dense layers. None: they suit the observations.", low=1, high=2**16, max_length=100
    )
    activation: Literal["tanh", "relu", "elu"] | None = param(
        None, "The function after each layer of the torso. None: relu with images, else tanh.", fixed=True
    )
    image_network: nets.ImageNetwork = param("nature", "Which convolutions encode an image.", fixed=True)
    shared_torso: bool | None = param(None, "The actor and the critic share a torso. None: only with images.")
    central_critic: bool = param(
        False, "In a multi-agent env the critic also reads the game's state(), as in MAPPO.", fixed=True
    )
    recurrent: bool = param(False, "Give the agent a memory: a GRU after the torso.")
    recurrent_size: int = param(64, "The width of that GRU.", low=1, high=2**16)
    initial_std: float = param(
        0.6, "The first standard deviation of continuous actions, whose bounds count as -1 and 1.", above=1e-4, high=7
    )
    min_std_scale: float = param(
        0.8, "The floor for stiffness_cost, in initial_std. It sinks to 0 over the run, or 2 million steps.", low=0
    )
    slow_noise: float = param(
        0.8, "The share of the noise on continuous actions that drifts, at the start of a run.", low=0, high=1
    )
    greedy_evaluation: bool | None = param(
        None, "Evaluate the likeliest action, or else a sample. None: both, and the sample if it is clearly better."
    )

    unroll_length: int | None = param(
        None,
        "Steps from one env in a batch. None: as many as max_unroll_length and max_batch_steps allow.",
        low=1,
        high=10**5,
    )
    max_unroll_length: int = param(128, "The length of an unroll while there are few envs.", low=1, high=10**5)
    max_batch_steps: int = param(
        1_024, "With more envs, unrolls shrink to keep this many steps in a batch.", low=1, high=10**9
    )
    batch_size: int | None = param(None, "Unrolls in an update. None: one from each env of the run.", low=1, high=2**20)
    num_minibatches: int = param(
        4, "Gradient steps in an epoch. If recurrent, at most one for each unroll.", low=1, high=2**16
    )
    num_epochs: int = param(8, "Passes over each batch.", low=1, high=1_000)
    max_lag: int = param(
        2, "Steps from a policy more than this many updates old are ignored. 0: actors wait.", low=0, high=2**31 - 1
    )

    default_num_envs = 8  # unless the run chooses `num_envs`
    exploration_settings = ("entropy_cost",)  # which a population tunes only when asked to

    def act(
        self,
        networks: Networks,
        policy: ActorCriticPolicy,
        carry: Tree,
        step: Step,
        key: Array,
        context: Context,
        *,
        evaluation: bool,
    ) -> tuple[Tree, Tree, Tree]:
        greedy = evaluation and self.greedy_evaluation is not False
        # Drifting noise finds the first rewards, but biases the gradient. So it fades out early in the run.
        faded = jnp.minimum(context.env_steps / 50_000, 20 * context.progress)
        slow_noise = None if evaluation else self.slow_noise * jnp.maximum(1 - faded, 0)
        return agents.step_actor_critic(networks, policy, carry, step, key, greedy=greedy, slow_noise=slow_noise)

    def loss(
        self, params: hk.Params, networks: Networks, state: State, batch: Batch, key: Array, context: Context
    ) -> Loss:
        """The negative of the paper's eq. 9 on one minibatch, and a cost that keeps continuous actions exploring."""
        sunk = jnp.maximum(context.progress, context.env_steps / 2_000_000)
        min_std = self.initial_std * self.min_std_scale * jnp.maximum(1 - sunk, 0)
        outputs = agents.unroll_actor_critic(networks, state.policy._replace(params=params), batch, key, min_std)
        targets, returns = batch.extras, state.returns
        if not isinstance(targets, Targets):  # see `update`
            targets, returns = self.targets(jax.lax.stop_gradient(outputs), state.returns, batch)
        log_ratio = agents.log_probability_ratio(outputs.log_prob, targets.actor_log_prob, batch.mask)
        ratio, epsilon = jnp.exp(log_ratio), self.ppo_clipping_epsilon
        terms = {
            "policy_loss": agents.clipped_surrogate_loss(ratio, targets.advantage, epsilon),
            "value_loss": (outputs.value[: len(ratio)] - targets.value) ** 2,
            "entropy": outputs.entropy,
            "stiffness": outputs.stiffness,
            "kl": agents.kl_estimate(log_ratio),
            "clip_fraction": (ratio < 1 - epsilon) | (ratio > 1 + epsilon),
        }
        means = {name: agents.masked_mean(term, batch.mask) for name, term in terms.items()}
        value = means["policy_loss"] + self.value_cost * means["value_loss"] - self.entropy_cost * means["entropy"]
        value += self.stiffness_cost * means["stiffness"]
        return Loss(value, means, outputs.params, outputs.auxiliary, return_moments=returns)

    def targets(self, outputs: agents.ActorCriticOutputs, returns: Moments, batch: Batch) -> tuple[Targets, Moments]:
        """The advantages (eq. 11) and the critic's targets, and the moments of the returns with these included."""
        rewards = agents.rewards_of(batch, self.discount, self.max_abs_reward)
        v = returns.denormalize(outputs.value)
        if self.vtrace:
            rho = jnp.exp(agents.log_probability_ratio(outputs.log_prob, batch.extras, batch.mask))
            target, advantage = agents.vtrace(rewards, v, rho, self.gae_lambda)
        else:
            advantage = agents.gae(rewards, v, self.gae_lambda)
            target = v[:-1] + advantage
        if self.normalize_value:
            returns = returns.including(target, batch.mask)
        advantage /= returns.std
        if self.normalize_advantage:
            advantage = agents.initial_moments().including(advantage, batch.mask).normalize(advantage)
        return Targets(batch.extras, advantage, returns.normalize(target)), returns

    def update(self, networks: Networks, state: State, batch: Batch, key: Array, context: Context) -> Update:
        """The paper's algorithm 1: compute the targets, and then take a gradient step on each minibatch."""
        optimizer, steps = self.optimizer(context), batch
        scale = None if self.target_kl is None else state.learning_rate_scale

        # One epoch over whole unrolls skips this: `loss` gets the targets from the pass that it makes anyway.
        if self.num_epochs > 1 or batch.mask.shape[1] % self.num_minibatches:
            outputs = agents.unroll_actor_critic(networks, state.policy, batch, jax.random.fold_in(key, 3))
            targets, returns = self.targets(outputs, state.returns, batch)
            state = state._replace(returns=returns)
            steps = batch._replace(step=jax.tree.map(lambda leaf: leaf[:-1], batch.step), extras=targets)
            if not networks.carry_sizes:  # without memory, steps can be shuffled one by one
                steps = agents.single_steps(steps._replace(carry=()))

        def learn(state: State, minibatch: tuple[Array, Array]) -> tuple[State, dict[str, Array]]:
            indices, key = minibatch
            chosen = steps if self.num_minibatches == 1 else agents.take_minibatch(steps, indices)
            arguments = networks, state, chosen, key, context
            params, optimizer_state, loss = agents.gradient_step(
                self.loss, state.policy.params, arguments, optimizer, state.optimizer, scale
            )
            policy = state.policy._replace(params=params)
            state = state._replace(policy=policy, optimizer=optimizer_state, returns=loss.return_moments)
            return state, {"loss": loss.value, **loss.metrics}

        indices = agents.shuffled_minibatches(key, steps.mask.shape[1], self.num_minibatches, self.num_epochs)
        keys = jax.random.split(jax.random.fold_in(key, 2), len(indices))
        state, metrics = core.scan(learn, state, (indices, keys))
        metrics = jax.tree.map(jnp.mean, metrics)
        if isinstance(optimizer, agents.Adam):  # an optax optimiser does not tell its rate
            metrics["learning_rate"] = optimizer.learning_rate if scale is None else optimizer.learning_rate * scale
        if self.target_kl is not None:
            state = state._replace(learning_rate_scale=_adapted_scale(networks, state, batch, self.target_kl))

        # The new moments apply from the next batch on, so that the learner has seen this one as the actors did.
        observations = agents.update_observation_moments(state.policy.observations, batch)
        state = state._replace(policy=state.policy._replace(observations=observations))
        return Update(state, metrics, gradient_steps=len(indices))

    def values(self, networks: Networks, state: State, carry: Tree, step: Step) -> Array:
        """The critic's V(s), [B]."""
        return state.returns.denormalize(agents.critic_value(networks, state.policy, carry, step))

    def optimizer(self, context: Context) -> agents.Optimizer:
        """Adam, with a learning rate that falls over the run. A subclass may return any optax optimiser."""
        scale = agents.linear_schedule(1, self.final_learning_rate_scale, context.progress)
        return agents.Adam(self.learning_rate * scale, self.max_gradient_norm, self.adam_epsilon)

    def auxiliary_head(self, features: Array) -> Tree:
        """A subclass may predict more from the actor's features [T, N, F]. `loss` returns that as `auxiliary`."""

    def networks(self, spec: EnvironmentSpec, torso: nets.Torso | None = None) -> Networks:
        return nets.default_actor_critic(
            agents.normalized_specs(spec.observations, self.normalize_observations, self.normalize_pixels),
            spec.actions,
            torso,
            hidden_sizes=nets.sizes_for(spec, self.hidden_sizes),
            activation=self.activation,
            image_network=self.image_network,
            shared_torso=self.shared_torso,
            recurrent_size=self.recurrent_size if self.recurrent else None,
            initial_std=self.initial_std,
            auxiliary_head=self.auxiliary_head,
            central_critic=self.central_critic,
        )

    def sized_for(self, num_slots: int) -> "PPO":
        """The agent for a run with this many envs: its unrolls shrink, unless the user has fixed the batch."""
        if self.unroll_length or self.batch_size:
            length = self.unroll_length or self.max_unroll_length
        else:
            length = agents.fit_unroll_length(num_slots, self.max_unroll_length, self.max_batch_steps, self.recurrent)
        return dataclasses.replace(self, unroll_length=length)

    def replay(self, spec: EnvironmentSpec) -> Table:
        windows = Unrolls(self.unroll_length or self.max_unroll_length)
        return Table(windows=windows, sampler=Queue(self.max_lag), batch_size=self.batch_size)

    def init(self, networks: Networks, spec: EnvironmentSpec, key: Array) -> State:
        moments = agents.observation_moments(spec.observations, self.normalize_observations, self.normalize_pixels)
        policy = agents.init_actor_critic(networks, spec.observations, moments, key)
        optimizer = self.optimizer(Context(env_steps=0.0, progress=0.0))
        returns = agents.initial_moments(std=0 if self.normalize_value else 1)  # so that only rewards set the scale
        return State(policy, agents.init_optimizer(optimizer, policy.params), returns, jnp.ones(()))

    def policy(self, state: State) -> ActorCriticPolicy:
        return state.policy

    def initial_carry(self, networks: Networks, batch_size: int) -> Tree:
        return agents.actor_critic_carry(networks, batch_size, self.slow_noise)


def _adapted_scale(networks: Networks, state: State, batch: Batch, target_kl: float) -> Array:
    """Smaller steps if the update moved the policy over twice as far as intended, and larger if under half as far."""
    log_prob = agents.unroll_actor_critic(networks, state.policy, batch).log_prob
    log_ratio = agents.log_probability_ratio(log_prob, batch.extras, batch.mask)
    kl = agents.masked_mean(agents.kl_estimate(log_ratio), batch.mask)
    factor = jnp.where(kl > 2 * target_kl, 1 / 1.5, jnp.where(kl < target_kl / 2, 1.5, 1))
    return jnp.clip(state.learning_rate_scale * jnp.where(batch.mask.any(), factor, 1), 0.01, 10)
