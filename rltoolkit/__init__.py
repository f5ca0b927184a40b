"""Reinforcement learning in JAX: one config, from one process to a graph of actors."""

from typing import TYPE_CHECKING, Any

from rltoolkit.errors import InputError, RunError, TimestepError

if TYPE_CHECKING:
    from rltoolkit.environment_loop import EnvironmentLoop
    from rltoolkit.experiments import load_policy

__version__ = "0.2.0.dev0"
__all__ = ["EnvironmentLoop", "InputError", "RunError", "TimestepError", "load_policy"]


def __getattr__(name: str) -> Any:
    from rltoolkit.lazy import export

    return export(__name__, name, {"EnvironmentLoop": "environment_loop", "load_policy": "experiments"})
