"""Environments by name, as `--env_name` takes them."""

import dataclasses
import importlib
from typing import Any

import gymnasium

from rltoolkit._errors import InputError, suggest
from rltoolkit.environments import _atari


@dataclasses.dataclass(frozen=True)
class NamedEnvironment:
    """An environment factory for a Gymnasium id, `module:Id`, or an Atari game such as `Pong`."""

    name: str

    @property
    def suite(self) -> str:
        """The family that the name belongs to, which selects presets."""
        return "atari" if self.name in _atari.games() else "gymnasium"

    def __call__(self, seed: int, num_envs: int = 1) -> Any:
        if self.suite == "atari":
            return _atari.Atari(self.name, num_envs, seed)
        return _make_gymnasium(self.name)


def _make_gymnasium(name: str) -> gymnasium.Env:
    module, _, env_id = name.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"The env {name!r} needs the module {error.name!r}, which cannot be imported.") from None
    try:
        return gymnasium.make(env_id)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
        known = [*gymnasium.registry, *_atari.games()]
        raise InputError(f"There is no env named {name!r}. {suggest(env_id, known)}") from None
    except gymnasium.error.Error as error:
        raise InputError(f"The env {name!r} cannot be made: {error}") from None
