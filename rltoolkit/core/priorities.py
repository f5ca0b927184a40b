"""Priorities that an actor gives its own new windows (Horgan et al., 2018)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.core.model import Model
from rltoolkit.core.protocol import Context
from rltoolkit.core.xla import compiler, jax_utils
from rltoolkit.errors import InputError
from rltoolkit.replay.rows import Chunk, assemble, columns
from rltoolkit.specs import Array, Tree

_CALL_BYTES = 8 * 2**20  # about the most rows that one call holds


class InitialPriorities:
    """Calls an agent's optional `priorities(networks, policy, batch, key, context)`, which returns [N] of them.

    Chunks vary in size, so they are cut and padded to the one size that is compiled.

    Args:
        model: Of an agent whose sampler is `Prioritized(from_actor=True)`.
        usual_windows: About how many windows a chunk holds.
        seed: For the agent's keys.
    """

    def __init__(self, model: Model, usual_windows: int, seed: int) -> None:
        agent: Any = model.agent
        if not hasattr(agent, "priorities"):
            raise InputError(
                f"{type(agent).__name__} asks for Prioritized(from_actor=True), but has no method "
                "`priorities(networks, policy, batch, key, context)`. Add it, or leave from_actor unset."
            )

        def priorities(policy: Tree, key_data: Array, fields: dict[str, Array], scalars: Array) -> tuple[Array, Array]:
            next_key, key = jax.random.split(jax_utils.wrap_key(key_data))
            batch, context = assemble(model.row_format, fields, jnp), Context(scalars[0], scalars[1])
            return agent.priorities(model.networks, policy, batch, key, context), jax.random.key_data(next_key)

        schema = self._schema = model.row_format.schema
        # A fraction of the usual chunk, so that one a little larger than usual costs only a little more.
        size = self._size = max(1, min(-(-usual_windows // 3), _CALL_BYTES // (schema.length * schema.row.itemsize)))
        self._key_data = jax_utils.key_data([seed, 1])
        fields = columns(np.zeros((size, schema.length), schema.row), np.zeros(size, schema.head), np.ones(size))
        arguments = model.policy_shapes, self._key_data, fields, np.zeros(2, np.float32)
        self._compiled = compiler.in_background(priorities, *arguments)

    def __call__(self, policy: Tree, chunk: Chunk, env_steps: int, progress: float) -> np.ndarray:
        """One priority for each window of the chunk."""
        rows, scalars, parts = chunk.dense(self._schema), np.array([env_steps, progress], np.float32), []
        for start in range(0, len(rows), self._size):
            chosen = np.minimum(np.arange(start, start + self._size), len(rows) - 1)  # the last window is the padding
            fields = columns(rows.take(chosen, axis=0), chunk.heads.take(chosen), np.ones(self._size))
            part, self._key_data = self._compiled(policy, self._key_data, fields, scalars)
            parts.append(np.asarray(part))
        return np.concatenate(parts)[: len(rows)]
