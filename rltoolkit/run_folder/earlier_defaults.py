"""The values that stored runs had where today's defaults differ, or did not exist. Entries are added, never changed.

Each table is by the name of the class that declares the fields.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rltoolkit.fields import About, default_of
from rltoolkit.references import looks_like_reference
from rltoolkit.settings import Settings

# Defaults of format 1 that have since become None, which stands for "not chosen".
_NOW_UNSET: dict[str, dict[str, Any]] = {
    "Settings": {"opponents": "self"},
    "PlainDQN": {"hidden_sizes": [64, 64], "epsilon_decay_steps": 10_000, "samples_per_insert": 32.0},
    "DQN": {"v_min": -10.0, "v_max": 10.0},
    "D4PG": {"v_min": -1000.0, "v_max": 1000.0, "hidden_sizes": [64, 64]},
    "PPO": {"unroll_length": 64, "greedy_evaluation": True, "hidden_sizes": [64, 64]},
    "IMPALA": {"unroll_length": 20, "greedy_evaluation": True, "hidden_sizes": [64, 64]},
    "SAC": {"hidden_sizes": [64, 64]},
    "TD3": {"hidden_sizes": [64, 64]},
    # These came after format 1, with these defaults at first.
    **{name: {"hidden_sizes": [64, 64]} for name in ("PQN", "MPO", "BC", "TD3BC", "IQL", "CQL")},
    "MuZero": {"max_value": 300.0},
}

# Defaults of format 1 that now have another value.
_CHANGED: dict[str, dict[str, Any]] = {
    "DQN": {"max_random_repeat": 1},
    "PPO": {"learning_rate": 1e-3, "discount": 0.99, "gae_lambda": 0.95, "num_epochs": 4},
    "SAC": {"n_step": 1, "tau": 0.005},
    "TD3": {"n_step": 1},
}

_UNNORMALIZED = {"normalize_observations": False, "normalize_rewards": False}
_PLAIN_CONTINUOUS = {**_UNNORMALIZED, "layer_norm": False, "slow_noise": 0.0, "final_learning_rate_scale": 1.0}

# A record holds every field that existed when it was written. These fields came after format 1, and a record that
# lacks one is read with the value here. A new field belongs here, with the value that keeps the earlier behaviour.
_ADDED: dict[str, dict[str, Any]] = {
    "Settings": {
        "label": None,
        "sum_info": (),
        "display_metrics": (),
        "env_workers": 0,
        "max_env_crashes": 10,
        "stop_at_return": None,
        "init_from": None,
        "deterministic": False,
        "act_on_cpu": False,
        "dataset": None,
        "dataset_share": None,
        "max_num_learner_steps": None,
        "roles": (),
        "eval_opponent": None,
    },
    "PPO": {
        "max_unroll_length": 64,
        "max_batch_steps": 1024,
        "central_critic": False,
        "slow_noise": 0.0,
        "stiffness_cost": 0.0,
        "min_std_scale": 0.0,
    },
    "IMPALA": {"max_unroll_length": 20, "max_batch_steps": 640},
    "DQN": {**_UNNORMALIZED, "layer_norm": False, "heavy_tailed_repeats": False},
    "SAC": {**_PLAIN_CONTINUOUS, "greedy_evaluation": None},
    "TD3": _PLAIN_CONTINUOUS,
    "D4PG": {**_UNNORMALIZED, "slow_noise": 0.0},
    "R2D2": {"normalize_rewards": False},
    "PQN": {"normalize_rewards": False},
    "MuZero": {"normalize_observations": False},
}

# Before settings had limits, a run could give one of these any huge number to mean "never". The limit means that too.
_MAY_MEAN_NEVER = [
    *("max_num_actor_steps", "eval_every", "eval_max_steps", "population_period", "keep_checkpoints", "max_restarts"),
    *("checkpoint_every", "stall_timeout", "startup_timeout"),
]


def within_limits(record: Mapping[str, Any], settings: Mapping[str, About]) -> dict[str, Any]:
    """Those of a record's settings that may be past their limits, cut down to them."""
    numbers = {name: record[name] for name in _MAY_MEAN_NEVER if isinstance(record.get(name), int | float)}
    return {name: min(value, settings[name].high or value) for name, value in numbers.items()}


def now_unset(cls: type) -> dict[str, Any]:
    """Format 1's defaults of the fields whose default is now None."""
    return _entries(_NOW_UNSET, cls)


def changed(cls: type) -> dict[str, Any]:
    """Format 1's defaults of the fields that have another today."""
    return _entries(_CHANGED, cls)


def added(cls: type) -> dict[str, Any]:
    """The value of each field for a run that began before the field existed."""
    return _entries(_ADDED, cls)


def restored(given: Any, recorded: Mapping[str, Any], first: Mapping[str, Any]) -> Any:
    """A config or an agent, with a run's own value in each field that is left at a default which the run did not have.

    Args:
        given: What a script has built.
        recorded: The run's latest values.
        first: Those that it began with. If they lack a field of an agent, the run is older than today's defaults.
    """
    cls, values = type(given), {}
    lacked = set() if isinstance(given, Settings) else added(cls).keys() - first.keys()
    # Whoever turns a newer part off knows today's defaults, and so means them. The command does that for an older run.
    knows = any(
        getattr(given, field.name) == added(cls)[field.name] != default_of(field)
        for field in dataclasses.fields(cls)
        if field.name in lacked
    )
    earlier = changed(cls) | added(cls) if lacked and not knows else {}
    for field in dataclasses.fields(given):
        name, value = field.name, getattr(given, field.name)
        old = recorded.get(name, earlier.get(name))
        if value is None and old is not None and name in now_unset(cls):
            if not (isinstance(old, str) and looks_like_reference(old)):  # only the user can name code
                values[name] = old
        elif name in earlier and value == default_of(field) != old:
            values[name] = old
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            # Of an agent that another holds, format 1 recorded only the class.
            held = now_unset(type(value)) if old == type(value).__name__ else old
            began = first[name] if isinstance(first.get(name), dict) else {}
            if isinstance(held, dict) and (kept := restored(value, held, began)) is not value:
                values[name] = kept
    return dataclasses.replace(given, **values) if values else given


def _entries(table: Mapping[str, Mapping[str, Any]], cls: type) -> dict[str, Any]:
    """`cls` is one of our classes, or a user's subclass of one."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rltoolkit.")]
    return {name: value for base in ours for name, value in table.get(base.__name__, {}).items()}
