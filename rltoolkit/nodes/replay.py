"""The replay node, and how the other nodes reach the table in it."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rltoolkit.launch.graph import Status, Waiting
from rltoolkit.nodes.plan import Plan
from rltoolkit.replay import EmbeddedReplay, Prioritized, Table
from rltoolkit.replay.rows import Chunk, Sample
from rltoolkit.replay.shards import Shards
from rltoolkit.seeding import seeds
from rltoolkit.system import background, scratch


class ReplayNode:
    """One shard of each member's table: Reverb servers, which clients reach directly, or embedded tables."""

    def __init__(self, plan: Plan, shard: int, coordinator: Any) -> None:
        members = plan.rules.members
        self._servers: list[Any] = []
        self._tables: list[Any]
        if plan.replay == "reverb":
            from rltoolkit.replay.reverb.server import ReverbServer

            self._servers = [
                ReverbServer(_table(plan), plan.schema, scratch.folder(), plan.on_cluster) for _ in range(members)
            ]
            self._tables = [server.connect(plan.settings.stall_timeout) for server in self._servers]
        else:
            name = f"replay_{shard}" if shard else "replay"
            table_seeds = seeds(plan.settings.seed, name, coordinator.join(f"{name}_table"), members)
            self._tables = [EmbeddedReplay(_table(plan), plan.schema, seed) for seed in table_seeds]
        self._writers: dict[tuple[int, str], Any] = {}
        self._export: Iterator[Chunk] = iter(())
        self._next_chunk: concurrent.futures.Future[Any] = concurrent.futures.Future()

        for member, table in enumerate(self._tables):
            index, restorer = 0, table.writer()
            while (chunk := coordinator.restore_replay(member, index, shard)) is not None:
                if len(chunk.windows):
                    restorer.write(chunk)
                index += 1
        coordinator.replay_is_ready(shard, [table.size() for table in self._tables])

    def step(self) -> Waiting:
        return Waiting("requests", pause=0.2)

    def close(self) -> None:
        for table, server in zip(self._tables, self._servers, strict=False):
            table.close()
            server.close()

    def address(self, member: int) -> str | None:
        return self._servers[member].address if self._servers else None

    def open_writer(self, member: int, name: str) -> None:
        """A restarted actor numbers its rows afresh, so it must not inherit the old writer's memory of them."""
        previous, self._writers[member, name] = self._writers.get((member, name)), self._tables[member].writer()
        if previous:
            previous.close()

    def write(self, member: int, name: str, chunk: Chunk) -> int:
        return self._writers[member, name].write(chunk)

    def size(self, member: int) -> int:
        return self._tables[member].size()

    def sample(self, member: int, count: int) -> Sample:
        return self._tables[member].sample(count)

    def update_priorities(self, member: int, keys: np.ndarray, priorities: np.ndarray) -> None:
        self._tables[member].update_priorities(keys, priorities)

    def clear(self) -> None:
        for table in self._tables:
            table.clear()

    def start_export(self, member: int) -> None:
        self._export = (self._servers or self._tables)[member].export()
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
        self._next_chunk = background.start("export", lambda: next(self._export, Status.DONE))


def reader(plan: Plan, shards: list[Any], member: int) -> Any:
    """A member's whole table, for the learner."""
    # Prioritised windows are an item each. Small ones cost half as much when drawn in the server's own process.
    in_bulk = isinstance(plan.table.sampler, Prioritized) and not plan.schema.shares_rows(plan.table)
    tables = [_ThroughNode(s, member, "learner") if in_bulk else connect(plan, s, member, "learner") for s in shards]
    return tables[0] if len(tables) == 1 else Shards(tables)


def connect(plan: Plan, node: Any, member: int, name: str) -> Any:
    """One node's part of a member's table, with `writer`, `size`, `sample`, `update_priorities` and `close`."""
    address = node.address(member)
    if address is None:
        return _ThroughNode(node, member, name)
    from rltoolkit.replay.reverb.client import ReverbReplay

    return ReverbReplay(address, _table(plan), plan.schema, plan.settings.stall_timeout + 5, plan.lanes())


def _table(plan: Plan) -> Table:
    if plan.table.is_queue:  # room for all that pacing lets in
        capacity = int(plan.pacing().slack) + plan.turn_windows * (plan.num_actors + plan.settings.max_restarts + 1)
        return dataclasses.replace(plan.table, capacity=max(capacity, plan.table.capacity))
    capacity = math.ceil(plan.table.capacity / plan.replay_shards)
    return dataclasses.replace(plan.table, capacity=capacity, min_size=min(capacity, plan.table.min_size))


class _ThroughNode:
    def __init__(self, node: Any, member: int, name: str) -> None:
        self._node, self._member, self._name = node, member, name
        self.size, self.sample = functools.partial(node.size, member), functools.partial(node.sample, member)
        self.update_priorities = functools.partial(node.update_priorities, member)

    def writer(self) -> "_ThroughNode":
        self._node.open_writer(self._member, self._name)
        return self

    def write(self, chunk: Chunk) -> int:
        return self._node.write(self._member, self._name, chunk)

    def close(self) -> None:
        """The table stays with its node."""
