"""Heads: from features to what an agent predicts."""

import haiku as hk

from rltoolkit.specs import Array


def q_head(features: Array, num_actions: int, dueling: bool) -> Array:
    """Action values [B, A]. Duelling splits them into a value and advantages (Wang et al., 2016, eq. 9)."""
    if not dueling:
        return hk.Linear(num_actions, name="q")(features)
    outputs = hk.Linear(1 + num_actions, name="value_and_advantages")(features)
    value, advantages = outputs[:, :1], outputs[:, 1:]
    return value + advantages - advantages.mean(axis=1, keepdims=True)
