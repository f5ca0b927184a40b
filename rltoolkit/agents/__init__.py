"""Agents, one module each, and what it takes to write another."""

from typing import TYPE_CHECKING, Any

from rltoolkit.core.actions import action_mask, require_bounded_box, require_one_choice
from rltoolkit.core.addon import AddOn
from rltoolkit.core.protocol import Agent, Context, Update
from rltoolkit.fields import Checked, param
from rltoolkit.lazy import export

if TYPE_CHECKING:
    from rltoolkit.agents.blocks.optimizers import Adam
    from rltoolkit.agents.blocks.returns import (
        Rewards,
        Transition,
        gae,
        lambda_returns,
        n_step_returns,
        n_step_transition,
        retrace,
        rewards_of,
        vtrace,
    )

__all__ = [
    "Adam",
    "AddOn",
    "Agent",
    "Checked",
    "Context",
    "Rewards",
    "Transition",
    "Update",
    "action_mask",
    "gae",
    "lambda_returns",
    "n_step_returns",
    "n_step_transition",
    "param",
    "require_bounded_box",
    "require_one_choice",
    "retrace",
    "rewards_of",
    "vtrace",
]


def __getattr__(name: str) -> Any:
    """These import JAX, which the replay and coordinator processes do without."""
    return export(__name__, name, dict.fromkeys(__all__, "blocks.returns") | {"Adam": "blocks.optimizers"})
