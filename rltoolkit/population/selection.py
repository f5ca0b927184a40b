"""Ranks the members each period, and decides who copies whom."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rltoolkit.errors import InputError, suggest
from rltoolkit.nodes.messages import ActorReport, EpisodeReport
from rltoolkit.nodes.plan import Plan
from rltoolkit.population import ranges
from rltoolkit.population.rules import RATING, RETURN
from rltoolkit.population.standings import Standing, from_episodes, from_matches
from rltoolkit.run_folder.counters import Counters, PlayerCounters
from rltoolkit.seeding import seeds

_RECENT = 100  # a member is scored on at most this many of its latest episodes
_ENOUGH = 5  # fewer episodes than this are carried into the next period
_DIVERGED = 3  # updates in a row that were not finite


class Copy(NamedTuple):
    """An order for the learner."""

    player: int
    donor: int
    values: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Decision:
    """A line of population.jsonl."""

    period: int
    actor_steps: int
    member: int
    decision: str  # start, kept or copied
    donor: int | None
    score: float | None
    reason: str
    hyperparameters: dict[str, float]


def _has_diverged(member: PlayerCounters) -> bool:
    return member.skipped_in_a_row >= _DIVERGED or member.skips_too_many


class Selection:
    """All its state is in the counters, so a checkpoint holds it."""

    def __init__(self, plan: Plan, counters: Counters, notify: Callable[[str], None]) -> None:
        self._rules, self._settings, self._counters = plan.rules, plan.settings, counters
        self._players, self._members = counters.players, counters.players[: plan.rules.members]
        self._seats, self._notify, self._tied = plan.seats, notify, False
        self._unscored = 0  # episodes in a row that lacked the objective
        for player in self._players:  # a reward weight that is not tuned follows the config, on a resume too
            player.values = plan.rules.values | {k: v for k, v in player.values.items() if k in plan.rules.ranges}

    def start(self) -> list[Decision]:
        """Gives member 0 the config's values, and spreads the others over the ranges."""
        rules = self._rules
        others = ranges.spread(rules.ranges, rules.members - 1, self._rng())
        for player, own in zip(self._players, [{}, *others, *[{}] * rules.frozen], strict=True):
            player.values = rules.values | own
        self._forget_results()
        reasons = ["the config's values", *["spread over the ranges"] * len(others)]
        return [self._decision(member, "start", reason) for member, reason in enumerate(reasons)]

    def add(self, report: ActorReport) -> None:
        """Counts the results of episodes and games that the players' present lineages played from the start."""
        if self._rules.members == 1:
            return
        if self._rules.objective == RATING:
            pairs = (pair for game in report.games for pair in itertools.permutations(filter(self._counts, game), 2))
            for one, other in pairs:
                if one.player != other.player:
                    lead = one.episode_return - other.episode_return
                    self._counters.wins[one.player][other.player] += 0.5 if lead == 0 else float(lead > 0)
            return
        for episode in filter(self._counts, report.episodes):
            if (score := self._score(episode)) is not None:
                member = self._players[episode.player]
                member.results = [*member.results[1 - _RECENT :], score]

    @property
    def is_due(self) -> bool:
        """The last half period has no selection, so that a mutation has time to show what it is worth."""
        steps, period = self._counters.actor_steps, self._rules.period
        crossed = steps // period > self._counters.selected_at // period
        room = not self._counters.selections or self._settings.max_num_actor_steps - steps >= period / 2
        return self._rules.players > 1 and crossed and room and steps < self._settings.max_num_actor_steps

    @property
    def is_current(self) -> bool:
        """Whether the ranking takes in every step so far."""
        return self._rules.members == 1 or self._counters.selected_at == self._counters.actor_steps

    def select(self, final: bool) -> tuple[list[Decision], list[Copy]]:
        """Ends a period. The final one only ranks."""
        counters, rules = self._counters, self._rules
        counters.selections, counters.selected_at = counters.selections + 1, counters.actor_steps
        rng, ranked = self._rng(), self._rank()
        counters.best_member = next(iter(ranked), counters.best_member)
        count = min(len(ranked) // 2, math.ceil(rules.fraction * len(ranked) - 1e-9))
        top, bottom = list(ranked)[: max(1, count)], list(ranked)[len(ranked) - count :]
        decisions, copies = [], []
        for member, own in enumerate(self._members):
            donors, reason = (
                [],
                f"rank {list(ranked).index(member) + 1}" if member in ranked else "it has no result yet",
            )
            if _has_diverged(own):
                donors, reason = top if rules.fraction else [], "its updates are not finite"
            elif member in bottom and not final:
                donors = [other for other in top if ranked[member].is_clearly_below(ranked[other], len(ranked))]
                reason = "it is clearly behind" if donors else "the gap to the top is within the noise"
            donor = int(rng.choice(donors)) if donors and not final else None
            if donor is not None:
                own.values = ranges.mutate(self._players[donor].values, rules.ranges, rng)
                copies.append(Copy(member, donor, own.values))
            decisions.append(self._decision(member, "kept" if donor is None else "copied", reason, donor))
        counters.copies += len(copies)
        self._forget_results()
        return decisions, copies if final else copies + self._freeze(rng)

    def copied(self, player: int, version: int) -> None:
        """The learner has made a copy. Nothing that the player did before says anything of it now."""
        own = self._players[player]
        own.version = own.copied_at = version
        own.results, own.standing = [], None
        own.skipped_in_a_row, own.recent_updates, own.recent_skipped, own.recurring_skips = 0, 0.0, 0.0, 0.0

    def _rank(self) -> dict[int, Standing]:
        """Best first. A member with no new episode keeps its standing, unless others have new ratings."""
        rated = self._rules.objective == RATING
        if rated:
            standings = from_matches(self._counters.wins)
        else:
            standings = from_episodes([member.results for member in self._members])
        known = {}
        for index, (member, standing) in enumerate(zip(self._members, standings, strict=False)):
            member.standing = standing if rated and any(standings) else standing or member.standing
            if member.standing and not _has_diverged(member):
                known[index] = Standing(*member.standing)
        if self._seats > 1 and len(known) > 1 and not self._tied and np.ptp([s.score for s in known.values()]) < 1e-9:
            self._tied = True
            self._notify(
                f"Every member has the same {self._rules.objective}, so none can be selected yet. If that lasts, "
                "leave opponents and objective unset: the defaults tell members apart in any kind of game."
            )
        return dict(sorted(known.items(), key=lambda item: -item[1].score))

    def _freeze(self, rng: np.random.Generator) -> list[Copy]:
        """One frozen player is always the latest best member. The others are a uniform sample of all so far."""
        rules, best, earlier = self._rules, self._counters.best_member, self._counters.selections - 1
        places = [0, 1 + (earlier if earlier < rules.frozen - 1 else int(rng.integers(earlier + 1)))]
        return [Copy(rules.members + at, best, self._players[best].values) for at in places if at < rules.frozen]

    def _counts(self, episode: EpisodeReport) -> bool:
        return episode.version >= self._players[episode.player].copied_at

    def _score(self, episode: EpisodeReport) -> float | None:
        objective = self._rules.objective
        score = episode.episode_return if objective == RETURN else episode.scalars.get(objective)
        self._unscored = 0 if score is not None else self._unscored + 1
        if self._unscored >= 20 and not self._has_results():
            raise InputError(
                f"The objective is {objective!r}, but the last {self._unscored} episodes ended without that number. "
                + suggest(objective, [RETURN, *episode.scalars])
            )
        return score

    def _has_results(self) -> bool:
        return any(member.results or member.standing for member in self._members)

    def _forget_results(self) -> None:
        for member in self._members:
            member.results = member.results if len(member.results) < _ENOUGH else []
        if self._rules.objective == RATING:
            self._counters.wins = [[0.0] * self._rules.players for _ in self._players]

    def _decision(self, member: int, decision: str, reason: str, donor: int | None = None) -> Decision:
        counters, own = self._counters, self._players[member]
        score = own.standing[0] if own.standing else None
        return Decision(counters.selections, counters.actor_steps, member, decision, donor, score, reason, own.values)

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(seeds(self._settings.seed, "selection", self._counters.selections, 1))
