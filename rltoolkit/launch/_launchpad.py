"""A graph as a Launchpad program, and a supervised way to launch it.

`lp.launch` notices no dead or hung node, exits with 0 after a failure and leaves orphans. So `Launcher` takes
the functions that Launchpad would run for each node, and runs them itself, in processes or in threads.
"""

import abc
import concurrent.futures
import contextlib
import pathlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from rltoolkit import _grpc
from rltoolkit.launch._courier import Line, Service, UnsupervisedService, lp
from rltoolkit.launch._graph import Graph
from rltoolkit.launch._portable import Parcel
from rltoolkit.launch._processes import Forker, Process, kill

_GRACE_SECONDS = 1.5  # for nodes to close their simulators


def make_program(graph: Graph, check_portable: Callable[[], None]) -> lp.Program:
    """For `lp.launch`. `check_portable` explains why a node cannot be pickled, should that happen."""
    return _build(graph, UnsupervisedService, check_portable)[0]


def _build(graph: Graph, service: type[Service], explain: Callable[[], None] | None) -> tuple[Any, dict[str, Any]]:
    program = lp.Program(graph.name)
    nodes = {spec.name: lp.CourierNode(service, courier_kwargs={"thread_pool_size": 8}) for spec in graph.nodes}
    for spec in graph.nodes:
        addresses = {name: nodes[name].courier_address for name in [*spec.peers, graph.leader]}
        nodes[spec.name].configure(Parcel(spec, explain), graph.limits, addresses, graph.leader)
        program.add_node(nodes[spec.name], label=spec.group)
    return program, nodes


class _Reserved(lp.AbstractAddressBuilder):
    def __init__(self, port: int) -> None:
        self._port = port

    def build(self) -> str:
        return f"localhost:{self._port}"


class _Launcher(abc.ABC):
    """The supervisor's `Workers`, but for how a node's function is run."""

    def __init__(self, graph: Graph, launch_type: lp.LaunchType) -> None:
        self._graph, self._specs = graph, {spec.name: spec for spec in graph.nodes}
        self._nodes = _build(graph, Service, None)[1]
        self._ports = [_grpc.reserve_port() for _ in self._nodes]  # held throughout, for restarted nodes
        for node, holder in zip(self._nodes.values(), self._ports, strict=True):
            node._initialize_context(launch_type, launch_config=None)
            node.courier_address.bind(_Reserved(holder.getsockname()[1]))
        self._lines = {name: Line(node.courier_address) for name, node in self._nodes.items()}

    def ask(self, name: str, payload: bytes, timeout: float) -> concurrent.futures.Future[bytes]:
        return self._lines[name].ask(payload, timeout)

    def stop(self, names: Sequence[str]) -> bool:
        deadline = time.monotonic() + _GRACE_SECONDS
        # Those that others call go last, so that nobody is left waiting for an answer.
        for wave in ([n for n in names if self._specs[n].replaceable], *[[n] for n in reversed(names)]):
            asked = {name: self.ask(name, b"quit", 1) for name in wave if self._is_running(name)}
            while any(map(self._is_running, asked)) and time.monotonic() < deadline:
                if all(reply.done() and reply.exception() for reply in asked.values()):
                    break
                time.sleep(0.005)
        self._lines |= {name: Line(self._nodes[name].courier_address) for name in names}  # drops the connections
        return self._kill(names)

    def lack(self, name: str) -> None:
        """One machine always has room."""
        return

    def outage(self, urgent: bool) -> None:
        return

    def close(self) -> None:
        self.stop(list(self._nodes))
        for holder in self._ports:
            holder.close()

    @abc.abstractmethod
    def _is_running(self, name: str) -> bool: ...

    @abc.abstractmethod
    def _kill(self, names: Sequence[str]) -> bool:
        """Ends what has not quit by itself, and returns whether all are gone."""


class ProcessLauncher(_Launcher):
    """`local_mp`. Each node's output goes to a log of its own."""

    def __init__(self, graph: Graph, forker: Forker, logs: pathlib.Path) -> None:
        super().__init__(graph, lp.LaunchType.LOCAL_MULTI_PROCESSING)
        self._forker, self._logs = forker, logs
        self._processes: dict[str, Process] = {}

    def death(self, name: str) -> str | None:
        process = self._processes[name]
        if process.is_running():
            return None
        tail = process.log_tail()
        return f"{name} {self._forker.describe_exit(process)}." + (f" Its log ends:\n{tail}" if tail else "")

    def stack(self, name: str) -> str:
        return self._processes[name].stack()

    def start(self, name: str) -> None:
        function, log = cloudpickle.dumps(self._nodes[name].function), self._logs / f"{name}.log"
        self._processes[name] = self._forker.fork(function, log, self._graph.limits.startup_timeout)

    def _is_running(self, name: str) -> bool:
        return name in self._processes and self._processes[name].is_running()

    def _kill(self, names: Sequence[str]) -> bool:
        return kill([self._processes[name] for name in names if name in self._processes])


class ThreadLauncher(_Launcher):
    """`local_mt`. A thread cannot be killed, so a node that hangs ends the run rather than restart."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, lp.LaunchType.LOCAL_MULTI_THREADING)
        self._threads: dict[str, threading.Thread] = {}
        self._errors: dict[str, str] = {}

    def death(self, name: str) -> str | None:
        return None if self._is_running(name) else f"{name} ended:\n{self._errors.get(name)}"

    def stack(self, name: str) -> str:
        with contextlib.suppress(KeyError):
            return "".join(traceback.format_stack(sys._current_frames()[self._threads[name].ident or 0]))
        return ""

    def start(self, name: str) -> None:
        def run() -> None:
            try:
                self._nodes[name].function()
            except Exception:
                self._errors[name] = traceback.format_exc()

        self._nodes[name]._instance = None  # Launchpad would reuse the service of an earlier start
        self._threads[name] = threading.Thread(target=run, name=name, daemon=True)
        self._threads[name].start()

    def _is_running(self, name: str) -> bool:
        return name in self._threads and self._threads[name].is_alive()

    def _kill(self, names: Sequence[str]) -> bool:
        deadline = time.monotonic() + _GRACE_SECONDS
        for name in filter(self._is_running, names):
            self._threads[name].join(max(0, deadline - time.monotonic()))
        return not any(map(self._is_running, names))
