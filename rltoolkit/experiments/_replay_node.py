"""The replay node, and how the other nodes reach the table in it."""

import concurrent.futures
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from rltoolkit import _background
from rltoolkit.experiments._plan import Plan, seeds
from rltoolkit.launch._graph import Status, Waiting
from rltoolkit.launch._janitor import SCRATCH
from rltoolkit.replay import EmbeddedReplay, Table
from rltoolkit.replay._rows import Chunk, Sample, Writer


class ReplayNode:
    """Holds a Reverb server, which its clients reach directly, or an embedded table, which it serves itself."""

    def __init__(self, plan: Plan, coordinator: Any) -> None:
        self._server: Any = None
        self._table: Any
        if plan.replay == "reverb":
            from rltoolkit.replay._reverb_server import ReverbServer

            self._server = ReverbServer(_table(plan), plan.schema, os.environ.get(SCRATCH))
            self._table = self._server.connect(plan.settings.stall_timeout)
        else:
            (seed,) = seeds(plan.settings.seed, "replay", coordinator.join("replay_table"), 1)
            self._table = EmbeddedReplay(_table(plan), plan.schema, seed)
        self._writers: dict[str, Writer] = {}
        self._export: Iterator[Chunk] = iter(())
        self._next_chunk: concurrent.futures.Future[Any] = concurrent.futures.Future()

        index, restorer = 0, self._table.writer()
        while (chunk := coordinator.restore_replay(index)) is not None:
            restorer.write(chunk)
            index += 1
        coordinator.replay_is_ready(self._table.size())

    def step(self) -> Waiting:
        return Waiting("requests", pause=0.2)

    def close(self) -> None:
        if self._server:
            self._table.close()
            self._server.close()

    def address(self) -> str | None:
        return self._server.address if self._server else None

    def open_writer(self, name: str) -> None:
        """A restarted actor numbers its rows afresh, so it must not inherit the old writer's memory of them."""
        previous, self._writers[name] = self._writers.get(name), self._table.writer()
        if previous:
            previous.close()

    def write(self, name: str, chunk: Chunk) -> int:
        return self._writers[name].write(chunk)

    def sample(self, count: int) -> Sample:
        return self._table.sample(count)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self._table.update_priorities(keys, priorities)

    def clear(self) -> None:
        self._table.clear()

    def start_export(self) -> None:
        self._export = (self._server or self._table).export()
        self._prepare_chunk()

    def next_export(self) -> Chunk | Status:
        """A chunk, WORKING if none is ready yet, or DONE."""
        try:
            chunk = self._next_chunk.result(timeout=0.5)
        except concurrent.futures.TimeoutError:
            return Status.WORKING
        if chunk is not Status.DONE:
            self._prepare_chunk()
        return chunk

    def _prepare_chunk(self) -> None:
        self._next_chunk = _background.start("export", lambda: next(self._export, Status.DONE))


def connect(plan: Plan, node: Any, name: str) -> Any:
    """The node's table, with `writer`, `sample`, `update_priorities` and `close`."""
    address = node.address()
    if address is None:
        return _ThroughNode(node, name)
    from rltoolkit.replay._reverb_client import ReverbReplay

    return ReverbReplay(address, _table(plan), plan.schema, plan.settings.stall_timeout + 5, plan.num_envs)


def _table(plan: Plan) -> Table:
    if plan.table.is_queue:  # room for all that pacing lets in
        capacity = int(plan.pacing().slack) + plan.turn_windows * (plan.num_actors + plan.settings.max_restarts + 1)
        return dataclasses.replace(plan.table, capacity=max(capacity, plan.table.capacity))
    return plan.table


class _ThroughNode:
    def __init__(self, node: Any, name: str) -> None:
        self._node, self._name = node, name
        self.sample, self.update_priorities = node.sample, node.update_priorities

    def writer(self) -> "_ThroughNode":
        self._node.open_writer(self._name)
        return self

    def write(self, chunk: Chunk) -> int:
        return self._node.write(self._name, chunk)

    def close(self) -> None:
        """The table stays with its node."""
