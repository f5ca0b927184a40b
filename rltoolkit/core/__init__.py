"""Acting and learning with any agent, as plain functions of arrays.

A `Model` binds an agent to an env's spec. `act_step` chooses actions, and `learn_step` learns from a batch. Both
work under `jax.jit`, `jax.lax.scan` and `jax.vmap`, with any kind of random key. A run's actors and learner only
compile them. examples/training_loop.py joins them into a whole training loop.
"""

from typing import TYPE_CHECKING, Any

from rltoolkit.lazy import export

if TYPE_CHECKING:
    from rltoolkit.core.acting import Choice, Memory, act_step, initial_memory
    from rltoolkit.core.learning import is_finite, learn_step
    from rltoolkit.core.model import Model
    from rltoolkit.core.xla.ops import cond, scan, total, where

__all__ = [
    "Choice",
    "Memory",
    "Model",
    "act_step",
    "cond",
    "initial_memory",
    "is_finite",
    "learn_step",
    "scan",
    "total",
    "where",
]


def __getattr__(name: str) -> Any:
    """These import JAX, which the replay and coordinator processes do without."""
    homes = {
        **dict.fromkeys(["Choice", "Memory", "act_step", "initial_memory"], "acting"),
        **dict.fromkeys(["is_finite", "learn_step"], "learning"),
        **dict.fromkeys(["cond", "scan", "total", "where"], "xla.ops"),
        "Model": "model",
    }
    return export(__name__, name, homes)
