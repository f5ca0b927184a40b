"""The Reverb back end, as actors and the learner use it. Every call has a deadline."""

import collections
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from rltoolkit.errors import NoAnswerError
from rltoolkit.replay.priorities import checked_priorities
from rltoolkit.replay.reverb import private_socket
from rltoolkit.replay.reverb.native import TABLE, Layout, core, message
from rltoolkit.replay.rows import PAD, Chunk, Sample, Schema, as_bytes, from_bytes
from rltoolkit.replay.table import Table
from rltoolkit.system import background, clock

T = TypeVar("T")

_ITEMS_MIXED = 128  # windows of this many packed items are shuffled together before they reach a batch
_BYTES_AHEAD = 2**20  # small windows are fetched a whole sample ahead
_ITEMS_IN_FLIGHT = 48  # beyond 50, Reverb logs a warning for every item


class ReverbReplay:
    """A client with the methods of `EmbeddedReplay`. Threads may share it, but not its writers."""

    def __init__(self, address: str, table: Table, schema: Schema, timeout: float, num_envs: int = 1) -> None:
        self._address, self._table, self._schema, self._timeout = address, table, schema, timeout
        self._num_envs = num_envs
        self._layout = Layout(table, schema)
        self._client = core().Client(private_socket.target(address))
        self._writers: list[_Writer] = []
        self._max_priority = 1.0
        self._rng = np.random.default_rng()  # Reverb's own sampling cannot be seeded
        self._sampling = threading.Lock()
        self._forget_samples()

    def size(self) -> int:
        (info,) = self._call("size", lambda: self._client.ServerInfo(0))
        return message("TableInfo").FromString(info).current_size * self._layout.per_item

    def writer(self) -> "_Writer":
        self._writers.append(_Writer(self))
        return self._writers[-1]

    def sample(self, count: int) -> Sample:
        with self._sampling:
            return self._sample(count)

    def _sample(self, count: int) -> Sample:
        if self._stream is None:
            self._table.check_can_sample(count, self.size())
        if self._layout.per_item > 1:
            windows = self._packed(count) if self._table.sampler.draws_once else self._mixed(count)
            rows, heads = self._layout.unpack(windows)
            return Sample(rows, heads, np.zeros(count, np.uint64), np.full(count, self._probability))
        keys, probabilities, _, _, _, *columns = zip(*self._items(count), strict=True)
        rows, heads = self._join(*columns) if self._layout.shares_rows else self._layout.unpack(_stack(columns[0]))
        return Sample(rows, heads, _stack(keys), _stack(probabilities))

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        priorities = checked_priorities(priorities)
        if self._table.sampler.has_priorities:
            self._max_priority = priorities.max(initial=self._max_priority)
            updates = list(zip(np.asarray(keys, np.uint64).tolist(), priorities.tolist(), strict=True))
            self._call("update_priorities", lambda: self._client.MutatePriorities(TABLE, updates, []))

    def clear(self) -> None:
        self._forget_samples()
        for writer in self._writers:
            writer._held = writer._held[:0]
        self._call("clear", lambda: self._client.Reset(TABLE))

    def close(self) -> None:
        """Ends its streams. An open one would hold up the server's stop for five seconds."""
        self._forget_samples()
        for writer in self._writers:
            writer.close()

    def _forget_samples(self) -> None:
        self._stream: Any = None
        self._mixing = self._spare = np.zeros((0, self._layout.window_bytes), np.uint8)
        self._probability = 1.0

    def _items(self, count: int) -> list[Any]:
        """Each item's key, probability, table size, priority and times sampled, then its columns."""

        def fetch() -> list[Any]:
            if self._table.sampler.draws_once:  # fetching ahead would take windows out of the queue
                stream = self._client.NewSampler(TABLE, count, count)
            else:  # Reverb's threads fetch ahead while the learner updates
                ahead = min(count, max(512, _BYTES_AHEAD // (self._layout.window_bytes * self._layout.per_item)))
                stream = self._stream = self._stream or self._client.NewSampler(TABLE, -1, ahead)
            return [stream.GetNextTrajectory() for _ in range(count)]

        return self._call("sample", fetch)

    def _packed(self, count: int) -> np.ndarray:
        """The next `count` windows of a stream of packed items."""
        if (missing := count - len(self._spare)) > 0:
            items = self._items(math.ceil(missing / self._layout.per_item))
            self._probability = float(items[-1][1]) / self._layout.per_item
            self._spare = np.concatenate([self._spare, *[item[-1] for item in items]])
        windows, self._spare = self._spare[:count], self._spare[count:]
        return windows

    def _mixed(self, count: int) -> np.ndarray:
        """`count` windows through a shuffle buffer, so that those which shared an item do not share a batch.

        Each fetched window takes the place of a random one in the buffer, which comes out. So none is lost or repeated.
        """
        size, parts = _ITEMS_MIXED * self._layout.per_item, []
        fresh = self._packed(count + size - len(self._mixing))
        if not len(self._mixing):
            self._mixing, fresh = fresh[:size].copy(), fresh[size:]
        for start in range(0, count, size // 2):
            entering = fresh[start : start + size // 2]
            places = self._rng.choice(size, len(entering), replace=False)
            parts.append(self._mixing.take(places, axis=0))
            self._mixing[places] = entering
        return np.concatenate(parts)

    def _join(self, real_rows: tuple[np.ndarray, ...], labels: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        """The rows and heads of windows whose items share rows. Such items leave out the padding, so it is put back."""
        schema = self._schema
        heads, padding = self._layout.read_labels(_stack(labels))
        data = np.empty((len(heads), schema.length, schema.row.itemsize), np.uint8)
        for window, rows, start in zip(data, real_rows, padding, strict=True):
            if len(rows) < schema.length:
                window[:] = as_bytes(schema.padding())
            window[start : start + len(rows)] = rows
        return from_bytes(data, schema.row), heads

    def _call(self, name: str, function: Callable[[], T]) -> T:
        """Most of Reverb's calls block for ever on a dead server, so they run in a thread that can be left behind."""
        try:
            return clock.result(background.start(f"reverb {name}", function), self._timeout)
        except (TimeoutError, RuntimeError) as error:
            raise self._no_answer(name, error) from None

    def _no_answer(self, call: str, error: Exception) -> NoAnswerError:
        return NoAnswerError(
            f"replay (Reverb at {self._address}) did not answer the call {call}() within {self._timeout:.0f} s. {error}"
        )


class _Writer:
    """One stream for all of an actor's slots, because a stream costs threads."""

    def __init__(self, replay: ReverbReplay) -> None:
        self._replay, self._layout, self._schema = replay, replay._layout, replay._schema
        self._held = np.zeros((0, self._layout.window_bytes), np.uint8)  # too few to fill an item
        self._references: collections.OrderedDict[int, Any] = collections.OrderedDict()  # of the latest rows
        self._in_flight = 0
        self._stream: Any = None
        self._open(2 * replay._num_envs * self._schema.length + 64)

    def write(self, chunk: Chunk) -> int:
        given = (
            np.full(len(chunk.windows), self._replay._max_priority) if chunk.priorities is None else chunk.priorities
        )
        priorities = checked_priorities(given)
        self._replay._max_priority = priorities.max(initial=self._replay._max_priority)
        try:
            write = self._write_shared if self._layout.shares_rows else self._write_packed
            count = write(chunk, priorities.tolist())
            self._flush(0)  # pacing counts on these being in the table
        except (TimeoutError, RuntimeError) as error:
            raise self._replay._no_answer("write", error) from None
        return count

    def close(self) -> None:
        if self._stream:
            self._stream.Close()  # without a flush, which could block
            self._stream = None

    def _open(self, remembered: int) -> None:
        """Starts a stream that can refer to this many earlier rows. Every request lists them, so few is better."""
        self._remembered = remembered
        self._references.clear()
        alive = remembered + self._schema.length if self._layout.shares_rows else 1
        self._stream = self._replay._client.NewTrajectoryWriter(core().ConstantChunkerOptions(1, alive), False)

    def _write_packed(self, chunk: Chunk, priorities: list[float]) -> int:
        """Copies whole windows into items."""
        per_item = self._layout.per_item
        data = self._layout.pack(chunk.dense(self._schema), chunk.heads)
        if per_item > 1:
            data = np.concatenate([self._held, data])
            whole = len(data) // per_item
            data, self._held = (
                data[: whole * per_item].reshape(whole, per_item, data.shape[1]),
                data[whole * per_item :],
            )
            priorities = [1.0] * whole
        for item, priority in zip(data, priorities, strict=True):
            self._create(priority, [self._stream.Append([item])], [True])
        return len(data) * per_item

    def _write_shared(self, chunk: Chunk, priorities: list[float]) -> int:
        """Sends each row once, and makes each window an item that refers to its rows."""
        if chunk.row_ids is None and (reach := _reach(chunk.windows)) > self._remembered:
            self.close()  # an export interleaves the windows of every actor
            self._open(reach)
        references, rows = self._references, as_bytes(chunk.rows)
        ids = range(-len(rows), 0) if chunk.row_ids is None else chunk.row_ids.tolist()
        labels = self._layout.labels(chunk.heads, (chunk.windows != PAD).argmax(axis=1))
        for window, label, priority in zip(chunk.windows.tolist(), labels, priorities, strict=True):
            real = [index for index in window if index != PAD]
            for index in real:
                if ids[index] not in references:
                    references[ids[index]] = self._stream.Append([rows[index], None])[0]
            column = [references[ids[index]] for index in real]
            self._create(priority, [column, self._stream.Append([None, label])[1:]], [False, True])
            while len(references) > self._remembered:
                references.popitem(last=False)
        if chunk.row_ids is None:  # those ids meant nothing outside this chunk
            references.clear()
        return len(labels)

    def _create(self, priority: float, columns: list[list[Any]], squeezed: list[bool]) -> None:
        self._stream.CreateItem(TABLE, priority, columns, squeezed)
        self._in_flight += 1
        if self._in_flight >= _ITEMS_IN_FLIGHT:
            self._flush(_ITEMS_IN_FLIGHT // 3)

    def _flush(self, leave: int) -> None:
        """Waits until Reverb has confirmed all but the latest `leave` items."""
        for seconds in clock.slices(self._replay._timeout):
            try:
                self._stream.Flush(leave, math.ceil(1000 * seconds))
                break
            except RuntimeError as error:
                if "Timeout exceeded" not in str(error):
                    raise
        self._in_flight = leave


def _stack(arrays: Sequence[Any]) -> np.ndarray:
    """`np.stack` for thousands of tiny arrays of one shape, at a tenth of the cost."""
    return np.frombuffer(bytearray().join(arrays), arrays[0].dtype).reshape(len(arrays), *arrays[0].shape)


def _reach(windows: np.ndarray) -> int:
    """How many of the latest rows must be remembered to send each row of these windows once."""
    _, first_use, used = np.unique(windows[windows != PAD], return_index=True, return_inverse=True)
    sent_as = first_use.argsort().argsort()[used]
    return int((np.maximum.accumulate(sent_as) - sent_as).max(initial=0)) + 1
