"""Moves an action mask from `info` or from `action_masks()` into the observation, where agents look for it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import tree

from rltoolkit.errors import InputError
from rltoolkit.specs import ArraySpec, EnvironmentSpec, Tree

KEY = "action_mask"
METHOD = "action_masks"  # as sb3-contrib names it


class MethodMask(ArraySpec):
    """The spec of a mask that comes from the env's `action_masks()` method."""


class MaskInInfo(gymnasium.Wrapper):
    """Copies the result of `action_masks()` into `info`. An env that has terminated is not asked."""

    def reset(self, **keywords: Any) -> Any:
        observation, info = self.env.reset(**keywords)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info if terminated else self._with_mask(info)

    def _with_mask(self, info: Mapping[str, Any] | None) -> dict[str, Any]:
        return {KEY: np.array(joined(self.env.get_wrapper_attr(METHOD)())).ravel(), **(info or {})}


def has_method(env: gymnasium.Env) -> bool:
    """Whether the env, or any wrapper around it, has `action_masks()`."""
    return env.has_wrapper_attr(METHOD) and callable(env.get_wrapper_attr(METHOD))


def late_mask_error() -> InputError:
    return InputError(
        f'The env gave info["{KEY}"] in a step, but not in its first reset, so the agent has no input for it and '
        "would take illegal actions. Give the mask in the info of reset() too."
    )


def size(spec: EnvironmentSpec) -> int:
    """A mask has an entry for each category of each discrete action."""
    return sum(int(np.sum(part.num_values)) for part in tree.flatten(spec.actions) if part.discrete)


def may_be_in_info(spec: EnvironmentSpec) -> bool:
    """Whether the env has discrete actions, and its observation has no mask already."""
    return size(spec) > 0 and not has_mask(spec.observations)


def joined(mask: Any) -> Any:
    """Gymnasium gives the mask of several actions as a tuple or dict of arrays."""
    return mask if type(mask) is np.ndarray else np.concatenate([np.ravel(part) for part in tree.flatten(mask)])


def with_mask(observation: Tree, mask: Any) -> Tree:
    """A dict gains a key. Any other observation goes under `observation`."""
    return {KEY: mask, **(observation if isinstance(observation, Mapping) else {"observation": observation})}


def from_info(info: Mapping[str, Any], spec: EnvironmentSpec) -> Any:
    """An observation that comes without a mask, as a final one may, allows every action."""
    return joined(info[KEY]) if KEY in info else np.ones(size(spec), np.int8)


def masked_spec(spec: EnvironmentSpec, from_method: bool = False) -> EnvironmentSpec:
    mask = (MethodMask if from_method else ArraySpec)((size(spec),), np.int8, 0, 1, discrete=True)
    return dataclasses.replace(spec, observations=dict(sorted(with_mask(spec.observations, mask).items())))


def check_presence(spec: EnvironmentSpec, observation: Tree) -> None:
    """Refuses to let a policy act without the mask that it was trained with, or with one that it would ignore."""
    if has_mask(spec.observations) and not has_mask(observation):
        given = f'info["{KEY}"]'
        raise InputError(
            f"This policy was trained with masks. Call policy(observation, {KEY}={given}), or pass env.{METHOD}()."
        )
    if has_mask(observation) and not has_mask(spec.observations):
        raise InputError("This policy was trained without action masks, so it cannot follow one. Leave it out.")


def has_mask(observation: Tree) -> bool:
    return isinstance(observation, Mapping) and KEY in observation
