"""What nodes tell the coordinator, and what it answers."""

from typing import NamedTuple

from rltoolkit.run_folder.checkpoints import Arrays


class PlayerNews(NamedTuple):
    version: int  # the newest policy
    max_priority: float
    reward_weights: dict[str, float]


class Turn(NamedTuple):
    """Leave to work, with where the run stands."""

    actor_steps: int  # for a learner: those that it has learned from, so that its schedules follow its own updates
    progress: float
    players: list[PlayerNews]
    members: int
    budget: int = 0  # for an actor: the most env steps to take
    member: int = 0  # for a learner or the evaluator: whose turn it is

    @property
    def env_steps(self) -> int:
        """One member's share of the steps, which its schedules follow."""
        return self.actor_steps // self.members


class EpisodeReport(NamedTuple):
    """A training episode."""

    player: int
    version: int  # at its start
    episode_return: float
    length: int
    scalars: dict[str, float]


class ActorReport(NamedTuple):
    steps: int
    inserted: list[int]  # for each member
    versions: list[int]  # that each member acted with
    episodes: list[EpisodeReport]  # of members
    games: list[list[EpisodeReport]]  # every seat's, where players meet
    unseen_terms: set[str]  # keys of reward weights that its envs have never given
    seconds: dict[str, float]


class LearnerCounts(NamedTuple):
    version: int
    learner_steps: int
    skipped_updates: int


class LearnerReport(NamedTuple):
    member: int
    counts: LearnerCounts
    metrics: dict[str, float]
    lag: int
    applied: list[bool]  # for each update, whether it was finite
    max_priority: float
    seconds: dict[str, float]


class LearnerSnapshot(NamedTuple):
    """Of one player."""

    counts: LearnerCounts
    state: Arrays
    policy: Arrays


class Score(NamedTuple):
    """The episodes of one evaluation."""

    returns: list[float]
    lengths: list[float]
    cut_off: int  # episodes that reached eval_max_steps


class EvaluatorReport(NamedTuple):
    turn: Turn
    scores: dict[str | None, Score]  # for each way in which the policy played
    mode: str | None  # the way to report
    policy: Arrays
