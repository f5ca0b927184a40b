"""The one rule that paces acting and learning in every topology."""

import dataclasses


@dataclasses.dataclass
class Pacing:
    """Holds sampling at `samples_per_insert` times inserting.

    `slack >= batch`, so whatever the debt is, one side can move.
    """

    samples_per_insert: float
    min_size: int
    batch: int  # windows that one learner step samples
    slack: float
    inserted: int = 0
    sampled: float = 0

    def __post_init__(self) -> None:
        if self.slack < self.batch:
            raise ValueError(f"A slack of {self.slack} below the batch of {self.batch} could deadlock.")

    @property
    def debt(self) -> float:
        """Samples that the learner owes."""
        return self.samples_per_insert * (self.inserted - self.min_size) - self.sampled

    def can_learn(self) -> bool:
        return self.debt >= self.batch

    def can_act(self, promised: int = 0) -> bool:
        """`promised` counts the windows that other actors are still making."""
        return self.debt + self.samples_per_insert * promised < self.slack

    def resume(self, size: int, debt: float) -> None:
        """Carries on from a table of `size` windows. Too small a table is refilled first."""
        self.inserted, self.sampled = size, 0
        self.sampled = max(0, self.debt - max(debt, 0))
