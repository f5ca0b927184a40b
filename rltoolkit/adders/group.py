"""Gives the same timesteps to several adders, one for each of an agent's tables."""

from collections.abc import Iterable
from typing import Protocol

from rltoolkit.adders.adder import Adder
from rltoolkit.specs import Step, Tree


class Recorder(Protocol):
    """What an `EnvironmentLoop` gives its timesteps to. The methods are those of `Adder`."""

    def add_first(self, timestep: Step, /) -> None: ...

    def add(self, action: Tree, next_timestep: Step, extras: Tree, carry: Tree, /) -> None: ...

    def flush(self) -> None: ...


def join(adders: Iterable[Adder]) -> Recorder:
    """One recorder that passes every call on to these adders. A timestep that is refused reaches none of them."""
    # Adders for the same env differ only in the longest episode that they take, so the strictest goes first.
    ordered = sorted(adders, key=lambda adder: adder.longest_episode)
    return ordered[0] if len(ordered) == 1 else _Group(ordered)


class _Group:
    def __init__(self, adders: list[Adder]) -> None:
        self._adders = adders

    def add_first(self, timestep: Step) -> None:
        for adder in self._adders:
            adder.add_first(timestep)

    def add(self, action: Tree, next_timestep: Step, extras: Tree = (), carry: Tree = ()) -> None:
        for adder in self._adders:
            adder.add(action, next_timestep, extras, carry)

    def flush(self) -> None:
        for adder in self._adders:
            adder.flush()
