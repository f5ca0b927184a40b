"""Distributed distributional deterministic policy gradient (Barth-Maron et al., 2018)."""

import dataclasses
from typing import Literal, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from rltoolkit import networks as nets
from rltoolkit.agents import Checked, Context, Update, param
from rltoolkit.agents.blocks import continuous as continuous
from rltoolkit.agents.blocks import distributional as distributional
from rltoolkit.agents.blocks.continuous import Networks
from rltoolkit.agents.blocks.optimizers import Adam
from rltoolkit.core.actions import require_bounded_box
from rltoolkit.errors import InputError
from rltoolkit.replay import Batch, Prioritized, Table
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree

__all__ = ["D4PG", "Networks"]


class State(NamedTuple):
    policy: hk.Params
    critic: hk.Params
    target_policy: hk.Params
    target_critic: hk.Params
    policy_optimizer: optax.OptState
    critic_optimizer: optax.OptState
    steps: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class D4PG(Checked):
    """The defaults suit small tasks whose scale of returns is unknown. The paper's atoms are evenly spaced."""

    learning_rate: float = param(1e-3, "Adam's step size.", low=0, tune=(1e-5, 1e-2))
    discount: float = param(0.99, "γ.", low=0, high=1, tune=(0.9, 0.999))
    n_step: int = param(5, "Rewards in a return before it bootstraps.", low=1)
    target_update_period: int = param(100, "Gradient steps between copies to the target networks.", low=1)
    sigma: float = param(0.3, "Exploration noise, relative to half of the action's range.", low=0, tune=(0.02, 0.5))
    hidden_sizes: tuple[int, ...] = param((64, 64), "Widths of the dense layers of each network.", low=1)

    num_atoms: int = param(51, "Atoms in the critic's distribution of returns.", low=2)
    v_min: float | None = param(
        None, "The lowest discounted return that the critic can express. None: it follows the returns.", fixed=True
    )
    v_max: float | None = param(None, "The highest. Returns beyond an end that is set are clipped.", fixed=True)
    atom_spacing: Literal["linear", "log"] = param("log", "Even, or closer together near 0.", fixed=True)

    batch_size: int = param(64, "Transitions in a gradient step.", low=1)
    min_replay_size: int = param(1_000, "Transitions collected, with uniform random actions, before learning.", low=0)
    max_replay_size: int = param(100_000, "Transitions that replay holds.", low=1)
    samples_per_insert: float = param(64.0, "Transitions sampled for each one collected.", above=0)
    num_sgd_steps_per_step: int = param(32, "Gradient steps between publications of the policy.", low=1)
    prioritized: bool = param(False, "Sample transitions by the critic's error.")
    priority_exponent: float = param(0.6, "α: 0 is uniform, 1 is proportional.", low=0)
    importance_sampling_exponent: float = param(1.0, "β: 1 undoes the bias of prioritised sampling.", low=0, high=1)

    exploration_settings = ("sigma",)  # which a population tunes only when asked to

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise InputError(f"D4PG.v_min must be below v_max, but they are {self.v_min} and {self.v_max}.")

    def _atoms(self, critic: hk.Params) -> Array:
        """The returns that this critic's logits stand for."""
        low, high = distributional.support_ends(self.v_min, self.v_max, distributional.bound_of(critic))
        if self.atom_spacing == "linear":
            return jnp.linspace(low, high, self.num_atoms)
        return jnp.sinh(jnp.linspace(jnp.arcsinh(low), jnp.arcsinh(high), self.num_atoms))

    def networks(self, spec: EnvironmentSpec, torso: nets.Torso | None = None) -> Networks:
        size = require_bounded_box(self, spec)
        return continuous.default_networks(spec, torso, self.hidden_sizes, size, self.num_atoms)

    def replay(self, spec: EnvironmentSpec) -> Table:
        return continuous.transition_table(self, Prioritized(self.priority_exponent) if self.prioritized else None)

    def init(self, networks: Networks, spec: EnvironmentSpec, key: Array) -> State:
        policy, (critic,) = continuous.init_params(networks, spec, key, num_critics=1)
        if None in (self.v_min, self.v_max):
            critic = distributional.with_bound(critic)
        adam = Adam(self.learning_rate)
        return State(policy, critic, policy, critic, adam.init(policy), adam.init(critic), jnp.int32(0))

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
        action = continuous.deterministic_action(networks, policy, step.observation)
        if not evaluation:
            action = continuous.add_noise(action, key, self.sigma)
            action = continuous.uniform_at_first(action, key, context, self.min_replay_size)
        return action.reshape(-1, *networks.action_shape), carry, ()

    def update(self, networks: Networks, state: State, batch: Batch, key: Array, context: Context) -> Update:
        o_tm1, a_tm1, r_t, discount_t, o_t = continuous.flat_transition(batch, self.discount)
        critic, target_critic = distributional.widened(state.critic, state.target_critic, r_t, discount_t)
        state = state._replace(critic=critic, target_critic=target_critic)
        atoms, adam = self._atoms(state.critic), Adam(self.learning_rate)

        def distribution(policy: hk.Params, critic: hk.Params, observation: Tree) -> Array:
            action = continuous.deterministic_action(networks, policy, observation)
            return jax.nn.softmax(continuous.apply(networks.critic, critic, observation, action))

        # The n-step distributional Bellman operator, projected back onto the atoms.
        z_t = r_t[:, None] + discount_t[:, None] * self._atoms(state.target_critic)
        target = distributional.project(z_t, distribution(state.target_policy, state.target_critic, o_t), atoms)
        weight = 1.0
        if self.prioritized:
            weight = (batch.probability.min() / batch.probability) ** self.importance_sampling_exponent

        def critic_loss(critic: hk.Params) -> tuple[Array, Array]:
            losses = optax.softmax_cross_entropy(continuous.apply(networks.critic, critic, o_tm1, a_tm1), target)
            return jnp.mean(weight * losses), losses

        (loss, losses), gradients = jax.value_and_grad(critic_loss, has_aux=True)(state.critic)
        critic, critic_optimizer = adam.step(state.critic, gradients, state.critic_optimizer)

        def policy_loss(policy: hk.Params) -> Array:
            return -jnp.mean(distribution(policy, critic, o_tm1) @ atoms)

        negative_q, gradients = jax.value_and_grad(policy_loss)(state.policy)
        # The gradient of tiny returns would vanish beside Adam's ε.
        gradients = optax.tree.scale(1 / jnp.minimum(atoms[-1] - atoms[0], 1), gradients)
        policy, policy_optimizer = adam.step(state.policy, gradients, state.policy_optimizer)
        steps = state.steps + 1
        target_policy, target_critic = optax.periodic_update(
            (policy, critic), (state.target_policy, state.target_critic), steps, self.target_update_period
        )
        return Update(
            State(policy, critic, target_policy, target_critic, policy_optimizer, critic_optimizer, steps),
            metrics={"critic_loss": loss, "q": -negative_q, "edge_mass": jnp.mean(target[:, 0] + target[:, -1])},
            priorities=losses if self.prioritized else None,
        )
