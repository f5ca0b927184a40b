"""Dispatches the subcommands of `rltoolkit`."""

import importlib
import sys
from collections.abc import Sequence

import rltoolkit
from rltoolkit._errors import InputError, suggest
from rltoolkit.cli._exit import exit_codes

# Each command is the `command(argv)` of a module of this package, which is imported only when it is used.
_COMMANDS = {
    "train": ("_train", "Train an agent: rltoolkit train NAME [FLAGS]"),
    "evaluate": ("_evaluate", "Score a run's policy, and film it"),
    "plot": ("_plot", "Draw learning curves, throughput, lag or a population's history"),
    "export": ("_export", "Write a run's policy as an ONNX file"),
    "sweep": ("_sweep", "Search over flags and seeds, and rank the results"),
    "slurm": ("_slurm", "Write and submit a Slurm job that trains on Ray"),
    "graph": ("_graph", "Show an experiment's nodes without launching it"),
    "check-env": ("_check_env", "Look for faults in an env"),
    "doctor": ("_doctor", "Show what works on this machine, and how to mend the rest"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command line, by default this process's."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    with exit_codes():
        if name in ("-h", "--help"):
            lines = [f"  {command:<10} {summary}" for command, (_, summary) in _COMMANDS.items()]
            print("\n".join(["usage: rltoolkit COMMAND [--help]", "", *lines]))
        elif name == "--version":
            print(rltoolkit.__version__)
        elif name in _COMMANDS:
            importlib.import_module(f"{__package__}.{_COMMANDS[name][0]}").command(arguments)
        else:
            raise InputError(f"There is no command {name!r}. {suggest(name, _COMMANDS)}")
