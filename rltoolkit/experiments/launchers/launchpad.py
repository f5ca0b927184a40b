"""Runs the nodes on this machine, as those of a Launchpad program."""

import contextlib
import importlib.util

from rltoolkit.errors import InputError
from rltoolkit.experiments.launchers import MakeLauncher
from rltoolkit.experiments.launchers.processes import Processes
from rltoolkit.launch.graph import Graph
from rltoolkit.launch.local.workers import Functions


class Launchpad(Processes):
    _modules = (*Processes._modules, "rltoolkit.launch.local.launchpad")

    def prepare(self, stack: contextlib.ExitStack) -> None:
        require_launchpad()
        super().prepare(stack)

    def _functions(self, graph: Graph) -> Functions:
        from rltoolkit.launch.local import launchpad

        return launchpad.functions(graph, self._launch_type)


def is_installed() -> bool:
    return importlib.util.find_spec("launchpad") is not None


def require_launchpad() -> None:
    if not is_installed():
        raise InputError(
            "Launchpad is not installed: it needs Python 3.10 on Linux x86-64. Use that Python (`make setup` builds "
            "it), or use run_distributed with its default launcher, which runs the same nodes without Launchpad."
        )


LAUNCHER: MakeLauncher = Launchpad
