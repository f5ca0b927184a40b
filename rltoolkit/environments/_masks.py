"""Moves an action mask from Gymnasium's `info` into the observation, where agents and replay look for it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rltoolkit._errors import InputError
from rltoolkit.specs import ArraySpec, EnvironmentSpec, Tree

KEY = "action_mask"


def may_be_in_info(spec: EnvironmentSpec) -> bool:
    """Whether the env chooses one of several actions, and its observation has no mask already."""
    one_choice = isinstance(spec.actions, ArraySpec) and spec.actions.discrete and not spec.actions.shape
    return one_choice and not _has_mask(spec.observations)


def with_mask(observation: Tree, mask: Any) -> Tree:
    """A dict gains a key. Any other observation goes under `observation`."""
    return {KEY: mask, **(observation if isinstance(observation, Mapping) else {"observation": observation})}


def masked_spec(spec: EnvironmentSpec) -> EnvironmentSpec:
    mask = ArraySpec((spec.actions.num_values,), np.int8, 0, 1, discrete=True)
    return dataclasses.replace(spec, observations=dict(sorted(with_mask(spec.observations, mask).items())))


def check_presence(spec: EnvironmentSpec, observation: Tree) -> None:
    """Refuses to let a policy act without the mask that it was trained with, or with one that it would ignore."""
    if _has_mask(spec.observations) and not _has_mask(observation):
        raise InputError(f'This policy was trained with masks. Call policy(observation, {KEY}=info["{KEY}"]).')
    if _has_mask(observation) and not _has_mask(spec.observations):
        raise InputError("This policy was trained without action masks, so it cannot follow one. Leave it out.")


def _has_mask(observation: Tree) -> bool:
    return isinstance(observation, Mapping) and KEY in observation
