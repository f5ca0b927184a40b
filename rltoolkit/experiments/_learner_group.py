"""Joins several learner processes, so that they add up their gradients."""

import time
from typing import Any

from rltoolkit import _grpc
from rltoolkit.agents import _devices
from rltoolkit.experiments._plan import Plan


def join(plan: Plan, index: int, coordinator: Any) -> None:
    host, timeout, address = _grpc.own_address(), plan.settings.startup_timeout, None
    if index == 0:
        with _grpc.reserve_port() as holder:
            address = _grpc.endpoint(holder.getsockname()[1])
    while not (first := coordinator.meet_learners(address)):
        time.sleep(0.05)
    _devices.join_processes(first, host, plan.num_learners, index, timeout)
