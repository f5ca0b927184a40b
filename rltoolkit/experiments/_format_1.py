"""What has changed since format 1, which release 0.1.0 wrote."""

from typing import Any

# A config.json of format 1 holds every setting that existed then. These are the defaults that have changed since, by
# the class that declares them. Each is now None, which stands for "not chosen".
DEFAULTS: dict[str, dict[str, Any]] = {
    "Settings": {"opponents": "self"},
    "DQN": {"v_min": -10.0, "v_max": 10.0},
    "D4PG": {"v_min": -1000.0, "v_max": 1000.0},
    "PPO": {"unroll_length": 64, "greedy_evaluation": True},
    "IMPALA": {"unroll_length": 20, "greedy_evaluation": True},
}


def defaults(cls: type) -> dict[str, Any]:
    """Those of one of our classes, or of a user's subclass of it."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rltoolkit.")]
    return {name: value for base in ours for name, value in DEFAULTS.get(base.__name__, {}).items()}
