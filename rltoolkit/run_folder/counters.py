"""What carries over to a resumed run, besides arrays. A checkpoint's manifest stores these by name."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rltoolkit.run_folder.checkpoints import Checkpoint


@dataclasses.dataclass
class PlayerCounters:
    """Of one policy: a member, or a frozen past version."""

    version: int = 0
    learner_steps: int = 0
    skipped_updates: int = 0
    skipped_in_a_row: int = 0
    recent_updates: float = 0.0  # a count in which older updates weigh less
    recent_skipped: float = 0.0  # the part of that count that was not finite
    recurring_skips: float = 0.0  # the same, with a longer memory
    steps_behind: float = 0.0  # env steps of the run that its learner has yet to learn from
    max_priority: float = 1.0
    debt: float = 0.0
    copied_at: int = 0  # the version that it got when it last copied another
    values: dict[str, float] = dataclasses.field(default_factory=dict)  # tuned hyperparameters and reward weights
    results: list[float] = dataclasses.field(default_factory=list)  # of its episodes in this period
    standing: Sequence[Any] | None = None


@dataclasses.dataclass
class Counters:
    actor_steps: int = 0
    episodes: int = 0
    policy_lag_max: int = 0
    seconds: float = 0.0  # of training, over all launches
    evaluated_at: int = 0
    eval_mode: str | None = None  # how a stochastic policy played best in the latest evaluation
    unseen_terms: list[str] = dataclasses.field(default_factory=list)  # reward weights' keys that no env has given
    metrics_bytes: int = 0
    recent_returns: list[float] = dataclasses.field(default_factory=list)
    incarnations: dict[str, int] = dataclasses.field(default_factory=dict)  # times that each node has started
    players: list[PlayerCounters] = dataclasses.field(default_factory=list)

    best_member: int = 0
    selections: int = 0
    copies: int = 0
    selected_at: int = 0
    population_bytes: int = 0
    wins: list[list[float]] = dataclasses.field(default_factory=list)  # of each player over each, in this period

    @classmethod
    def of(cls, checkpoint: Checkpoint | None, players: int = 1) -> "Counters":
        saved = checkpoint.counters if checkpoint else {"players": [{}] * players}
        own = [PlayerCounters(**_fields_of(PlayerCounters, each)) for each in saved["players"]]
        return dataclasses.replace(cls(**_fields_of(cls, saved)), players=own)


def _fields_of(cls: type, saved: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: saved[field.name] for field in dataclasses.fields(cls) if field.name in saved}
