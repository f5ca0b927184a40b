"""One config, run in one process or as a graph of nodes."""

from typing import TYPE_CHECKING, Any

from rltoolkit import lazy
from rltoolkit.environments.observed import Trajectory
from rltoolkit.experiments.config import ExperimentConfig
from rltoolkit.run_folder.folders import Result

if TYPE_CHECKING:
    from rltoolkit.experiments.run import make_distributed_experiment, run_distributed, run_experiment
    from rltoolkit.experiments.saved_policy import Policy, load_policy

__all__ = [
    "ExperimentConfig",
    "Policy",
    "Result",
    "Trajectory",
    "load_policy",
    "make_distributed_experiment",
    "run_distributed",
    "run_experiment",
]


def __getattr__(name: str) -> Any:
    homes = dict.fromkeys(["make_distributed_experiment", "run_distributed", "run_experiment"], "run")
    return lazy.export(__name__, name, {**homes, "Policy": "saved_policy", "load_policy": "saved_policy"})
