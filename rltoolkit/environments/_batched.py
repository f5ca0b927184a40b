"""The one form of environment that the toolkit steps."""

import abc

from rltoolkit.specs import EnvironmentSpec, Step, Tree


class BatchedEnvironment(abc.ABC):
    """A fixed number of env slots that step together.

    Each slot follows dm_env: FIRST, any number of MID, LAST, and then FIRST again without being asked. A slot
    may report IDLE at any point. Its last action then stays pending, and further ones are ignored until it
    reports again. Every call returns new arrays.
    """

    spec: EnvironmentSpec
    num_envs: int

    @abc.abstractmethod
    def reset(self) -> Step:
        """Starts an episode in every slot."""

    @abc.abstractmethod
    def step(self, action: Tree) -> Step:
        """Takes one action, with leaves [num_envs, ...], for each slot."""

    def close(self) -> None:  # noqa: B027 - optional
        """Frees the simulators."""
