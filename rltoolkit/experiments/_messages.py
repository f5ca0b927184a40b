"""What nodes tell the coordinator, and what it answers."""

from typing import NamedTuple

from rltoolkit.experiments._checkpoints import Arrays


class Turn(NamedTuple):
    """Leave to work, with where the run stands."""

    env_steps: int
    progress: float
    version: int  # the newest policy
    max_priority: float
    budget: int = 0  # for an actor: the most env steps to take


class ActorReport(NamedTuple):
    steps: int
    inserted: int
    version: int  # that it acted with
    returns: list[float]
    lengths: list[int]
    seconds: dict[str, float]


class LearnerCounts(NamedTuple):
    version: int
    learner_steps: int
    skipped_updates: int


class LearnerReport(NamedTuple):
    counts: LearnerCounts
    metrics: dict[str, float]
    lag: int
    max_priority: float
    seconds: dict[str, float]


class LearnerSnapshot(NamedTuple):
    counts: LearnerCounts
    state: Arrays
    policy: Arrays


class EvaluatorReport(NamedTuple):
    turn: Turn
    returns: list[float]
    lengths: list[int]
    cut_off: int  # episodes that reached eval_max_steps
    policy: Arrays
