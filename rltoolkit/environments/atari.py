"""Atari through ale-py's vector env, under the sticky-action protocol of Machado et al. (2018)."""

import dataclasses
import os
from typing import Any

import numpy as np

from rltoolkit.environments.vector import VectorBatch
from rltoolkit.errors import InputError
from rltoolkit.specs import ArraySpec, Tree

_MULTIPLAYER = ("combat", "joust", "maze_craze", "warlords")  # ALE has their ROMs, but no game for one player


def games() -> dict[str, str]:
    """Maps each game's name, such as `MsPacman`, to its ROM."""
    from ale_py import roms

    return {rom.title().replace("_", ""): rom for rom in roms.get_all_rom_ids() if rom not in _MULTIPLAYER}


def is_game(name: str) -> bool:
    game = name.partition("+")[0]
    return game.isalnum() and game in games()  # a Gymnasium id has a dash, and so imports nothing


def make(name: str, seed: int, num_envs: int) -> "Atari":
    game, plus, option = name.partition("+")
    if plus and option != "life_loss":
        raise InputError(f"There is no env named {name!r}. The one option of a game is '{game}+life_loss'.")
    return Atari(game, num_envs, seed, life_loss_ends_return=bool(plus))


class Atari(VectorBatch):
    """Emits one 84×84 grey frame a step, of which agents see the latest four, and the game's raw rewards.

    With `life_loss_ends_return`, a lost life has discount 0 but the episode goes on. The agent then learns
    from single lives, and the reported return is still the whole game's.
    """

    def __init__(self, game: str, num_envs: int, seed: int, life_loss_ends_return: bool = False) -> None:
        import ale_py
        from ale_py.vector_env import AtariVectorEnv

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        env = AtariVectorEnv(
            games()[game],
            num_envs,
            num_threads=min(num_envs, os.cpu_count() or 1),
            repeat_action_probability=0.25,
            noop_max=0,
            use_fire_reset=False,
            reward_clipping=False,
            stack_num=1,
        )
        super().__init__(env, seed)
        frame = ArraySpec((84, 84), np.uint8, 0, 255)
        self.spec = dataclasses.replace(self.spec, observations=frame, frame_stack=4)
        self._life_loss_ends_return = life_loss_ends_return
        self._lives = np.zeros(num_envs, int)

    def _reset(self) -> tuple[Any, dict[str, Any]]:
        observation, info = super()._reset()
        self._lives = info["lives"].copy()
        return observation, info

    def _observe(self, observation: np.ndarray, info: dict[str, Any]) -> Tree:
        return observation[:, 0].copy()

    def _discount(self, terminated: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        lost, self._lives = info["lives"] < self._lives, info["lives"].copy()
        return super()._discount(terminated | (lost & self._life_loss_ends_return), info)
