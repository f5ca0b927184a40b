"""The one learner, which applies every agent's updates and lets no non-finite one through."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.agents import _jax
from rltoolkit.agents._devices import Devices
from rltoolkit.agents._model import Model
from rltoolkit.agents._protocol import Context
from rltoolkit.replay import Queue
from rltoolkit.replay._rows import Sample, columns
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

    metrics: dict[str, float]  # means over the updates applied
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
        self.devices, self._init = Devices(batch_size), _jax.jit(model.init)
        self.learned = self.initial(seed)
        self._jitted = _jax.jit(self._updates)

        schema, scalars = model.row_format.schema, np.zeros(4, np.float32)

        def arguments(updates: int) -> tuple[Any, ...]:
            count = updates * batch_size
            rows, heads = np.zeros((count, schema.length), schema.row), np.zeros(count, schema.head)
            fields = self._batches(rows, heads, np.ones(count))
            return self.learned.state, self.learned.key_data, fields, scalars

        self._together = model.table.updates_per_step
        if self._together > 1 and _jax.slow_in_loops(self._updates, *arguments(1)):
            self._together = 1
        self._compiled = {self._together: self._jitted.lower(*arguments(self._together)).compile()}

    def initial(self, seed: int) -> Learned:
        """What there is before any learning."""
        return Learned(*self.devices.replicate((self._init(_jax.key_data([seed, 0])), _jax.key_data([seed, 1]))))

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
            result = self._compiled.get(updates, self._jitted)(state, key_data, fields, scalars)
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
        metrics = dict(zip(self._metric_names, np.mean(numbers, axis=0)[2:].tolist(), strict=True)) if numbers else {}
        lag = int(max((reported[1] for reported in numbers), default=0))
        return Outcome(metrics, np.concatenate(keys), np.concatenate(priorities), applied, lag)

    def _batches(self, *parts: np.ndarray) -> dict[str, Array]:
        """The fields of some windows, as [updates, batch, ...]."""
        return self.devices.split(columns(*[part.reshape(-1, self._batch_size, *part.shape[1:]) for part in parts]))

    def _updates(self, state: Tree, key_data: Array, batches: dict[str, Array], scalars: Array) -> _Result:
        model, sampler = self._model, self._model.table.sampler
        context = Context(scalars[0], scalars[1])
        version, valid_from = jax.lax.bitcast_convert_type(scalars[2:], jnp.int32)

        def update(state: Tree, inputs: tuple[dict[str, Array], Array]) -> tuple[Tree, Any]:
            batch = model.row_format.assemble(inputs[0], jnp)
            if isinstance(sampler, Queue):
                batch = batch._replace(mask=batch.mask & (batch.version >= valid_from))
            lag = jnp.where(batch.mask, version - batch.version, 0)
            metrics = {"batch_lag": lag.sum() / jnp.maximum(batch.mask.sum(), 1)}
            if isinstance(sampler, Queue):
                fresh = batch.mask & (lag <= sampler.max_lag)
                metrics["stale_fraction"] = (batch.mask & ~fresh).sum() / jnp.maximum(batch.mask.sum(), 1)
                batch = batch._replace(mask=fresh)
            result = model.agent.update(model.networks, state, batch, inputs[1], context)
            metrics.update(result.metrics)
            self._metric_names, self._gradient_steps = sorted(metrics), result.gradient_steps
            values = jnp.stack([jnp.mean(metrics[name], dtype=jnp.float32) for name in self._metric_names])
            return result.state, (values, lag.max(), result.priorities)

        count = len(batches["probability"])
        keys = jax.random.split(_jax.wrap_key(key_data), count + 1)
        if count == 1:
            state, outputs = update(state, jax.tree.map(lambda leaf: leaf[0], (batches, keys)))
            values, lags, priorities = jax.tree.map(lambda leaf: leaf[None], outputs)
        else:
            state, (values, lags, priorities) = jax.lax.scan(update, state, (batches, keys[:-1]))
        finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((state, values, priorities))]).all()
        numbers = jnp.concatenate([jnp.stack([finite, lags.max()]).astype(jnp.float32), values.mean(axis=0)])
        return self.devices.gather(_Result(state, jax.random.key_data(keys[-1]), numbers, priorities))
