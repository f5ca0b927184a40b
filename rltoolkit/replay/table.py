"""How an agent declares the replay that it needs."""

import dataclasses
from typing import ClassVar

from rltoolkit.errors import InputError
from rltoolkit.fields import Checked, param


@dataclasses.dataclass(frozen=True)
class Transitions(Checked):
    """A window at every step, which looks `length` steps ahead or to the end of the episode."""

    length: int = param(1, "The n of n-step returns.", low=1)
    stride: ClassVar[int] = 1
    burn_in: ClassVar[int] = 0


@dataclasses.dataclass(frozen=True)
class Sequences(Checked):
    """Windows inside one episode, padded where they reach past either end of it."""

    length: int = param(1, "Steps in a window, after the burn-in.", low=1)
    stride: int = param(1, "Steps between the starts of windows.", low=1)
    burn_in: int = param(0, "Earlier steps that come first in the window.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stride > self.length:
            raise InputError(
                f"Sequences of length {self.length} every {self.stride} steps would leave steps out. "
                "Make the stride at most the length."
            )


@dataclasses.dataclass(frozen=True)
class Episodes(Checked):
    """One padded window for each episode."""

    length: int = param(1000, "Steps in the longest episode allowed.", low=1)
    burn_in: ClassVar[int] = 0

    @property
    def stride(self) -> int:
        return self.length


@dataclasses.dataclass(frozen=True)
class Unrolls(Checked):
    """Back-to-back windows that run across episode ends, for on-policy agents.

    All of an actor's slots are cut together, as soon as one is full, so that one policy makes a whole batch.
    The move from a LAST row to the next FIRST row takes a place in the window, and is masked.
    """

    length: int = param(1, "Steps in a window.", low=1)
    burn_in: ClassVar[int] = 0

    @property
    def stride(self) -> int:
        return self.length


Windows = Transitions | Sequences | Episodes | Unrolls


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Draws every window equally often, with replacement."""


@dataclasses.dataclass(frozen=True)
class Prioritized(Checked):
    """Draws windows in proportion to priority ** exponent (Schaul et al., 2016)."""

    exponent: float = param(0.6, "0 is uniform; 1 is proportional.", low=0)
    from_actor: bool = param(
        False, "New windows get the agent's `priorities`, rather than the largest priority seen so far."
    )


@dataclasses.dataclass(frozen=True)
class Queue(Checked):
    """Gives out each window once, oldest first."""

    max_lag: int = param(0, "Steps made more than this many updates ago are masked. 0 is synchronous.", low=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table(Checked):
    """What replay holds, how it is drawn from, and how learning keeps pace with acting.

    Sizes count windows. A queue needs only its batch size: pacing bounds its length.
    """

    windows: Windows = dataclasses.field(default_factory=Transitions)
    sampler: Uniform | Prioritized | Queue = dataclasses.field(default_factory=Uniform)
    batch_size: int | None = param(None, "Windows in an update. None: one from each env slot of the run.", low=1)
    capacity: int = param(100_000, "The oldest window is evicted beyond this.", low=1)
    min_size: int = param(0, "Windows inserted before learning starts.", low=0)
    samples_per_insert: float = param(1.0, "Windows sampled for each one inserted.", above=0)
    updates_per_step: int = param(1, "Updates in one compiled call, between publications of the policy.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.windows, Windows):
            raise InputError(
                "Table.windows must be Transitions(...), Sequences(...), Episodes(...) or Unrolls(...), "
                f"but it is {self.windows!r}."
            )
        if not isinstance(self.sampler, Uniform | Prioritized | Queue):
            raise InputError(f"Table.sampler must be Uniform(), Prioritized() or Queue(), but it is {self.sampler!r}.")
        if self.min_size > self.capacity:
            raise InputError(
                f"Learning would wait for {self.min_size:,} windows, but replay holds only {self.capacity:,}. "
                "Lower min_replay_size or raise max_replay_size."
            )
        if self.is_queue and (self.min_size, self.samples_per_insert, self.updates_per_step) != (0, 1, 1):
            raise InputError(
                "A queue gives out each window once, as it arrives. "
                "Leave min_size, samples_per_insert and updates_per_step unset."
            )

    @property
    def is_queue(self) -> bool:
        return isinstance(self.sampler, Queue)
