"""The embedded back end: a seedable NumPy table in this process."""

import threading
from collections.abc import Iterator

import numpy as np

from rltoolkit.errors import RunError
from rltoolkit.replay.pool import RowPool
from rltoolkit.replay.priorities import SumTree, checked_priorities
from rltoolkit.replay.rows import PAD, Chunk, Sample, Schema, compact
from rltoolkit.replay.table import Prioritized, Table

EXPORT_BYTES = 64 * 2**20  # about the most that one exported chunk holds


class EmbeddedReplay:
    """A replay table in this process. Threads may share it.

    Each row is stored once, in a pool, and a window is a list of places in that pool. The windows lie in a ring:
    a window's key is its serial number, and its cell in the ring is the key modulo the capacity.

    Args:
        table: Its capacity and its sampler.
        schema: From the `RowFormat` that its adders write.
        seed: For sampling.
    """

    def __init__(self, table: Table, schema: Schema, seed: int = 0) -> None:
        self._table, self._schema = table, schema
        self._lock = threading.Lock()
        self._pool = RowPool(schema)
        self._windows = np.zeros((table.capacity, schema.length), np.int32)  # places in the pool
        self._heads = np.zeros(table.capacity, schema.head)
        self._priorities = np.zeros(table.capacity)
        self._tree = SumTree(table.capacity) if table.sampler.has_priorities else None
        self._oldest = self._next = 0  # the keys from _oldest up to _next are held
        self._rng = np.random.default_rng(seed)
        self._max_priority = 1.0

    def size(self) -> int:
        """The number of windows held."""
        return self._next - self._oldest

    def writer(self) -> "_Writer":
        """A new writer, for one `Adder`."""
        return _Writer(self)

    def sample(self, count: int) -> Sample:
        """Draws `count` windows. It never waits: too few windows is an error."""
        with self._lock:
            self._table.check_can_sample(count, self.size())
            keys, probabilities = self._draw(count)
            cells = keys % self._table.capacity
            rows, heads = self._pool.get(self._windows.take(cells, axis=0)), self._heads.take(cells)
            if self._table.sampler.draws_once:
                self._evict(count)
        return Sample(rows, heads, keys.astype(np.uint64), probabilities)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Keys of evicted windows are ignored. Of a repeated key, the last priority holds."""
        keys, priorities = np.asarray(keys, np.int64), checked_priorities(priorities)
        with self._lock:
            live = (keys >= self._oldest) & (keys < self._next)
            self._prioritize(keys[live] % self._table.capacity, priorities[live])

    def clear(self) -> None:
        """Evicts every window."""
        with self._lock:
            self._evict(self.size())

    def export(self) -> Iterator[Chunk]:
        """The windows that are held when the iteration starts, oldest first. Other calls can go on meanwhile."""
        with self._lock:
            cells = np.arange(self._oldest, self._next) % self._table.capacity
            windows, heads, priorities = self._windows[cells], self._heads[cells], self._priorities[cells]
            self._pool.hold(windows)
        count = max(1, EXPORT_BYTES // (self._schema.row.itemsize * (self._table.windows.stride + 1)))
        try:
            for start in range(0, len(cells), count):
                part = slice(start, start + count)
                places, indices = compact(np.where(windows[part] == 0, PAD, windows[part]))
                with self._lock:
                    rows = self._pool.get(places)
                yield Chunk(rows, indices, heads[part], priorities[part])
        finally:
            with self._lock:
                self._pool.release(windows)

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The keys that the table's sampler chooses, and the probability of each."""
        if self._tree:
            cells, probabilities = self._tree.draw(count, self._rng)
            return self._oldest + (cells - self._oldest) % self._table.capacity, probabilities
        if self._table.sampler.draws_once:
            keys = np.arange(self._oldest, self._oldest + count)
        else:
            keys = self._rng.integers(self._oldest, self._next, count)
        return keys, np.full(count, 1 / self.size())

    def _insert(self, windows: np.ndarray, heads: np.ndarray, priorities: np.ndarray | None) -> None:
        capacity = self._table.capacity
        if priorities is None:
            priorities = np.full(len(windows), self._max_priority)
        windows, heads, priorities = windows[-capacity:], heads[-capacity:], priorities[-capacity:]
        self._pool.hold(windows)
        self._evict(self.size() + len(windows) - capacity)
        cells = np.arange(self._next, self._next + len(windows)) % capacity
        self._windows[cells], self._heads[cells] = windows, heads
        self._prioritize(cells, priorities)
        self._next += len(windows)

    def _evict(self, count: int) -> None:
        if count > 0:
            cells = np.arange(self._oldest, self._oldest + count) % self._table.capacity
            self._pool.release(self._windows.take(cells, axis=0))
            if self._tree:
                self._tree.set(cells, np.zeros(count))
            self._oldest += count

    def _prioritize(self, cells: np.ndarray, priorities: np.ndarray) -> None:
        self._priorities[cells] = priorities
        if self._tree and isinstance(self._table.sampler, Prioritized):
            self._tree.set(cells, priorities**self._table.sampler.exponent)
            self._max_priority = priorities.max(initial=self._max_priority)


class _Writer:
    """Remembers where an adder's latest rows went, so that later windows share them."""

    def __init__(self, replay: EmbeddedReplay) -> None:
        self._replay = replay
        self._ids = self._places = np.zeros(0, np.int64)  # indexed by id modulo the period

    def write(self, chunk: Chunk) -> int:
        """Inserts the chunk's windows, and returns their number."""
        replay, pool = self._replay, self._replay._pool
        priorities = None if chunk.priorities is None else checked_priorities(chunk.priorities)
        with replay._lock:
            if replay._table.sampler.draws_once and replay.size() + len(chunk.windows) > replay._table.capacity:
                raise RunError(f"The queue is full at {replay._table.capacity} windows. Sample from it first.")
            places = pool.add(chunk.rows) if chunk.row_ids is None else self._share(chunk, chunk.row_ids)
            # PAD is -1, so it picks the appended 0, which is the place of the pool's padding row.
            replay._insert(np.append(places, 0)[chunk.windows], chunk.heads, priorities)
            if chunk.row_ids is None:
                pool.release(places)
        return len(chunk.windows)

    def close(self) -> None:
        """Lets go of the rows that it kept for later windows."""
        with self._replay._lock:
            self._replay._pool.release(self._places)
            self._ids = self._places = np.zeros(0, np.int64)

    def _share(self, chunk: Chunk, ids: np.ndarray) -> np.ndarray:
        """The places of the chunk's rows. Only those that no earlier chunk has brought are added to the pool."""
        pool = self._replay._pool
        if len(self._ids) != chunk.id_period:
            pool.release(self._places)
            self._ids, self._places = np.full(chunk.id_period, PAD), np.zeros(chunk.id_period, np.int64)
            pool.hold(self._places)
        cells = ids % chunk.id_period
        new = np.flatnonzero(self._ids[cells] != ids)
        pool.release(self._places[cells[new]])
        self._ids[cells[new]], self._places[cells[new]] = ids[new], pool.add(chunk.rows.take(new))
        return self._places[cells]
