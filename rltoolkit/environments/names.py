"""Environments by name, as `--env_name` takes them. A suite's package is imported only when it is named."""

import dataclasses
import importlib
import re
from typing import Any

import gymnasium
from gymnasium.envs import registration

from rltoolkit.environments import atari, doom, pettingzoo, suites
from rltoolkit.errors import InputError, suggest

_BY_PREFIX = {  # the suite that each prefix stands for, and the function that makes its envs
    "MinAtar/": ("minatar", suites.minatar),
    "doom_": ("vizdoom", doom.make),
    "dm_control/": ("dm_control", suites.dm_control),
    "bsuite/": ("bsuite", suites.bsuite),
    "envpool/": ("envpool", suites.envpool),
    "pettingzoo/": ("pettingzoo", pettingzoo.make),
}
_GYMNASIUM_SUITES = ("classic_control", "box2d", "mujoco")
_NO_VELOCITY = "CartPoleNoVelocity-v1"
_VECTORIZED = ("CartPole-v0", "CartPole-v1")  # Gymnasium has a NumPy vector env for these, with the same dynamics
_MIN_VECTOR_SIZE = 8  # below this, NumPy's cost for each call outweighs the gain


@dataclasses.dataclass(frozen=True)
class NamedEnvironment:
    """An environment factory for a name.

    Attributes:
        name: A Gymnasium id or `module:Id`; an Atari game, as in `Pong` or `Breakout+life_loss`; or a suite's task,
            as in `MinAtar/Breakout-v0`, `doom_basic`, `dm_control/cartpole-swingup`, `bsuite/catch/0`,
            `envpool/Ant-v4` or `pettingzoo/tictactoe-v3`.
    """

    name: str

    @property
    def suite(self) -> str:
        """The family that the name belongs to, which selects presets."""
        if prefix := self._prefix():
            return _BY_PREFIX[prefix][0]
        return "atari" if atari.is_game(self.name) else _gymnasium_suite(self.name)

    def __call__(self, seed: int, num_envs: int = 1) -> Any:
        """One env, or `num_envs` of them where the suite has a vector form."""
        if prefix := self._prefix():
            return _BY_PREFIX[prefix][1](self.name, seed, num_envs)
        if atari.is_game(self.name):
            return atari.make(self.name, seed, num_envs)
        if self.name == _NO_VELOCITY:
            return _hide_velocities(_make_gymnasium("CartPole-v1", num_envs))
        return _make_gymnasium(self.name, num_envs)

    def _prefix(self) -> str | None:
        if ":" in self.name:  # the user's own module, whatever it is called
            return None
        return next((prefix for prefix in _BY_PREFIX if self.name.startswith(prefix)), None)


def preset_keys(name: str) -> list[str]:
    """The suite and the usual name of a task, however it is spelled. It imports no module that the name holds."""
    module, _, task = name.removeprefix("envpool/").rpartition(":")
    game = re.fullmatch(r"(?:ALE/)?([A-Za-z\d]+?)(?:NoFrameskip|Deterministic)?-v\d", task)
    if game and module in ("", "ale_py") and _gymnasium_suite(task) == "gymnasium" and atari.is_game(game[1]):
        return ["atari", game[1]]
    if module and _gymnasium_suite(task) == "gymnasium" and not task.startswith("MinAtar/"):
        return [name]  # the user's own env, even if it is called Pong
    suite = NamedEnvironment(task).suite
    return [suite, task.partition("+")[0] if suite == "atari" else _with_version(task)]


def _with_version(name: str) -> str:
    """Gymnasium takes an id without a version for its latest one."""
    version = registration.find_highest_version(None, name)
    return name if version is None or name in gymnasium.registry else f"{name}-v{version}"


def _gymnasium_suite(name: str) -> str:
    if name == _NO_VELOCITY:
        return "classic_control"
    spec = gymnasium.registry.get(_with_version(name))
    source = str(spec and spec.entry_point)
    return next((suite for suite in _GYMNASIUM_SUITES if source.startswith(f"gymnasium.envs.{suite}")), "gymnasium")


def _make_gymnasium(name: str, num_envs: int) -> Any:
    if name in _VECTORIZED and num_envs >= _MIN_VECTOR_SIZE:
        return gymnasium.make_vec(name, num_envs, vectorization_mode="vector_entry_point")
    module, _, env_id = name.rpartition(":")
    if module and not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"In the env name {name!r}, {module!r} is not a module's name. Write it as package.module:Id.")
    try:
        if module or name not in gymnasium.registry:
            importlib.import_module(module or "ale_py")  # which registers ids such as ALE/Pong-v5
    except ModuleNotFoundError as error:
        raise InputError(f"The env {name!r} needs the module {error.name!r}, which cannot be imported.") from None
    if (suite := _gymnasium_suite(env_id)) in ("box2d", "mujoco"):
        suites.require(f"gymnasium.envs.{suite}", suite, name)
    if suite == "mujoco":
        suites.log_mujoco_warnings()
    try:
        return gymnasium.make(env_id, disable_env_checker=True)  # every timestep is checked later
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
        known = [*gymnasium.registry, *atari.games(), *doom.NAMES, *suites.MINATAR, _NO_VELOCITY]
        raise InputError(f"There is no env named {name!r}. {suggest(env_id, known)}") from None
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"The env {name!r} cannot be made: {error}") from None


def _hide_velocities(env: Any) -> Any:
    """Leaves the cart's position and the pole's angle, so that a policy needs memory."""
    vector = isinstance(env, gymnasium.vector.VectorEnv)
    full = env.single_observation_space if vector else env.observation_space
    space = gymnasium.spaces.Box(full.low[::2], full.high[::2])
    if vector:
        return gymnasium.wrappers.vector.TransformObservation(env, lambda x: x[:, ::2], single_observation_space=space)
    return gymnasium.wrappers.TransformObservation(env, lambda x: x[::2], space)
