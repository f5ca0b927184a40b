"""The one learner, which applies every agent's updates and lets no non-finite one through."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.core.devices import Devices
from rltoolkit.core.model import Model
from rltoolkit.core.protocol import Context
from rltoolkit.core.xla import compiler, jax_utils
from rltoolkit.errors import InputError
from rltoolkit.replay import Prioritized, Queue
from rltoolkit.replay.rows import Sample, assemble, columns
from rltoolkit.specs import Array, Tree


class Learned(NamedTuple):
    """All that learning has produced so far. It is never changed in place, so other threads may read it."""

    state: Tree
    key_data: Array
    version: int = 0  # learner steps that changed the state
    gradient_steps: int = 0
    skipped: int = 0  # updates that were not finite
    valid_from: int = 0  # a queue's steps from earlier versions were made by a policy that has been replaced


class Outcome(NamedTuple):
    """What one learner step reports."""

    metrics: dict[str, float]  # means over the updates applied, of the values that are finite
    keys: np.ndarray  # of the windows with new priorities
    priorities: np.ndarray
    applied: list[bool]  # for each update
    lag: int  # versions since the oldest step in its batches, stale ones included


class _Result(NamedTuple):
    state: Tree
    key_data: Array
    numbers: Array  # whether all is finite, the largest lag, then the metrics: one array is one transfer
    priorities: Array


class Learner:
    """Makes the table's `updates_per_step` updates in one compiled call.

    Finiteness is checked once for the whole call. Only if that fails are the updates made again one by one,
    to drop the bad ones and keep the rest.

    Attributes:
        learned: It may be swapped for another, which then shares the compiled code.
        devices: Where `learned` must be replicated.
    """

    def __init__(self, model: Model, batch_size: int, seed: int) -> None:
        self._model, self._batch_size = model, batch_size
        self._metric_names: list[str] = []
        self._gradient_steps = 1
        self.devices = Devices(batch_size)
        self._init = compiler.in_background(
            model.init, jax_utils.key_data(0), runs_once=True
        )  # while the update is traced
        self._traced_update = jax.jit(self._update)  # so that it is traced once
        self._together = model.table.updates_per_step
        if self._together > 1 and jax_utils.slow_in_loops(self._updates, *self._blank_arguments(1)):
            self._together = 1
        self._compiled: dict[int, Callable[..., _Result]] = {}
        self._program(self._together)
        self.learned = self.initial(seed)

    def initial(self, seed: int) -> Learned:
        """What there is before any learning."""
        return Learned(
            *self.devices.replicate((self._init(jax_utils.key_data([seed, 0])), jax_utils.key_data([seed, 1])))
        )

    def step(self, sample: Sample, env_steps: int, progress: float) -> Outcome:
        """Learns from `updates_per_step * batch_size` windows."""
        state, key_data, version, gradient_steps, skipped, valid_from = self.learned
        scalars = np.array([env_steps, progress, 0, 0], np.float32)
        scalars.view(np.int32)[2:] = version, valid_from  # float32 could not hold every version
        size = self._together * self._batch_size
        parts = [slice(start, start + size) for start in range(0, len(sample.keys), size)]
        applied: list[bool] = []
        numbers, keys, priorities = [], [sample.keys[:0]], [np.zeros(0, np.float32)]
        while parts:
            part = parts.pop(0)
            updates = (part.stop - part.start) // self._batch_size
            fields = self._batches(sample.rows[part], sample.heads[part], sample.probabilities[part])
            result = self._program(updates)(state, key_data, fields, scalars)
            reported = np.asarray(result.numbers)
            if reported[0]:
                state, key_data = result.state, result.key_data
                applied += [True] * updates
                numbers.append(reported)
                if result.priorities is not None:
                    keys.append(sample.keys[part])
                    priorities.append(self.devices.own_share(result.priorities).ravel())
            elif updates == 1:
                key_data = result.key_data
                applied.append(False)
            else:
                parts[:0] = [
                    slice(start, start + self._batch_size) for start in range(part.start, part.stop, self._batch_size)
                ]

        gradient_steps += sum(applied) * self._gradient_steps
        skipped += applied.count(False)
        self.learned = Learned(state, key_data, version + any(applied), gradient_steps, skipped, valid_from)
        means = zip(self._metric_names, np.mean(numbers, axis=0)[2:].tolist(), strict=True) if numbers else ()
        metrics = {name: mean for name, mean in means if math.isfinite(mean)}
        lag = int(max((reported[1] for reported in numbers), default=0))
        return Outcome(metrics, np.concatenate(keys), np.concatenate(priorities), applied, lag)

    def _program(self, updates: int) -> Callable[..., _Result]:
        if updates not in self._compiled:
            self._compiled[updates] = compiler.in_background(self._updates, *self._blank_arguments(updates))
        return self._compiled[updates]

    def _blank_arguments(self, updates: int) -> tuple[Any, ...]:
        schema, count = self._model.row_format.schema, updates * self._batch_size
        rows, heads = np.zeros((count, schema.length), schema.row), np.zeros(count, schema.head)
        batches = self._batches(rows, heads, np.ones(count))
        state, key_data = self.devices.replicated_shapes((self._model.state_shapes, jax_utils.key_data(0)))
        return state, key_data, batches, np.zeros(4, np.float32)

    def _batches(self, *parts: np.ndarray) -> dict[str, Array]:
        """The fields of some windows, as [updates, batch, ...]."""
        return self.devices.split(columns(*[part.reshape(-1, self._batch_size, *part.shape[1:]) for part in parts]))

    def _updates(self, state: Tree, key_data: Array, batches: dict[str, Array], scalars: Array) -> _Result:
        def update(state: Tree, inputs: tuple[dict[str, Array], Array]) -> tuple[Tree, Any]:
            return self._traced_update(state, *inputs, scalars)

        count = len(batches["probability"])
        keys = jax.random.split(jax_utils.wrap_key(key_data), count + 1)
        if count == 1:
            state, outputs = update(state, jax.tree.map(lambda leaf: leaf[0], (batches, keys)))
            values, lags, priorities = jax.tree.map(lambda leaf: leaf[None], outputs)
        else:
            state, (values, lags, priorities) = jax.lax.scan(update, state, (batches, keys[:-1]))
        # No other metric can spoil an update. But clipping can turn the gradient of an infinite loss into zeros.
        loss = values[:, self._metric_names.index("loss")] if "loss" in self._metric_names else ()
        finite = jax_utils.all_finite((state, loss, priorities))
        means = values.mean(axis=0, where=jnp.isfinite(values))
        numbers = jnp.concatenate([jnp.stack([finite, lags.max()]).astype(jnp.float32), means])
        return self.devices.gather(_Result(state, jax.random.key_data(keys[-1]), numbers, priorities))

    def _update(self, state: Tree, fields: dict[str, Array], key: Array, scalars: Array) -> tuple[Tree, Any]:
        model, sampler = self._model, self._model.table.sampler
        version, valid_from = jax.lax.bitcast_convert_type(scalars[2:], jnp.int32)
        batch = assemble(model.row_format, fields, jnp)
        if isinstance(sampler, Queue):
            batch = batch._replace(mask=batch.mask & (batch.version >= valid_from))
        lag = jnp.where(batch.mask, version - batch.version, 0)
        metrics = {"batch_lag": lag.sum() / jnp.maximum(batch.mask.sum(), 1)}
        if isinstance(sampler, Queue):
            fresh = batch.mask & (lag <= sampler.max_lag)
            metrics["stale_fraction"] = (batch.mask & ~fresh).sum() / jnp.maximum(batch.mask.sum(), 1)
            batch = batch._replace(mask=fresh)
        result = model.agent.update(model.networks, state, batch, key, Context(scalars[0], scalars[1]))
        if isinstance(sampler, Prioritized):
            _check_priorities(result.priorities, batch.mask.shape[1])
        metrics.update(result.metrics)
        self._metric_names, self._gradient_steps = sorted(metrics), result.gradient_steps
        values = jnp.stack([jnp.mean(metrics[name], dtype=jnp.float32) for name in self._metric_names])
        if isinstance(sampler, Queue):  # with nothing to learn from, an optimiser's momentum would still move it
            result = result._replace(state=jax_utils.where(batch.mask.any(), result.state, state))
        return result.state, (values, lag.max(), result.priorities)


def _check_priorities(priorities: Array | None, batch_size: int) -> None:
    if priorities is None or jnp.size(priorities) != batch_size:
        found = "no priorities" if priorities is None else f"priorities of shape {jnp.shape(priorities)}"
        raise InputError(
            f"The agent's table is Prioritized, but its `update` returns {found}. Return one for each of the "
            f"{batch_size} windows, as in Update(state, metrics, priorities), or use the sampler Uniform()."
        )
