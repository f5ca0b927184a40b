"""The ways to start a graph's nodes, and the choice among them.

To add one, write a class that fits `Launcher`, and register it in the two lines at the end of this file.
"""

import contextlib
import importlib.util
import pathlib
from collections.abc import Callable
from typing import Literal, Protocol

from rltoolkit.errors import InputError, suggest
from rltoolkit.launch.graph import Graph
from rltoolkit.launch.local.workers import Functions, ProcessWorkers, ThreadWorkers, services
from rltoolkit.launch.ray import connection
from rltoolkit.launch.supervisor import Workers
from rltoolkit.system import processes


class Launcher(Protocol):
    """`run_distributed` builds it from `ray_address` and `lp_launch_type`, and calls its methods in this order.

    What it enters on the `stack` stays in force until the run has ended.
    """

    on_cluster: bool  # whether the nodes may be on other machines
    shares_stderr: bool  # whether native libraries would print into this process, so that their output needs hiding

    def prepare(self, stack: contextlib.ExitStack) -> None:
        """Starts whatever can get ready while the config is checked."""

    def admit(self, graph: Graph, startup_timeout: float, stack: contextlib.ExitStack) -> None:
        """Refuses a graph that it cannot run. The run folder has not been touched yet."""

    def workers(self, graph: Graph, logs: pathlib.Path, notify: Callable[[str], None]) -> Workers:
        """What the supervisor starts, watches and stops the nodes with. Each node's output goes to `logs`."""


class Processes:
    """A process or a thread for each node, on this machine."""

    on_cluster = False
    # Imported once, before the nodes are forked. None of them may start a thread or touch a device.
    _modules: tuple[str, ...] = ("rltoolkit.nodes.graph", "rltoolkit.launch.local.service", "haiku", "optax")

    def __init__(self, ray_address: str | None, launch_type: str) -> None:
        self._launch_type = launch_type
        self.shares_stderr = launch_type == "local_mt"
        self._forker: processes.Forker | None = None

    def prepare(self, stack: contextlib.ExitStack) -> None:
        if self._launch_type == "local_mp":
            self._forker = stack.enter_context(contextlib.closing(processes.Forker(self._modules)))

    def admit(self, graph: Graph, startup_timeout: float, stack: contextlib.ExitStack) -> None:
        if self._launch_type == "local_mt":
            check_threads(graph)

    def workers(self, graph: Graph, logs: pathlib.Path, notify: Callable[[str], None]) -> Workers:
        if self._forker:
            return ProcessWorkers(graph, self._functions(graph), self._forker, logs)
        return ThreadWorkers(graph, self._functions(graph))

    def _functions(self, graph: Graph) -> Functions:
        return services(graph)


class Launchpad(Processes):
    """The same, with the nodes as those of a Launchpad program."""

    _modules = (*Processes._modules, "rltoolkit.launch.local.launchpad")

    def prepare(self, stack: contextlib.ExitStack) -> None:
        require_launchpad()
        super().prepare(stack)

    def _functions(self, graph: Graph) -> Functions:
        from rltoolkit.launch.local import launchpad

        return launchpad.functions(graph, self._launch_type)


class Ray:
    """A Ray actor for each node: on a cluster, or in a private Ray on this machine."""

    shares_stderr = True

    def __init__(self, ray_address: str | None, launch_type: str) -> None:
        connection.require(ray_address)
        self._address = ray_address
        self.on_cluster = bool(ray_address) or connection.is_connected()

    def prepare(self, stack: contextlib.ExitStack) -> None:
        """Ray is joined only once the config has passed its checks."""

    def admit(self, graph: Graph, startup_timeout: float, stack: contextlib.ExitStack) -> None:
        stack.enter_context(connection.connect(self._address, startup_timeout))
        from rltoolkit.launch.ray.launcher import check_room

        if self.on_cluster:
            check_room(graph)

    def workers(self, graph: Graph, logs: pathlib.Path, notify: Callable[[str], None]) -> Workers:
        from rltoolkit.launch.ray.launcher import RayLauncher

        return RayLauncher(graph, logs, self.on_cluster, notify)


def choose_launcher(launcher: str | None, ray_address: str | None, lp_launch_type: str) -> str:
    """The launcher's name. Refuses arguments that do not go together."""
    _check_choice("lp_launch_type", lp_launch_type, ["local_mp", "local_mt"])
    in_threads = lp_launch_type == "local_mt"
    if launcher is None:
        if ray_address or (connection.is_connected() and not in_threads):
            launcher = "ray"
        else:
            launcher = "launchpad" if _has_launchpad() else "processes"
    _check_choice("launcher", launcher, list(LAUNCHERS))
    if launcher != "ray" and ray_address:
        raise InputError(f"The launcher {launcher} cannot join a Ray cluster. Leave out launcher or ray_address.")
    if launcher == "ray" and in_threads:
        raise InputError("Ray runs each node in a process, so lp_launch_type cannot be local_mt. Leave it out.")
    return launcher


def require_launchpad() -> None:
    if not _has_launchpad():
        raise InputError(
            "Launchpad is not installed: it needs Python 3.10 on Linux x86-64. Use that Python (`make setup` builds "
            "it), or use run_distributed with its default launcher, which runs the same nodes without Launchpad."
        )


def check_threads(graph: Graph) -> None:
    if sum(node.group == "learner" for node in graph.nodes) > 1:
        raise InputError("Each learner needs a process of its own, so num_learners cannot be above 1 under local_mt.")


def _check_choice(name: str, value: str, known: list[str]) -> None:
    if value not in known:
        raise InputError(f"{name} cannot be {value!r}. {suggest(str(value), known)}")


def _has_launchpad() -> bool:
    return importlib.util.find_spec("launchpad") is not None


LauncherName = Literal["launchpad", "processes", "ray"]
LAUNCHERS: dict[str, Callable[[str | None, str], Launcher]] = {
    "launchpad": Launchpad,
    "processes": Processes,
    "ray": Ray,
}
