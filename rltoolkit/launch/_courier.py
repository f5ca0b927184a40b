"""A node's `Host` as a Launchpad Courier service, and the calls to it."""

import concurrent.futures
import contextlib
import pickle
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any

from rltoolkit import _grpc
from rltoolkit._errors import RunError
from rltoolkit.launch._graph import Limits, Status
from rltoolkit.launch._host import Host, Proxy, request
from rltoolkit.launch._portable import Parcel, apply_environment

_grpc.prepare()

import courier  # noqa: E402 - needs the line above
import launchpad as lp  # noqa: E402


class Line:
    """Calls to the service on one port of this machine."""

    def __init__(self, address: lp.Address) -> None:
        self._port = lp.get_port_from_address(address.resolve())
        self._clients: dict[float, Any] = {}  # Courier fixes the timeout when a client is made

    def send(self, payload: bytes, timeout: float) -> bytes:
        deadline = time.monotonic() + timeout
        while not (client := self._client(timeout)):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.01)
        try:
            return client.call(payload)
        except Exception as error:  # Courier has one type for a deadline and for a lost connection
            raise TimeoutError from error

    def ask(self, payload: bytes, timeout: float) -> concurrent.futures.Future[bytes]:
        if client := self._client(timeout):
            return client.futures.call(payload)
        refused: concurrent.futures.Future[bytes] = concurrent.futures.Future()
        refused.set_exception(ConnectionRefusedError())
        return refused

    def _client(self, timeout: float) -> Any:
        """None until the server listens: after a refused connection, gRPC would wait seconds to try again."""
        if not self._clients:
            with socket.socket() as probe:
                probe.settimeout(1)
                if probe.connect_ex(("127.0.0.1", self._port)):
                    return None
        if timeout not in self._clients:
            self._clients[timeout] = courier.Client(f"127.0.0.1:{self._port}", call_timeout=timeout)
        return self._clients[timeout]


class Service:
    """What a `lp.CourierNode` builds. Under our supervisor it serves until it is told to quit."""

    def __init__(self, spec: Parcel, limits: Limits, addresses: Mapping[str, lp.Address], leader: str) -> None:
        own_process = spec.has_travelled
        self._spec, self._limits, self._addresses, self._leader = spec.open(), limits, addresses, leader
        if own_process:
            apply_environment(self._spec.environment)
        self._host = Host(self._spec, limits, lambda name: Line(addresses[name]).send)
        self._quit = threading.Event()

    def set_courier_server(self, server: Any) -> None:
        """Launchpad then leaves the server to us."""
        self._server = server

    def call(self, payload: bytes) -> bytes:
        if payload == b"quit":
            self._quit.set()
            return b""
        return self._host.serve(payload)

    def run(self) -> None:
        self._server.Start()
        try:
            _grpc.restrict(self._server.port)
            self._serve()
        finally:
            self._host.close()
            self._server.Stop()
            self._server.Join()

    def _serve(self) -> None:
        self._host.run(self._quit.is_set)
        self._quit.wait()


class UnsupervisedService(Service):
    """Under `lp.launch`: a failure goes to the leader, and the leader's end stops the program."""

    def _serve(self) -> None:
        if self._spec.name == self._leader:
            self._lead()
        else:
            self._follow()
        if self._host.failure:
            raise RunError(self._host.failure.text)

    def _lead(self) -> None:
        host: Any = self._host

        def pass_on_stop() -> bool:
            if lp.wait_for_stop(0):
                host.node.stop("interrupted")
            return False

        host.run(pass_on_stop)
        if host.failure and host.node:
            host.node.stop("failed", host.failure.text, False)
            while host.node.step() is not Status.DONE:
                pass
        if not lp.wait_for_stop(0):
            lp.stop()
        time.sleep(1)  # for the others to hear that the run is over

    def _follow(self) -> None:
        leader = Line(self._addresses[self._leader])

        def is_over() -> bool:
            """A stop request alone is not the end: the leader may need this node for a last checkpoint."""
            if not lp.wait_for_stop(0):
                return False
            with contextlib.suppress(TimeoutError):
                health = pickle.loads(leader.send(request("_health"), 1))[1]
                return health.done or health.failure is not None
            return True

        self._host.run(is_over)
        if self._host.failure:
            with contextlib.suppress(RunError):
                Proxy(self._leader, leader.send, self._limits).stop("failed", self._host.failure.text)
        while not is_over():
            time.sleep(0.05)
