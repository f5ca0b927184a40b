"""The one actor, which runs every agent's policy over a batch of env slots."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.core.model import Model, blank_step
from rltoolkit.core.protocol import Context
from rltoolkit.core.xla import jax_utils
from rltoolkit.core.xla.compiler import in_background, now
from rltoolkit.environment_loop import Decision
from rltoolkit.replay.rows import join_frames
from rltoolkit.specs import FIRST, IDLE, Array, Step, Tree, zeros


class Memory(NamedTuple):
    """What the actor keeps on the device between steps."""

    key_data: Array
    carry: Tree  # [B, ...]
    frames: tuple[Array, ...]  # earlier observations to stack, oldest first


class Actor:
    """Keeps each slot's carry and frames: it resets them at FIRST and holds them through IDLE.

    Attributes:
        policy: The agent's policy, on the device. Set it before acting.
    """

    def __init__(self, model: Model, ranks: np.ndarray, seed: int, evaluation: bool) -> None:
        self.policy: Tree = None
        self._model, self._evaluation = model, evaluation
        self._num_envs = len(ranks)
        self._ranks = jax.device_put(np.asarray(ranks, np.float32))
        self.reseed(seed)
        self.set_progress(0, 0.0)
        step = blank_step(model.env_spec, self._num_envs)
        compiler = in_background if evaluation else now  # training need not wait for an evaluator
        self._act = compiler(self.act, model.policy_shapes, self._memory, step, self._context)

    def reseed(self, seed: int) -> None:
        """Forgets all memory and starts a new random stream."""
        model, spec = self._model, self._model.env_spec
        frames = (zeros(spec.observations, self._num_envs),) * (spec.frame_stack - 1)
        self._memory = Memory(jax_utils.key_data(seed), zeros(model.row_format.carry, self._num_envs), frames)

    def set_progress(self, env_steps: int, progress: float) -> None:
        # NumPy values are copied to the device on every call that uses them, so put them there once.
        steps, fraction = _to_device()(np.array([env_steps, progress], np.float32))
        self._context = Context(steps, fraction, self._ranks)

    def decide(self, step: Step) -> Decision:
        (action, extras, carry), self._memory = self._act(self.policy, self._memory, step, self._context)
        action, extras, carry = _to_host(action), _to_host(extras), _to_host(carry)
        return Decision(self._model.codec.decode(action), action, extras, carry)

    def act(self, policy: Tree, memory: Memory, step: Step, context: Context) -> tuple[Any, Memory]:
        """The pure function behind `decide`."""
        agent, networks = self._model.agent, self._model.networks
        first, idle = step.step_type == FIRST, step.step_type == IDLE
        carry = jax_utils.where(first, agent.initial_carry(networks, self._num_envs), memory.carry)
        frames = memory.frames
        if frames:
            stack = (*jax_utils.where(first, jax.tree.map(jnp.zeros_like, frames), frames), step.observation)
            frames = jax_utils.where(idle, frames, stack[1:])
            step = step._replace(observation=join_frames(list(stack), step.observation.ndim - 1, jnp))
        next_key, key = jax.random.split(jax_utils.wrap_key(memory.key_data))
        action, next_carry, extras = agent.act(networks, policy, carry, step, key, context, evaluation=self._evaluation)
        return (action, extras, carry), Memory(
            jax.random.key_data(next_key), jax_utils.where(idle, carry, next_carry), frames
        )


@functools.cache
def _to_device() -> Any:
    """For a pair of numbers. A compiled call costs a tenth of what `jax.device_put` does."""
    return now(lambda pair: (pair[0], pair[1]), np.zeros(2, np.float32), runs_once=True)


def _to_host(arrays: Tree) -> Tree:
    if type(arrays) is tuple and not arrays:
        return arrays
    return np.asarray(arrays) if hasattr(arrays, "dtype") else jax.tree.map(np.asarray, arrays)
