"""One config, run in one process or as a graph of nodes."""

from typing import TYPE_CHECKING, Any

from rltoolkit import _lazy
from rltoolkit.environments._observed import Trajectory
from rltoolkit.experiments._config import ExperimentConfig
from rltoolkit.experiments._run_folder import Result

if TYPE_CHECKING:
    from rltoolkit.experiments._policy import Policy, load_policy
    from rltoolkit.experiments._run import make_distributed_experiment, run_distributed, run_experiment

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
    homes = dict.fromkeys(["make_distributed_experiment", "run_distributed", "run_experiment"], "_run")
    return _lazy.export(__name__, name, {**homes, "Policy": "_policy", "load_policy": "_policy"})
