"""An agent bound to one environment: its networks, and the shapes of all that it makes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from rltoolkit.core.actions import ActionCodec
from rltoolkit.core.protocol import Agent, Context
from rltoolkit.core.tunable import Tunable
from rltoolkit.core.xla import jax_utils
from rltoolkit.errors import InputError
from rltoolkit.networks import Torso
from rltoolkit.replay import RowFormat
from rltoolkit.replay.rows import join_frames
from rltoolkit.specs import Array, ArraySpec, EnvironmentSpec, Step, Tree, zeros

NetworkFactory = Callable[[EnvironmentSpec], Any]


class Model:
    """Computes nothing when it is built, so the launcher can check a config with it.

    Args:
        tuned: Hyperparameters that become part of the state.
        num_slots: The env slots that it trains on, over all actors.

    Attributes:
        env_spec: The env's own spec.
        spec: What the agent sees: stacked frames, and the actions of `codec`.
    """

    def __init__(
        self,
        agent: Agent,
        env_spec: EnvironmentSpec,
        network_factory: NetworkFactory | None,
        tuned: Sequence[str] = (),
        num_slots: int = 1,
    ) -> None:
        if hasattr(agent, "sized_for"):
            agent = agent.sized_for(num_slots)
        self.agent: Agent = Tunable(agent, list(tuned)) if tuned else agent
        self.env_spec = env_spec
        self.codec = ActionCodec(env_spec.actions)
        self.spec = EnvironmentSpec(_stacked(env_spec), self.codec.specs)
        self.networks = _networks(agent, self.spec, network_factory)
        self.table = agent.replay(self.spec)

    def init(self, key_data: Array) -> Tree:
        """The agent's first state."""
        state = self.agent.init(self.networks, self.spec, jax_utils.wrap_key(key_data))
        # A weak dtype, from a Python number, would change in the first update and force a recompile.
        return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf, jax.numpy.result_type(leaf)), state)

    @functools.cached_property
    def state_shapes(self) -> Tree:
        return jax.eval_shape(self.init, jax_utils.key_data(0))

    @functools.cached_property
    def policy_shapes(self) -> Tree:
        return jax.eval_shape(self.agent.policy, self.state_shapes)

    @functools.cached_property
    def row_format(self) -> RowFormat:
        def act(policy: Tree, key_data: Array, step: Step, context: Context) -> Any:
            carry = self.agent.initial_carry(self.networks, 1)
            key = jax_utils.wrap_key(key_data)
            return self.agent.act(self.networks, policy, carry, step, key, context, evaluation=False)

        context = Context(np.float32(0), np.float32(0), np.zeros(1, np.float32))
        outputs = jax.eval_shape(act, self.policy_shapes, jax_utils.key_data(0), blank_step(self.spec, 1), context)
        _, carry, extras = jax.tree.map(lambda leaf: ArraySpec(leaf.shape[1:], leaf.dtype), outputs)
        return RowFormat(
            dataclasses.replace(self.env_spec, actions=self.codec.specs), self.table.windows, extras, carry
        )


def blank_step(spec: EnvironmentSpec, num_envs: int) -> Step:
    """FIRST timesteps of zeros."""
    reward, discount = np.zeros(num_envs, np.float32), np.ones(num_envs, np.float32)
    return Step(np.zeros(num_envs, np.int8), reward, discount, zeros(spec.observations, num_envs))


def _stacked(spec: EnvironmentSpec) -> Tree:
    frame = spec.observations
    if spec.frame_stack == 1:
        return frame
    if not isinstance(frame, ArraySpec):
        raise InputError(f"Only an observation that is one array can be stacked, but this env's is {frame}.")
    low, high = (join_frames([bound] * spec.frame_stack, len(frame.shape)) for bound in (frame.minimum, frame.maximum))
    return ArraySpec(low.shape, frame.dtype, low, high, frame.discrete)


def _networks(agent: Agent, spec: EnvironmentSpec, factory: NetworkFactory | None) -> Any:
    default = agent.networks(spec)  # refuses a spec that the agent cannot serve
    if factory is None:
        return default
    made = factory(spec)
    if isinstance(made, Torso):
        return agent.networks(spec, made)
    if type(made) is not type(default):
        raise InputError(
            f"network_factory returned {made!r:.80}. Return rltoolkit.networks.Torso(function) to keep the agent's "
            f"heads, or {type(default).__module__}.{type(default).__qualname__}(...) to replace everything."
        )
    return made
