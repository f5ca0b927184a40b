"""Moves an action mask from Gymnasium's `info` into the observation, where agents and replay look for it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from rltoolkit._errors import InputError
from rltoolkit.specs import ArraySpec, EnvironmentSpec, Tree

KEY = "action_mask"


class MethodMask(ArraySpec):
    """The spec of a mask that comes from the env's `action_masks()` method, as sb3-contrib defines it."""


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


def masked_spec(spec: EnvironmentSpec) -> EnvironmentSpec:
    mask = ArraySpec((size(spec),), np.int8, 0, 1, discrete=True)
    return dataclasses.replace(spec, observations=dict(sorted(with_mask(spec.observations, mask).items())))


def check_presence(spec: EnvironmentSpec, observation: Tree) -> None:
    """Refuses to let a policy act without the mask that it was trained with, or with one that it would ignore."""
    if has_mask(spec.observations) and not has_mask(observation):
        raise InputError(f'This policy was trained with masks. Call policy(observation, {KEY}=info["{KEY}"]).')
    if has_mask(observation) and not has_mask(spec.observations):
        raise InputError("This policy was trained without action masks, so it cannot follow one. Leave it out.")


def has_mask(observation: Tree) -> bool:
    return isinstance(observation, Mapping) and KEY in observation
