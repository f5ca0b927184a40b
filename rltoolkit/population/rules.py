"""Who plays in a run, and what is tuned: read from the config, and checked before launch."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from rltoolkit.core import addon
from rltoolkit.errors import InputError, suggest
from rltoolkit.population.ranges import Range
from rltoolkit.settings import Settings

RETURN, RATING = "episode_return", "rating"
REWARD = "reward."  # before the name of a reward weight
_PAST_VERSIONS, _PERIODS = 4, 20


@dataclasses.dataclass(frozen=True)
class Rules:
    """The *players* are the members, which learn, and after them the frozen past versions, which do not.

    An ordinary run has one member.
    """

    members: int
    frozen: int
    opponents: str
    objective: str
    period: int
    fraction: float
    values: dict[str, float]  # member 0's reward weights and tuned hyperparameters
    ranges: dict[str, Range]

    @property
    def players(self) -> int:
        return self.members + self.frozen

    @property
    def tuned(self) -> list[str]:
        """The agent's own hyperparameters."""
        return [name for name in self.ranges if not name.startswith(REWARD)]

    def lanes(self, player: int, games: int, seats: int) -> int:
        """The most slots that a player holds at once, in an actor with this many games."""
        if self.opponents == "self":
            return math.ceil(games / self.members) * seats
        # A spare lane lets a game that starts be given other players than the game before it had.
        if self.opponents == "members":
            return min(games * math.ceil(seats / self.members), math.ceil(games * seats / self.members) + 1)
        if self.opponents == "mixed":
            return math.ceil(games * seats / self.members) + 1
        if player < self.members:
            return math.ceil(games / self.members)
        return math.ceil(games * (seats - 1) / self.frozen) + 1


def reward_weights(values: Mapping[str, float]) -> dict[str, float]:
    """By their key in the env's `info`."""
    return {name.removeprefix(REWARD): value for name, value in values.items() if name.startswith(REWARD)}


def read(settings: Settings, agent: Any, seats: int) -> Rules:
    members, opponents, steps = settings.population, _opponents(settings, seats), settings.max_num_actor_steps
    if opponents != "self" and seats == 1:
        raise InputError(f"opponents={opponents} needs a multi-agent env, but this env has one agent. Leave it unset.")
    if opponents in ("mixed", "members") and members == 1:
        raise InputError(f"opponents={opponents} needs a population of at least 2. With one member, use self or past.")
    if members == 1 and (settings.tune or settings.objective):
        raise InputError("tune and objective need a population. Set population to 2 or more.")
    if (settings.population_period or 0) >= steps:
        raise InputError(
            f"population_period is {settings.population_period:,} steps, so a run of {steps:,} would end before its "
            "first selection. Lower it, or leave it unset. Both count the steps of all members together."
        )
    weights = dict(map(_weight, settings.reward_weights))
    ranges = _ranges(settings.tune, agent, weights) if members > 1 else {}
    return Rules(
        members=members,
        frozen=_PAST_VERSIONS * (opponents == "past"),
        opponents=opponents,
        objective=_objective(settings.objective, opponents),
        period=settings.population_period or math.ceil(steps / _PERIODS),
        fraction=settings.population_fraction,
        values={name: getattr(agent, name) for name in ranges if name not in weights} | weights,
        ranges=ranges,
    )


def _opponents(settings: Settings, seats: int) -> str:
    """Members that only play themselves tie in a competitive game, and two that always meet tie in a cooperative one.

    Mixed games tell them apart in both.
    """
    return settings.opponents or ("mixed" if settings.population > 1 and seats > 1 else "self")


def _objective(chosen: str | None, opponents: str) -> str:
    objective = chosen or (RATING if opponents in ("members", "past") else RETURN)
    if objective not in (RETURN, RATING) and not objective.startswith(("info/", "episode/")):
        raise InputError(f"objective must be {RETURN}, {RATING}, info/KEY or episode/KEY, but it is {objective!r}.")
    if objective == RATING and opponents == "self":
        raise InputError("A rating needs members to meet in games. Set opponents to members or past.")
    return objective


def _weight(text: str) -> tuple[str, float]:
    key, *numbers = text.split(":")
    return REWARD + key, _numbers(numbers, 1, f"Each of reward_weights must be KEY:WEIGHT, but one is {text!r}.")[0]


def _ranges(entries: tuple[str, ...] | None, agent: Any, weights: Mapping[str, float]) -> dict[str, Range]:
    fields = addon.hyperparameters(agent)
    declared = {name: about.tune for name, about in fields.items() if about.tune and getattr(agent, name) is not None}
    ranges = {}
    # Members are ranked by their training episodes, in which exploring costs. Selection would only shrink it.
    by_default = [name for name in declared if name not in addon.exploration_settings(agent)]
    for entry in by_default if entries is None else entries:
        name, *numbers = entry.removeprefix("agent.").split(":")
        if name not in declared and name not in weights:
            raise InputError(_why_not_tunable(name, agent, [*declared, *weights]))
        if numbers or name in weights:
            allowed = Range(*_numbers(numbers, 2, f"Give the range to tune as {name}:LOW:HIGH, not as {entry!r}."))
        else:
            allowed = Range(*declared[name])
        if allowed.low >= allowed.high:
            raise InputError(f"The range {entry!r} is empty. Make LOW less than HIGH, or leave {name} out of tune.")
        for end in allowed if name in declared else ():
            addon.with_values(agent, {name: end})  # refuses a value that the agent does not allow
        ranges[name] = allowed
    return ranges


def _why_not_tunable(name: str, agent: Any, known: list[str]) -> str:
    if name.startswith(REWARD):
        return f"To tune {name}, give it a first value: reward_weights={name.removeprefix(REWARD)}:WEIGHT."
    if hasattr(agent, name):
        return f"{type(agent).__name__}.{name} cannot be tuned during a run. These can: {', '.join(known) or 'none'}."
    return f"{type(agent).__name__} has no hyperparameter {name!r} to tune. {suggest(name, known)}"


def _numbers(texts: list[str], count: int, complaint: str) -> list[float]:
    try:
        numbers = [float(text) for text in texts]
    except ValueError:
        raise InputError(complaint) from None
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise InputError(complaint)
    return numbers
