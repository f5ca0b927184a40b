"""Chooses what starts the nodes and what holds replay, and makes each launcher ready."""

import contextlib
import importlib.util
import pathlib
from collections.abc import Callable

from rltoolkit.errors import InputError, suggest
from rltoolkit.launch.graph import Graph
from rltoolkit.launch.local import workers
from rltoolkit.launch.ray import connection
from rltoolkit.launch.supervisor import Workers
from rltoolkit.nodes.plan import LOCAL, Plan
from rltoolkit.settings import Settings
from rltoolkit.system import processes

# Imported once, before the nodes are forked. None of them may start a thread or touch a device.
_NODE_MODULES = ("rltoolkit.nodes.graph", "rltoolkit.launch.local.service", "haiku", "optax")
MakeWorkers = Callable[[Graph, pathlib.Path, Callable[[str], None]], Workers]  # from a graph, logs/ and `notify`


def choose_launcher(launcher: str | None, ray_address: str | None, lp_launch_type: str) -> str:
    _check_choice("lp_launch_type", lp_launch_type, ["local_mp", "local_mt"])
    threads = lp_launch_type == "local_mt"
    if launcher is None:
        has_cluster = ray_address or (connection.is_connected() and not threads)
        launcher = "ray" if has_cluster else "launchpad" if _is_installed("launchpad") else "processes"
    _check_choice("launcher", launcher, ["launchpad", "processes", "ray"])
    if launcher != "ray" and ray_address:
        raise InputError(f"The launcher {launcher} cannot join a Ray cluster. Leave out launcher or ray_address.")
    if launcher == "ray" and threads:
        raise InputError("Ray runs each node in a process, so lp_launch_type cannot be local_mt. Leave it out.")
    return launcher


def choose_replay(settings: Settings, launcher: str, on_cluster: bool) -> str:
    """On a cluster Reverb would be open to the network, while Ray's calls need its token."""
    if settings.replay == "reverb" and not _is_installed("reverb"):
        raise InputError("Reverb is not installed: it needs Python 3.10 on Linux x86-64. Use --replay=embedded.")
    suits_reverb = _is_installed("reverb") and launcher != LOCAL and not on_cluster
    return settings.replay or ("reverb" if suits_reverb else "embedded")


def require_launchpad() -> None:
    if not _is_installed("launchpad"):
        raise InputError(
            "Launchpad is not installed: it needs Python 3.10 on Linux x86-64. Use that Python (`make setup` builds "
            "it), or use run_distributed with its default launcher, which runs the same nodes without Launchpad."
        )


def on_this_machine(launcher: str, launch_type: str, stack: contextlib.ExitStack) -> MakeWorkers:
    """Call it early: the process that the nodes are forked from does its imports while the checks run."""
    if launcher == "launchpad":
        require_launchpad()
    forker = None
    if launch_type == "local_mp":
        modules = [*_NODE_MODULES, "rltoolkit.launch.local.launchpad"] if launcher == "launchpad" else _NODE_MODULES
        forker = stack.enter_context(contextlib.closing(processes.Forker(modules)))

    def make_workers(graph: Graph, logs: pathlib.Path, notify: Callable[[str], None]) -> Workers:
        functions: workers.Functions
        if launcher == "launchpad":
            from rltoolkit.launch.local import launchpad

            functions = launchpad.functions(graph, launch_type)
        else:
            functions = workers.services(graph)
        if forker:
            return workers.ProcessWorkers(graph, functions, forker, logs)
        return workers.ThreadWorkers(graph, functions)

    return make_workers


def on_ray(graph: Graph, plan: Plan, address: str | None, stack: contextlib.ExitStack) -> MakeWorkers:
    """Joins Ray, and refuses a graph that the cluster cannot hold."""
    stack.enter_context(connection.connect(address, plan.settings.startup_timeout))
    from rltoolkit.launch.ray.launcher import RayLauncher, check_room

    if plan.on_cluster:
        check_room(graph)
    return lambda graph, logs, notify: RayLauncher(graph, logs, plan.on_cluster, notify)


def check_threads(plan: Plan) -> None:
    if plan.num_learners > 1:
        raise InputError("Each learner needs a process of its own, so num_learners cannot be above 1 under local_mt.")


def _check_choice(name: str, value: str, known: list[str]) -> None:
    if value not in known:
        raise InputError(f"{name} cannot be {value!r}. {suggest(str(value), known)}")


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
