"""Refuses, before launch, a run that would exhaust memory, threads or open files."""

import contextlib
from typing import NamedTuple

import psutil

from rltoolkit.errors import InputError
from rltoolkit.nodes.plan import LOCAL, Plan
from rltoolkit.system import machine

# Upper estimates for one node: our sockets or Ray, Reverb's client or server, and XLA.
NODE_THREADS, NODE_FILES = 50, 32
_CLIENT_THREADS = 4  # of each further Reverb writer


class Footprint(NamedTuple):
    """What one env adds to its process and its children."""

    threads: int
    files: int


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
            nodes += 3 + plan.num_actors * (nodes - plan.num_actors) // NODE_THREADS
        clients = (plan.rules.members - 1) * plan.num_actors * (plan.replay == "reverb")  # beyond each actor's first
    envs = plan.total_envs + min(plan.num_envs, plan.settings.eval_episodes)
    machine.require_threads((nodes + servers) * NODE_THREADS + clients * _CLIENT_THREADS + envs * per_env.threads + 8)
    envs_in_a_process = plan.num_envs if plan.launcher != LOCAL else envs
    files = NODE_FILES + 3 * (nodes + servers) + envs_in_a_process * per_env.files
    machine.require_files(current_footprint().files + files)


def replay_bytes(plan: Plan, windows: int) -> int:
    """Uncompressed, with each row stored once unless Reverb packs small windows whole."""
    schema = plan.schema
    packed = plan.replay == "reverb" and not schema.shares_rows(plan.table)
    rows = schema.length if packed else plan.table.windows.stride
    return windows * (rows * (schema.row.itemsize + 16) + schema.head.itemsize + 4 * schema.length + 16)


def _check_memory(plan: Plan) -> None:
    table = plan.table
    capacity = int(plan.pacing().slack) if table.is_queue else table.capacity
    capacity *= plan.rules.members
    reached = min(capacity, plan.settings.max_num_actor_steps // table.windows.stride + 1)
    total, free = machine.memory()
    if replay_bytes(plan, capacity) > total or replay_bytes(plan, reached) > free:
        needed = replay_bytes(plan, capacity)
        fitting = int(0.8 * free / needed * table.capacity)
        fix = "the batch size" if table.is_queue else f"max_replay_size to {fitting:,}"
        raise InputError(
            f"Replay of {capacity:,} windows needs {needed / 1e9:,.1f} GB, at {plan.schema.row.itemsize:,} bytes a "
            f"step, but {free / 1e9:,.1f} GB of memory is free. Lower {fix}, or make the observations smaller, "
            "such as uint8 rather than float32."
        )
