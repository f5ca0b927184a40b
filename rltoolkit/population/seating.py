"""Shares one batched env among several players."""

from collections.abc import Sequence

import numpy as np
import tree

from rltoolkit.arrays import take_slots
from rltoolkit.environment_loop import Choice
from rltoolkit.environments import BatchedEnvironment
from rltoolkit.environments.games import Game, Games
from rltoolkit.nodes.player import Player
from rltoolkit.population.rules import Rules
from rltoolkit.specs import FIRST, IDLE, Step, Tree, zeros

_EMPTY = -1  # in a lane that holds no slot; as an index it picks a spare last element


class Seating:
    """Stands in for both the actor and the adder of an environment loop.

    Each player sees a batch of its own, of *lanes*. A slot is given to a lane for one whole game, and a lane with no
    slot is IDLE. So the actor and the adder need to know nothing of this, and every return belongs to one player.

    Attributes:
        owners: For each slot, the player of its latest game and that player's version when the game began.
        ended: Games that have ended. The caller empties it.
        unseen: The keys of reward weights that the env has not yet given a number for.
    """

    def __init__(self, players: Sequence[Player], rules: Rules, env: BatchedEnvironment, seed: int) -> None:
        self.owners = [(0, 0)] * env.num_envs
        self.ended: list[Game] = []
        self._players, self._rules, self._env = players, rules, env
        self._games, self._rng = Games(env.num_envs, env.seats), np.random.default_rng(seed)
        self._slots = [np.full(player.lanes, _EMPTY) for player in players]
        self._played = self._rng.random(len(players))  # steps; the fractions break ties
        self._views: list[Step] = []
        self._decisions: dict[int, Choice] = {}  # each player's latest
        self._movers: list[int] = []
        self._newly_seated: list[int] = []
        self._action = zeros(env.spec.actions, env.num_envs + 1)
        self.unseen = set(players[0].reward_weights)

    def add_first(self, step: Step) -> None:
        self._route(step)
        for player, view in zip(self._players, self._views, strict=True):
            if player.adder:
                player.adder.add_first(view)

    def decide(self, step: Step) -> Choice:
        for index in self._movers if self._decisions else range(len(self._players)):
            decision = self._decisions[index] = self._players[index].decide(self._views[index])
            for batch, chosen in zip(tree.flatten(self._action), tree.flatten(decision.env_action), strict=True):
                batch[self._slots[index]] = chosen
        while self._newly_seated:
            slot = self._newly_seated.pop()
            player = self.owners[slot][0]
            self.owners[slot] = player, self._players[player].version
        return Choice(tree.map_structure(lambda leaf: leaf[:-1].copy(), self._action), ())

    def add(self, action: Tree, step: Step, extras: Tree, carry: Tree) -> None:
        """Each adder gets its own player's decision, and only the step from here."""
        moved = self._movers
        self._route(step)
        for index in sorted({*moved, *self._movers}):
            if adder := self._players[index].adder:
                decision = self._decisions[index]
                adder.add(decision.action, self._views[index], decision.extras, decision.carry)

    def _route(self, step: Step) -> None:
        started, ended = self._games.advance(step)
        for game in started:
            self._seat(game)
        types, rewards = np.append(step.step_type, np.int8(IDLE)), np.append(step.reward, np.float32(0))
        terms = self._shaping_terms(step)
        self._views, self._movers = [], []
        for index, (player, slots) in enumerate(zip(self._players, self._slots, strict=True)):
            reward = rewards[slots]
            for key, term in terms.items():
                reward += player.reward_weights[key] * term[slots]
            self._views.append(Step(types[slots], reward, step.discount[slots], take_slots(step.observation, slots)))
            if reporting := len(slots) - self._views[-1].step_type.tobytes().count(IDLE):
                self._movers.append(index)
                self._played[index] += reporting
        for finished in ended:
            self._vacate(finished.number)
        self.ended += ended

    def _seat(self, game: int) -> None:
        rules, seats, members = self._rules, self._env.seats, range(self._rules.members)
        order = self._rng.permutation(seats).tolist() if rules.opponents != "self" else list(range(seats))
        seated: list[int] = []
        for seat in order:
            if rules.opponents == "members":
                player = self._any_of(members, seated)
            elif rules.opponents == "mixed":
                player = self._any_of(members, [])
            elif not seated:
                player = min(filter(self._has_room, members), key=self._claim)
            else:
                player = (
                    seated[0] if rules.opponents == "self" else self._any_of(range(rules.members, rules.players), [])
                )
            slot, lanes = game * seats + seat, self._slots[player]
            lanes[lanes.argmin()], self.owners[slot] = slot, (player, 0)
            self._newly_seated.append(slot)
            seated.append(player)

    def _vacate(self, game: int) -> None:
        seats = self._env.seats
        for player, _ in self.owners[game * seats : (game + 1) * seats]:
            self._slots[player][self._slots[player] // seats == game] = _EMPTY

    def _claim(self, member: int) -> tuple[int, float]:
        """The member with the least has the first claim."""
        return int((self._slots[member] != _EMPTY).sum()), self._played[member]

    def _has_room(self, player: int) -> bool:
        return _EMPTY in self._slots[player]

    def _any_of(self, players: range, avoided: list[int]) -> int:
        free = list(filter(self._has_room, players))
        choices = [player for player in free if player not in avoided] or free
        return choices[self._rng.integers(len(choices))]

    def _shaping_terms(self, step: Step) -> dict[str, np.ndarray]:
        """For each reward weight, the env's number for each slot and the spare one. A missing number counts as 0."""
        keys = self._players[0].reward_weights
        given = self._env.scalars() if keys else {}
        found = {key: given[f"info/{key}"] for key in keys if f"info/{key}" in given}
        self.unseen = self.unseen - found.keys()
        skipped = (step.step_type == FIRST) | (step.step_type == IDLE)
        return {key: np.append(np.where(skipped | np.isnan(term), 0, term), 0) for key, term in found.items()}
