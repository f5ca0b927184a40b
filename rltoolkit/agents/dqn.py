"""Deep Q-learning (Mnih et al., 2015), and its descendants as switches on one class.

Rainbow (Hessel et al., 2018) is double Q-learning, a duelling head, n-step returns, prioritised replay, a
categorical head and noisy layers. QR-DQN (Dabney et al., 2018) is the quantile head. Ape-X (Horgan et al., 2018)
adds an ε for each env and priorities from the actors. Munchausen (Vieillard et al., 2020) softens the target.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from rltoolkit import networks as nets
from rltoolkit.agents import Checked, Context, Update, param
from rltoolkit.agents.blocks import distributional as distributional
from rltoolkit.agents.blocks import q_learning as ql
from rltoolkit.agents.blocks.optimizers import Adam
from rltoolkit.agents.blocks.returns import Transition, n_step_transition
from rltoolkit.core.actions import require_one_choice
from rltoolkit.errors import InputError
from rltoolkit.networks.torsos import ImageNetwork
from rltoolkit.replay import Batch, Prioritized, Table, Transitions, Uniform
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree, zeros

__all__ = ["DQN", "Networks"]


class Networks(NamedTuple):
    # A Haiku function from observations [B, ...] to action values [B, A], or to their distributions
    # [B, A, num_atoms]. It is given a random key only with `noisy`, and never in evaluation.
    q: Callable[[Tree], Array]
    action_shape: tuple[int, ...] = ()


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
    value_rescaling: bool = param(False, "Predict about the square root of the return.", fixed=True)
    munchausen: bool = param(False, "Bootstrap from a softmax policy, and add its log to the reward.")
    munchausen_coefficient: float = param(0.9, "α: the weight of that log.", low=0, high=1)
    entropy_temperature: float = param(0.03, "τ of Munchausen's softmax.", above=0)

    hidden_sizes: tuple[int, ...] = param((64, 64), "Widths of the torso's dense layers.", low=1)
    image_network: ImageNetwork = param("nature", "The convolutions for images.", fixed=True)
    scale_observations: bool = param(False, "Map observations to [-1, 1] by the bounds of their space.", fixed=True)
    dueling: bool = param(True, "Predict a state value and advantages.")
    head: Literal["scalar", "categorical", "quantile"] = param(
        "scalar", "Predict the mean return, or its distribution in one of two forms.", fixed=True
    )
    num_atoms: int = param(51, "Atoms or quantiles in a distribution.", low=2)
    v_min: float | None = param(
        None, "The lowest categorical atom, after any rescaling. None: it follows the returns.", fixed=True
    )
    v_max: float | None = param(None, "The highest. Returns beyond an end that is set are clipped.", fixed=True)
    noisy: bool = param(False, "Explore through learned noise on the last two layers.")
    noise_scale: float = param(0.5, "σ₀: that noise at the start.", low=0)

    epsilon_start: float = param(1.0, "The chance of a random action at first.", low=0, high=1)
    epsilon_end: float = param(0.05, "The chance after the decay.", low=0, high=1, tune=(0.005, 0.5))
    epsilon_decay_steps: int = param(10_000, "Env steps over which ε falls linearly.", low=0)
    epsilon_alpha: float = param(0.0, "The envs' final ε range from epsilon_end to its power 1 + α.", low=0)
    max_random_repeat: int = param(1, "A random action is held for up to this many steps.", low=1, fixed=True)
    evaluation_epsilon: float = param(0.0, "The chance of a random action in evaluation.", low=0, high=1)

    batch_size: int = param(64, "Transitions in a gradient step.", low=1)
    min_replay_size: int = param(1_000, "Transitions collected before learning starts.", low=0)
    max_replay_size: int = param(100_000, "Transitions that replay holds.", low=1)
    samples_per_insert: float = param(32.0, "Transitions sampled for each one collected.", above=0)
    num_sgd_steps_per_step: int = param(32, "Gradient steps between publications of the policy.", low=1)
    prioritized: bool = param(False, "Sample transitions by their TD error.")
    priority_exponent: float = param(0.6, "α: 0 is uniform, 1 is proportional.", low=0)
    importance_sampling_exponent: float = param(0.4, "β at the start: 1 undoes the bias of priorities.", low=0, high=1)
    final_importance_sampling_exponent: float = param(1.0, "β moves linearly to this over the run.", low=0, high=1)
    actor_priorities: bool = param(False, "With `prioritized`, new transitions get their error, not the largest.")

    exploration_settings = ("epsilon_end",)  # which a population tunes only when asked to

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise InputError(f"DQN.v_min must be below v_max, but they are {self.v_min} and {self.v_max}.")

    def networks(self, spec: EnvironmentSpec, torso: nets.Torso | None = None) -> Networks:
        num_actions = require_one_choice(self, spec)
        noisy_sizes = self.hidden_sizes[-1:] if self.noisy and not torso else ()
        plain_sizes = self.hidden_sizes[: -1 if noisy_sizes else None]
        encode = torso or nets.default_torso(spec.observations, plain_sizes, image_network=self.image_network)
        num_atoms = None if self.head == "scalar" else self.num_atoms
        noise = self.noise_scale if self.noisy else None

        def q(observation: Tree) -> Array:
            if self.scale_observations:
                observation = ql.scale_to_bounds(spec.observations, observation)
            features = encode(observation)
            for size in noisy_sizes:
                features = jax.nn.relu(nets.NoisyLinear(size, self.noise_scale)(features))
            return nets.q_head(features, num_actions, dueling=self.dueling, num_atoms=num_atoms, noise=noise)

        return Networks(q, spec.actions.shape)

    def replay(self, spec: EnvironmentSpec) -> Table:
        return Table(
            windows=Transitions(self.n_step),
            sampler=Prioritized(self.priority_exponent, self.actor_priorities) if self.prioritized else Uniform(),
            batch_size=self.batch_size,
            capacity=self.max_replay_size,
            min_size=self.min_replay_size,
            samples_per_insert=self.samples_per_insert,
            updates_per_step=self.num_sgd_steps_per_step,
        )

    def init(self, networks: Networks, spec: EnvironmentSpec, key: Array) -> ql.State:
        q, observation = hk.transform(networks.q), zeros(spec.observations, 1)
        params = q.init(key, observation)
        found = jax.eval_shape(q.apply, params, key, observation).shape
        needed = (1, require_one_choice(self, spec), self.num_atoms)[: 2 if self.head == "scalar" else 3]
        if found != needed:
            raise InputError(
                f"For one observation, a {self.head} head needs outputs of shape {needed}, but the network gives "
                f"{found}. Change the network, or return only a Torso from network_factory."
            )
        if self.head == "categorical" and None in (self.v_min, self.v_max):
            params = distributional.with_bound(params)
        return ql.State(params, params, Adam(self.learning_rate).init(params), jnp.int32(0))

    def policy(self, state: ql.State) -> hk.Params:
        return state.params

    def initial_carry(self, networks: Networks, batch_size: int) -> Tree:
        return ql.Detour(*jnp.zeros((2, batch_size), jnp.int32)) if self.max_random_repeat > 1 else ()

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
        epsilon = self.evaluation_epsilon if evaluation else ql.exploration_rate(self, context)
        q = self._form(policy).q(self._outputs(networks, policy, step.observation, None if evaluation else key, 0))
        if self.max_random_repeat > 1 and not evaluation:
            action, carry = ql.epsilon_z_greedy(q, step.observation, epsilon, key, carry, self.max_random_repeat)
        else:
            action = ql.epsilon_greedy(q, step.observation, epsilon, key)
        return action.reshape(-1, *networks.action_shape), carry, ()

    def update(self, networks: Networks, state: ql.State, batch: Batch, key: Array, context: Context) -> Update:
        transition = self._transition(batch)
        params, target = distributional.widened(
            state.params, state.target_params, transition.r_t, transition.discount_t
        )
        state = state._replace(params=params, target_params=target)
        weight = 1.0
        if self.prioritized:
            weight = ql.importance_weights(self, batch.probability, context)

        def loss(params: hk.Params) -> tuple[Array, tuple[Array, Array]]:
            losses, priorities, q = self._losses(networks, params, state.target_params, transition, key)
            return jnp.mean(weight * losses), (priorities, q)

        (value, (priorities, q)), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        return Update(
            ql.descend(self, state, gradients, context),
            metrics={"loss": value, "q": q.mean()},
            priorities=priorities if self.prioritized else None,
        )

    def priorities(self, networks: Networks, policy: hk.Params, batch: Batch, key: Array, context: Context) -> Array:
        """An actor has no target network, so its policy stands in for that too."""
        return self._losses(networks, policy, policy, self._transition(batch), key)[1]

    def _transition(self, batch: Batch) -> Transition:
        transition = n_step_transition(batch, self.discount, self.max_abs_reward)
        return transition._replace(a_tm1=transition.a_tm1.reshape(-1))

    def _losses(
        self, networks: Networks, params: hk.Params, target_params: hk.Params, transition: Transition, key: Array
    ) -> tuple[Array, Array, Array]:
        """Each transition's loss, priority and action value."""
        target = self._target(networks, jax.lax.stop_gradient(params), target_params, transition, key)
        outputs = ql.select(self._outputs(networks, params, transition.o_tm1, key, 0), transition.a_tm1)
        form = self._form(params)
        return *form.loss(outputs, target), form.q(outputs)

    def _target(
        self, networks: Networks, params: hk.Params, target_params: hk.Params, transition: Transition, key: Array
    ) -> Array:
        o_tm1, a_tm1, r_t, discount_t, o_t = transition
        outputs_t = self._outputs(networks, target_params, o_t, key, 1)
        online, form = self._form(params), self._form(target_params)
        q_t = online.q(self._outputs(networks, params, o_t, key, 2)) if self.double_q else form.q(outputs_t)
        if not self.munchausen:
            pi_t = jax.nn.one_hot(ql.greedy(q_t, o_t), q_t.shape[-1])
            return form.target(outputs_t, pi_t, r_t, discount_t, online)

        # The Munchausen target, with τ ln π clipped below at the paper's l₀ = -1.
        tau, q_tm1 = self.entropy_temperature, form.q(self._outputs(networks, target_params, o_tm1, key, 3))
        log_pi_tm1, log_pi_t = ql.log_softmax_policy(q_tm1, o_tm1, tau), ql.log_softmax_policy(q_t, o_t, tau)
        bonus = self.munchausen_coefficient * jnp.maximum(tau * ql.select(log_pi_tm1, a_tm1), -1)
        entropy_t = -jnp.sum(jnp.exp(log_pi_t) * log_pi_t, axis=-1)
        return form.target(outputs_t, jnp.exp(log_pi_t), r_t + bonus + discount_t * tau * entropy_t, discount_t, online)

    def _outputs(self, networks: Networks, params: hk.Params, observation: Tree, key: Array, draw: int) -> Array:
        """[B, A, K], where K is 1 for a scalar head. Each `draw` from a key has its own noise."""
        key = jax.random.fold_in(key, draw) if self.noisy and key is not None else None
        return jnp.atleast_3d(hk.transform(networks.q).apply(params, key, observation))

    def _form(self, params: hk.Params) -> ql.Quantiles | ql.Categorical:
        """What the outputs of the network with these parameters mean."""
        if self.head != "categorical":
            return ql.Quantiles(self.value_rescaling, self.huber_loss_parameter)
        bound = distributional.bound_of(params)
        ends = distributional.support_ends(self.v_min, self.v_max, ql.rescale(bound) if self.value_rescaling else bound)
        return ql.Categorical(self.value_rescaling, jnp.linspace(*ends, self.num_atoms))
