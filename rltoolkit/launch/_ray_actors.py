"""The Ray actors of a run: one for each node, and a keeper for each host that has nodes."""

import contextlib
import faulthandler
import os
import pathlib
import pickle
import signal
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray

import rltoolkit
from rltoolkit._errors import NoAnswerError
from rltoolkit.launch import _janitor, _processes, _shipping
from rltoolkit.launch._graph import Limits
from rltoolkit.launch._host import Host
from rltoolkit.launch._portable import apply_environment

SUPERVISION = "supervision"  # threads that other nodes' calls cannot use up
_remote: Any = ray.remote  # whose annotations leave out half of its options


class Place(NamedTuple):
    host: str  # Ray's id for it
    pid: int
    version: str


class Orders(NamedTuple):
    """What a node's process needs to know before it opens its parcel."""

    name: str
    mark: str
    prefix: str  # of the names of this run's actors
    folder: str  # its keeper's
    cwd: str
    variables: Mapping[str, str]
    limits: Limits


class Line:
    """Calls one node directly. It finds the node by name, and so finds its successor too."""

    def __init__(self, prefix: str, name: str) -> None:
        self._name, self._actor_name = name, prefix + name
        self._actor: Any = None

    def send(self, payload: bytes, timeout: float) -> bytes:
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                actor = self._actor = self._actor or ray.get_actor(self._actor_name)
                return ray.get(actor.call.remote(payload), timeout=left)
            except ray.exceptions.GetTimeoutError:
                break
            except (ValueError, ray.exceptions.ActorDiedError):  # not there yet, or gone with all that the call did
                self._actor = None
                time.sleep(0.05)
            except ray.exceptions.RayError:  # the call may have run, so it must not be sent again
                self._actor = None
                time.sleep(min(left, 3))  # if the other node has died, the supervisor is to blame that one
                raise NoAnswerError(f"The connection to {self._name} broke during a call.") from None
        raise TimeoutError


@_remote(max_concurrency=8, concurrency_groups={SUPERVISION: 4}, enable_task_events=False)
class NodeActor:
    """Steps its node in one thread, and serves calls in others."""

    def __init__(self) -> None:
        self._host: Host | None = None
        self._opened, self._quit = threading.Event(), threading.Event()
        _survive_scheduler()

    @ray.method(concurrency_group=SUPERVISION)
    def place(self) -> Place:
        return Place(ray.get_runtime_context().get_node_id(), os.getpid(), rltoolkit.__version__)

    @ray.method(concurrency_group=SUPERVISION)
    def run(self, orders: Orders, parcel: bytes) -> None:
        folder = pathlib.Path(orders.folder)
        _processes.become_node(folder / f"{orders.name}.log", orders.mark)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGHUP])  # simulators inherit the mask
        os.environ.update({**orders.variables, _janitor.SCRATCH: orders.folder})
        os.chdir(orders.cwd if os.access(orders.cwd, os.X_OK) else folder)
        spec = pickle.loads(parcel).open(first_on_path=str(folder / "code"))
        apply_environment(spec.environment)
        self._host = Host(spec, orders.limits, lambda name: Line(orders.prefix, name).send)
        self._opened.set()
        self._host.run(self._quit.is_set, back_off=True)
        self._quit.wait()
        self._host.close()

    def call(self, payload: bytes) -> bytes:
        if not (self._opened.wait(0.5) and self._host):
            return pickle.dumps(("starting", None))
        return self._host.serve(payload)

    @ray.method(concurrency_group=SUPERVISION)
    def supervise(self, payload: bytes) -> bytes:
        if not (self._opened.wait(0.5) and self._host):
            raise ConnectionRefusedError
        return self._host.serve(payload)

    @ray.method(concurrency_group=SUPERVISION)
    def quit(self) -> None:
        self._quit.set()


@_remote(num_cpus=0, max_concurrency=4, enable_task_events=False)
class Keeper:
    """Does on its host what a node cannot do once it is dead or hung: gives its output and stack, and clears up."""

    def __init__(self, code: bytes | None) -> None:
        _survive_scheduler()
        self._guard = _janitor.guard()  # never left: the janitor acts when Ray ends this process
        self._guard.__enter__()
        self._folder = pathlib.Path(os.environ[_janitor.SCRATCH])
        self._processes: dict[str, _processes.Process] = {}
        self._sent: dict[str, int] = {}
        self._lock = threading.Lock()
        if code:
            _shipping.unpack(code, self._folder / "code")

    def adopt(self, name: str, pid: int, mark: str) -> str:
        """Returns the folder for the node's log and temporary files."""
        log = self._folder / f"{name}.log"
        log.touch()
        self._sent.setdefault(name, 0)
        self._processes[mark] = _processes.Process(pid, mark, log, log.stat().st_size)
        return str(self._folder)

    def output(self) -> dict[str, bytes]:
        """What each node has written since the last call."""
        news = {}
        with self._lock:
            for name, sent in list(self._sent.items()):
                with contextlib.suppress(OSError), open(self._folder / f"{name}.log", "rb") as log:
                    log.seek(sent)
                    news[name] = log.read(2**22)
                    self._sent[name] += len(news[name])
        return {name: text for name, text in news.items() if text}

    def log_tail(self, mark: str) -> str:
        return self._processes[mark].log_tail()

    def stack(self, mark: str) -> str:
        return self._processes[mark].stack()

    def kill(self, marks: list[str]) -> None:
        _processes.kill([self._processes.pop(mark) for mark in marks if mark in self._processes])


def _survive_scheduler() -> None:
    """A scheduler signals every process of a job. Unlike `signal`, faulthandler works off the main thread."""
    faulthandler.register(signal.SIGTERM, os.open(os.devnull, os.O_WRONLY), all_threads=False)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))
