"""Refuses, before launch, a run that would exhaust memory, threads or open files."""

import contextlib
import os
import pathlib
import resource
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from rltoolkit._errors import InputError
from rltoolkit.experiments._plan import LOCAL, Plan

# Upper estimates for one node: Courier or Ray, Reverb's client or server, and XLA.
_NODE_THREADS, _NODE_FILES = 50, 32
_CLIENT_THREADS = 4  # of each further Reverb writer
_CGROUPS, _MEMBERSHIP = pathlib.Path("/sys/fs/cgroup"), pathlib.Path("/proc/self/cgroup")


class Footprint(NamedTuple):
    """What one env adds to its process and its children."""

    threads: int
    files: int


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def current_footprint() -> Footprint:
    process, threads = psutil.Process(), 0
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            threads += member.num_threads()
    return Footprint(threads, process.num_fds())


def check(plan: Plan, per_env: Footprint) -> None:
    if plan.on_cluster:  # whose hosts are checked against what each node needs
        return
    _check_memory(plan)
    servers = plan.rules.members * plan.replay_shards * (plan.replay == "reverb")
    nodes = clients = 0
    if plan.launcher != LOCAL:
        nodes = plan.num_actors + plan.replay_shards + plan.num_learners + plan.inference_node + 2
        if plan.launcher == "ray":  # its own processes, and a thread for each actor in each central node
            nodes += 3 + plan.num_actors * (nodes - plan.num_actors) // _NODE_THREADS
        clients = (plan.rules.members - 1) * plan.num_actors * (plan.replay == "reverb")  # beyond each actor's first
    envs = plan.total_envs + min(plan.num_envs, plan.settings.eval_episodes)
    _check_threads((nodes + servers) * _NODE_THREADS + clients * _CLIENT_THREADS + envs * per_env.threads + 8)
    envs_in_a_process = plan.num_envs if plan.launcher != LOCAL else envs
    _check_files(current_footprint().files + _NODE_FILES + 3 * (nodes + servers) + envs_in_a_process * per_env.files)


def replay_bytes(plan: Plan, windows: int) -> int:
    """Uncompressed, with each row stored once unless Reverb packs small windows whole."""
    schema = plan.schema
    packed = plan.replay == "reverb" and not schema.shares_rows(plan.table)
    rows = schema.length if packed else plan.table.windows.stride
    return windows * (rows * (schema.row.itemsize + 16) + schema.head.itemsize + 4 * schema.length + 16)


def _check_memory(plan: Plan) -> None:
    table, memory = plan.table, psutil.virtual_memory()
    capacity = int(plan.pacing().slack) if table.is_queue else table.capacity
    capacity *= plan.rules.members
    reached = min(capacity, plan.settings.max_num_actor_steps // table.windows.stride + 1)
    limits = list(_cgroup_limits(("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")))
    total = min([memory.total, *[limit for limit, _ in limits]])
    free = min([memory.available, *[limit - used for limit, used in limits]])
    if replay_bytes(plan, capacity) > total or replay_bytes(plan, reached) > free:
        needed = replay_bytes(plan, capacity)
        fitting = int(0.8 * free / needed * table.capacity)
        fix = "the batch size" if table.is_queue else f"max_replay_size to {fitting:,}"
        raise InputError(
            f"Replay of {capacity:,} windows needs {needed / 1e9:,.1f} GB, at {plan.schema.row.itemsize:,} bytes a "
            f"step, but {free / 1e9:,.1f} GB of memory is free. Lower {fix}, or make the observations smaller, "
            "such as uint8 rather than float32."
        )


def _check_threads(needed: int) -> None:
    """Under too low a limit, Courier and Reverb hang without a word."""
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if limit != resource.RLIM_INFINITY:
        mine = [p.info for p in psutil.process_iter(["uids", "num_threads"]) if p.info["uids"]]
        used = sum(info["num_threads"] or 0 for info in mine if info["uids"].real == os.getuid())
        if used + needed > limit:
            raise InputError(
                f"This run needs about {needed} processes and threads, on top of your {used}, but the limit is "
                f"{limit}. Raise it with `ulimit -u {2 * (used + needed)}`, or use fewer actors or envs."
            )
    for limit, used in _cgroup_limits(("pids.max", "pids.current")):
        if used + needed > limit:
            raise InputError(
                f"This run needs about {needed} processes and threads, on top of {used}, but its cgroup allows "
                f"{limit}. Raise pids.max (Docker's --pids-limit), or use fewer actors or envs."
            )


def _check_files(needed: int) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit != resource.RLIM_INFINITY and needed > limit:
        raise InputError(
            f"This run needs about {needed} open files in one process, but the limit is {limit}. "
            f"Raise it with `ulimit -n {2 * needed}`, or use fewer actors or envs."
        )


def _cgroup_limits(*names: tuple[str, str]) -> Iterator[tuple[int, int]]:
    """Each limit on this process's cgroups and their parents, with its use. Reclaimable cache is not use."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        own = _CGROUPS / controllers / path.lstrip("/")
        for folder in [own, *own.parents]:
            for limit_name, use_name in names:
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    limit, used = (int((folder / name).read_text()) for name in (limit_name, use_name))
                    yield limit, used - (_cache(folder) if limit_name.startswith("memory") else 0)


def _cache(cgroup: pathlib.Path) -> int:
    statistics = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    return sum(
        int(statistics.get(f"total_{name}", statistics.get(name, 0))) for name in ("inactive_file", "active_file")
    )
