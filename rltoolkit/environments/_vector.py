"""Adapts a Gymnasium vector env, under any of its three autoreset modes."""

import copy
import warnings
from typing import Any

import gymnasium
import numpy as np
import tree
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rltoolkit._arrays import conform, conform_tree
from rltoolkit._errors import InputError
from rltoolkit.environments import _masks
from rltoolkit.environments._batched import BatchedEnvironment
from rltoolkit.environments._spaces import environment_spec
from rltoolkit.specs import FIRST, IDLE, LAST, MID, Step, Tree


class VectorBatch(BatchedEnvironment):
    """Gives every mode the same sequence of timesteps in each slot.

    Under next-step autoreset the env's own steps already are that sequence. The other modes have a new
    episode ready at once, and it needs an action before the env can step again. So the FIRST observations get
    a step of their own, in which the other slots are IDLE and their actions wait.
    """

    def __init__(self, env: Any, seed: int | None, find_mask: bool = False) -> None:
        if "autoreset_mode" not in env.metadata:
            raise InputError(
                f"{env} does not say when it resets, so its episode ends cannot be read. "
                'Set its metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
            )
        self.num_envs = env.num_envs
        self.spec = environment_spec(env.single_observation_space, env.single_action_space)
        self._env, self._seed = env, seed
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs = [_KeepFinalStep(member) for member in env.unwrapped.envs]
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, AsyncVectorEnv):
            warnings.warn(
                "Under same-step autoreset an AsyncVectorEnv resets an env before it sends the final observation, so "
                "an env that reuses its array loses that observation. Next-step autoreset is safe, and faster.",
                stacklevel=1,
            )
        self._ended = np.zeros(self.num_envs, bool)
        self._first_observation: Tree = None  # of the slots that ended, until it is reported
        self._waiting_action: Tree = None
        self._masked = False
        self._info: dict[str, Any] = {}
        self._ready: Tree = None  # of a reset that has been made but not reported
        if find_mask and _masks.may_be_in_info(self.spec):
            observation, info = self._reset()
            self._masked = _masks.KEY in info
            self.spec = _masks.masked_spec(self.spec) if self._masked else self.spec
            self._ready = self._observe(observation, info)

    def reset(self) -> Step:
        self._ended = np.zeros(self.num_envs, bool)
        self._first_observation = self._waiting_action = None
        observation, self._ready = self._observe(*self._reset()) if self._ready is None else self._ready, None
        return self._start(np.ones(self.num_envs, bool), observation)

    def step(self, action: Tree) -> Step:
        if self._first_observation is not None:
            observation, self._first_observation, self._info = self._first_observation, None, {}
            self._waiting_action = tree.map_structure(np.array, action)
            return self._start(self._ended, observation)
        if self._waiting_action is not None:
            for waiting, new in zip(tree.flatten(self._waiting_action), tree.flatten(action), strict=True):
                waiting[self._ended] = new[self._ended]
            action, self._waiting_action = self._waiting_action, None

        observation, reward, terminated, truncated, info = self._env.step(action)
        restarted, self._ended, self._info = self._ended, np.logical_or(terminated, truncated), info
        step = Step(
            np.where(self._ended, LAST, MID).astype(np.int8),
            conform(reward, (self.num_envs,), np.dtype(np.float32), "The vector env's reward").copy(),
            self._discount(terminated, info),
            self._observe(observation, info),
        )
        if self._mode is AutoresetMode.NEXT_STEP:
            step.step_type[restarted], step.reward[restarted], step.discount[restarted] = FIRST, 0, 1
            self._ended &= ~restarted
        elif self._ended.any():
            self._first_observation = self._restart(step.observation, info)
        return step

    def scalars(self) -> dict[str, np.ndarray]:
        found = self._numbers(self._info)
        if self._mode is AutoresetMode.SAME_STEP:  # where a slot has ended, the info is its reset's
            final = self._numbers(self._info.get("final_info", {}))
            return {key: np.where(self._ended, final.get(key, np.nan), found.get(key, np.nan)) for key in found | final}
        return found

    def _numbers(self, info: dict[str, Any]) -> dict[str, np.ndarray]:
        return {
            str(key): np.where(info.get(f"_{key}", True), values, np.nan)
            for key, values in info.items()
            if isinstance(values, np.ndarray) and values.shape == (self.num_envs,) and values.dtype.kind in "biuf"
            if not str(key).startswith("_")
        }

    def _reset(self) -> tuple[Any, dict[str, Any]]:
        seed, self._seed = self._seed, None  # later episodes continue the stream
        return self._env.reset(seed=seed)

    def _observe(self, observation: Any, info: dict[str, Any]) -> Tree:
        if self._masked:
            observation = _masks.with_mask(observation, self._mask(info))
        return conform_tree(self.spec.observations, observation, (self.num_envs,), "The observation")

    def _mask(self, info: dict[str, Any]) -> np.ndarray:
        """A slot that gave no mask, as it may with its final observation, allows every action."""
        masks = np.ones((self.num_envs, _masks.size(self.spec)), np.int8)
        if _masks.KEY in info:
            given = info.get(f"_{_masks.KEY}", np.ones(self.num_envs, bool))  # Gymnasium's record of who gave one
            rows = [
                _masks.joined(row) for row in np.asarray(info[_masks.KEY])[given]
            ]  # an array of objects, for tuples
            masks[given] = conform(rows, masks[given].shape, masks.dtype, "The vector env's action mask")
        return masks

    def _discount(self, terminated: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        return np.logical_not(terminated).astype(np.float32)

    def _start(self, slots: np.ndarray, observation: Tree) -> Step:
        step_type = np.where(slots, FIRST, IDLE).astype(np.int8)
        return Step(step_type, np.zeros(len(slots), np.float32), np.ones(len(slots), np.float32), observation)

    def _restart(self, observation: Tree, info: dict[str, Any]) -> Tree:
        """Returns the new episodes' observations, and leaves the final ones in `observation`."""
        if self._mode is AutoresetMode.DISABLED:
            return self._observe(*self._env.reset(options={"reset_mask": self._ended.copy()}))
        first = tree.map_structure(np.copy, observation)
        for slot in np.flatnonzero(self._ended):
            label = f"The final observation of env slot {slot}"
            final = info["final_obs"][slot]
            if self._masked:
                final = _masks.with_mask(final, self._mask(info.get("final_info", {}))[slot])
            final = conform_tree(self.spec.observations, final, (), label)
            for batch, value in zip(tree.flatten(observation), tree.flatten(final), strict=True):
                batch[slot] = value
        return first

    def close(self) -> None:
        self._env.close()


class _KeepFinalStep(gymnasium.Wrapper):
    """Same-step autoreset makes no copy of the final observation, so an env that reuses its array would spoil it."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info
