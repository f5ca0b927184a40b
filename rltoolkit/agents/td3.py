"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018, algorithm 1)."""

import dataclasses
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from rltoolkit import core
from rltoolkit import networks as nets
from rltoolkit.agents import Checked, Context, Update, param
from rltoolkit.agents.blocks import continuous as continuous
from rltoolkit.agents.blocks.continuous import Networks
from rltoolkit.agents.blocks.optimizers import Adam
from rltoolkit.core.actions import require_bounded_box
from rltoolkit.replay import Batch, Table
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree

__all__ = ["TD3", "Networks"]


class State(NamedTuple):
    policy: hk.Params
    critics: tuple[hk.Params, ...]
    target_policy: hk.Params
    target_critics: tuple[hk.Params, ...]
    policy_optimizer: optax.OptState
    critic_optimizer: optax.OptState
    steps: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3(Checked):
    """The defaults suit small tasks. Noise is relative: 1 is half of the action's range."""

    learning_rate: float = param(1e-3, "Adam's step size.", low=0, tune=(1e-5, 1e-2))
    discount: float = param(0.99, "γ.", low=0, high=1, tune=(0.9, 0.999))
    n_step: int = param(1, "Rewards in a return before it bootstraps.", low=1)
    tau: float = param(0.02, "How far the targets move in a policy update.", low=0, high=1, tune=(1e-3, 0.05))
    delay: int = param(2, "Gradient steps of the critics for each update of the policy and the targets.", low=1)
    sigma: float = param(0.1, "Exploration noise, relative to half of the action's range.", low=0, tune=(0.02, 0.5))
    target_sigma: float = param(0.2, "Relative noise on the target policy's action.", low=0, tune=(0.02, 0.5))
    noise_clip: float = param(0.5, "The target noise is clipped to this.", low=0)
    hidden_sizes: tuple[int, ...] = param((64, 64), "Widths of the dense layers of each network.", low=1)

    batch_size: int = param(64, "Transitions in a gradient step.", low=1)
    min_replay_size: int = param(1_000, "Transitions collected, with uniform random actions, before learning.", low=0)
    max_replay_size: int = param(100_000, "Transitions that replay holds.", low=1)
    samples_per_insert: float = param(64.0, "Transitions sampled for each one collected.", above=0)
    num_sgd_steps_per_step: int = param(32, "Gradient steps between publications of the policy.", low=1)

    exploration_settings = ("sigma",)  # which a population tunes only when asked to

    def networks(self, spec: EnvironmentSpec, torso: nets.Torso | None = None) -> Networks:
        return continuous.default_networks(spec, torso, self.hidden_sizes, require_bounded_box(self, spec), 1)

    def replay(self, spec: EnvironmentSpec) -> Table:
        return continuous.transition_table(self)

    def init(self, networks: Networks, spec: EnvironmentSpec, key: Array) -> State:
        policy, critics = continuous.init_params(networks, spec, key, num_critics=2)
        adam = Adam(self.learning_rate)
        return State(policy, critics, policy, critics, adam.init(policy), adam.init(critics), jnp.int32(0))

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
        o_tm1, _, r_t, discount_t, o_t = transition = continuous.flat_transition(batch, self.discount)
        adam = Adam(self.learning_rate)

        # Target policy smoothing (section 5.3) and clipped double Q-learning (section 4.2).
        a_t = continuous.deterministic_action(networks, state.target_policy, o_t)
        a_t = continuous.add_noise(a_t, key, self.target_sigma, self.noise_clip)
        v_t = continuous.q_values(networks, state.target_critics, o_t, a_t).min(axis=0)
        (critic_loss, q), gradients = jax.value_and_grad(continuous.critic_loss, has_aux=True)(
            state.critics, networks, transition, r_t + discount_t * v_t
        )
        critics, critic_optimizer = adam.step(state.critics, gradients, state.critic_optimizer)
        state = state._replace(critics=critics, critic_optimizer=critic_optimizer, steps=state.steps + 1)

        def policy_loss(policy: hk.Params) -> Array:
            action = continuous.deterministic_action(networks, policy, o_tm1)
            return -continuous.q_values(networks, critics[:1], o_tm1, action).mean()

        def improve() -> State:
            policy, optimizer = adam.step(state.policy, jax.grad(policy_loss)(state.policy), state.policy_optimizer)
            return state._replace(
                policy=policy,
                policy_optimizer=optimizer,
                target_policy=optax.incremental_update(policy, state.target_policy, self.tau),
                target_critics=optax.incremental_update(critics, state.target_critics, self.tau),
            )

        # Delayed updates (section 5.2).
        due = state.steps % self.delay == 0
        state = core.cond(due, improve, state)
        return Update(state, metrics={"critic_loss": critic_loss, "q": q})
