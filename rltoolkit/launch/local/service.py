"""What a node's process or thread runs on one machine: the node's `Host`, behind the node's socket."""

import contextlib
import dataclasses
import pathlib
import threading

from rltoolkit.launch.graph import Limits
from rltoolkit.launch.host import Host
from rltoolkit.launch.local import sockets
from rltoolkit.launch.portable import Portable
from rltoolkit.system import janitor, scratch, streams

QUIT, CLOSING = b"quit", b"closing"


@dataclasses.dataclass(frozen=True)
class Service:
    """Serves until it is told to quit, whether its node has finished or failed.

    Attributes:
        name: The node's, and its socket's.
        spec: Holds the `NodeSpec`.
        folder: The run's private folder.
    """

    name: str
    spec: Portable
    limits: Limits
    folder: pathlib.Path

    def __call__(self) -> None:
        told_to_quit, stepping = threading.Event(), True
        host = Host(self.name, self.limits, lambda name: sockets.Client(self.folder / name).send)

        def answer(request: bytes) -> bytes:
            if request != QUIT:
                return host.serve(request)
            told_to_quit.set()
            return b"" if stepping else CLOSING

        with contextlib.ExitStack() as stack:
            stack.enter_context(scratch.using(self.folder))
            if self.spec.was_sent:  # so this is the node's own process
                stack.enter_context(streams.guard())
                janitor.register_node(self.name)
            stack.callback(sockets.Server(self.folder / self.name, answer).close)
            stack.callback(host.close)
            host.run(self.spec.load, told_to_quit.is_set)
            stepping = False
            told_to_quit.wait()
