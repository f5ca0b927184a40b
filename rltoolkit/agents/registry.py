"""The built-in agents by name, and their tuned presets."""

import copy
import functools
import importlib
import importlib.resources
from collections.abc import Sequence
from typing import Any

from rltoolkit import toml
from rltoolkit.errors import InputError, suggest

# Each name's module and class. Names that share a class are forms of it, which their presets' [default] table makes.
AGENTS = {
    "dqn": ("dqn", "DQN"),
    "rainbow": ("dqn", "DQN"),
    "qr_dqn": ("dqn", "DQN"),
    "apex": ("dqn", "DQN"),
    "r2d2": ("r2d2", "R2D2"),
    "ppo": ("ppo", "PPO"),
    "impala": ("impala", "IMPALA"),
    "sac": ("sac", "SAC"),
    "td3": ("td3", "TD3"),
    "d4pg": ("d4pg", "D4PG"),
}


def agent_class(name: str) -> Any:
    """The class of a built-in agent. It imports the agent, and with it JAX."""
    if not isinstance(name, str):
        raise InputError(f"Expected the name of a built-in agent, such as 'dqn', but got {name!r:.80}.")
    if name not in AGENTS:
        raise InputError(f"There is no agent named {name!r}. {suggest(name, AGENTS)}")
    module, attribute = AGENTS[name]
    return getattr(importlib.import_module(f"rltoolkit.agents.{module}"), attribute)


def name_of(agent: object) -> str:
    """The name that rebuilds a built-in agent, or the qualified name of a user's own class."""
    cls = type(agent)
    for name, (module, attribute) in AGENTS.items():
        if (cls.__module__, cls.__qualname__) == (f"rltoolkit.agents.{module}", attribute):
            return name
    return f"custom:{cls.__qualname__}"


def preset(name: str, keys: Sequence[str], distributed: bool = False) -> dict[str, Any]:
    """The values of flags in presets/NAME.toml: its `default` table, and on top of it the table of each key in turn.

    A table holds flags such as `num_steps`, and hyperparameters under `agent`. It may hold a table `distributed` of the
    same form, which applies on top of it in a distributed run. The `default` table names the env to train on if the
    user names none. It holds other values only for a named form of DQN: an agent's defaults are in its class.
    """
    tables = copy.deepcopy(_tables(name))
    values: dict[str, Any] = {"agent": {}}
    for key in ("default", *keys):
        table = tables.get(key, {})
        on_top = table.pop("distributed", {})
        for layer in (table, on_top) if distributed else (table,):
            values |= {**layer, "agent": values["agent"] | layer.get("agent", {})}
    return values


def tables_among(name: str, keys: Sequence[str]) -> list[str]:
    """The keys under which the agent has a preset."""
    return [key for key in keys if key in _tables(name)]


@functools.cache
def _tables(name: str) -> dict[str, Any]:
    return toml.loads((importlib.resources.files(__package__) / "presets" / f"{name}.toml").read_text("utf-8"))
