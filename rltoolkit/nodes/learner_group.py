"""Joins several learner processes, so that they add up their gradients. No other process can join them."""

import time

from rltoolkit.core import devices
from rltoolkit.nodes.peers import CoordinatorPeer
from rltoolkit.nodes.plan import Plan
from rltoolkit.system import grpc, ports, scratch


def join(plan: Plan, index: int, coordinator: CoordinatorPeer) -> None:
    """On one machine learner i takes GPU i. On a cluster, Ray shows each learner only its own."""
    if plan.on_cluster:
        first, gpus = _first_learners_port(index, coordinator), None
    else:
        first, gpus = f"unix:{scratch.socket_path(scratch.folder() / 'learners')}", [index]
    with ports.closing_new_listeners():  # JAX's collectives for the CPU work only over TCP
        devices.join_processes(first, grpc.own_address(), plan.num_learners, index, plan.settings.startup_timeout, gpus)


def _first_learners_port(index: int, coordinator: CoordinatorPeer) -> str:
    address = None
    if index == 0:
        with grpc.reserve_port() as holder:
            address = grpc.endpoint(holder.getsockname()[1])
    while not (first := coordinator.meet_learners(address)):
        time.sleep(0.05)
    return first
