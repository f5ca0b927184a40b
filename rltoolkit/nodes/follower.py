"""An actor that keeps up with the learner."""

import copy
from typing import Any

import jax
import numpy as np

from rltoolkit.core.actor import Actor
from rltoolkit.core.model import Model
from rltoolkit.errors import RunError
from rltoolkit.nodes.messages import Turn
from rltoolkit.nodes.plan import Plan


class Follower:
    """Holds one player's newest policy.

    Attributes:
        version: Of the policy that `decide` uses.
    """

    def __init__(self, node: str, model: Model, actor: Actor, learner: Any) -> None:
        self.actor, self.decide, self.version = actor, actor.decide, -1
        self._node, self._learner = node, learner
        self._structure, self._player = jax.tree.structure(model.policy_shapes), -1

    def follow(self, player: int, turn: Turn) -> None:
        """Fetches a policy that is at least the version that the coordinator announced."""
        announced = turn.players[player].version
        if announced > self.version or player != self._player:
            published = self._learner.policy(player)
            if published.version < announced:
                raise RunError(
                    f"New parameters are not reaching {self._node}: the learner has made version {announced}, but it "
                    f"served version {published.version}. The run stops rather than act on a stale policy."
                )
            self.actor.policy = jax.tree.unflatten(self._structure, published.leaves)
            self.version, self._player = published.version, player
        self.actor.set_progress(turn.env_steps, turn.progress)


def for_all_players(
    node: str, model: Model, plan: Plan, actors: range, player_seeds: list[int], learner: Any
) -> list[Follower]:
    """One follower for each player, over its lanes in these actors. Those of one size share compiled code."""
    compiled: dict[int, Actor] = {}
    followers = []
    for player, seed in enumerate(player_seeds):
        lanes = plan.lanes(player)
        if lanes not in compiled:
            ranks = np.arange(actors.start * lanes, actors.stop * lanes) / max(1, plan.num_actors * lanes - 1)
            compiled[lanes] = Actor(model, ranks, seed, evaluation=False)
        actor = copy.copy(compiled[lanes])
        actor.reseed(seed)
        followers.append(Follower(node, model, actor, learner))
    return followers
