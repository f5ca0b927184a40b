"""The one rule that paces acting and learning in every topology."""

import dataclasses


@dataclasses.dataclass
class Pacing:
    """Keeps the windows sampled at `samples_per_insert` times the windows inserted.

    The *debt* is how far sampling is behind. The learner may work while the debt is at least one batch, and the
    actors while it is below the slack. The slack is never less than a batch, so one side can always work.
    """

    samples_per_insert: float
    min_size: int  # windows inserted before any debt builds up
    batch: int  # windows that one learner step samples
    slack: float  # the debt at which actors wait
    inserted: int = 0  # windows so far
    sampled: float = 0  # windows so far

    def __post_init__(self) -> None:
        if self.slack < self.batch:
            raise ValueError(f"A slack of {self.slack} below the batch of {self.batch} could deadlock.")

    @property
    def debt(self) -> float:
        """How many more windows the learner should have sampled by now."""
        return self.samples_per_insert * (self.inserted - self.min_size) - self.sampled

    def can_learn(self) -> bool:
        return self.debt >= self.batch

    def can_act(self, promised: int = 0) -> bool:
        """`promised` counts the windows that other actors are still making."""
        return self.debt + self.samples_per_insert * promised < self.slack

    def resume(self, size: int, debt: float) -> None:
        """Carries on with this debt, from a table of `size` windows. One below `min_size` is refilled first."""
        self.inserted, self.sampled = size, 0
        self.sampled = max(0, self.debt - max(debt, 0))
