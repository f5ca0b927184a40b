"""What an agent is."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from rltoolkit.replay import Batch, Table
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree


class Context(NamedTuple):
    """Where the run stands, for schedules and for exploration that differs between actors."""

    env_steps: Array  # [] float32, over all actors. In `update`: those that the learner has caught up with
    progress: Array  # [] float32, env_steps as a fraction of the run
    rank: Array = 0.0  # [B] float32 in `act`: each slot's place in [0, 1] among all the run's slots


class Update(NamedTuple):
    """The result of learning from one batch."""

    state: Any
    metrics: Mapping[str, Array]  # scalars
    priorities: Array | None = None  # [N], for prioritised replay
    gradient_steps: int = 1  # a Python int


@runtime_checkable
class Agent(Protocol):
    """A frozen dataclass of hyperparameters, with pure functions.

    An agent sees frames already stacked, discrete actions that count from 0, and bounded continuous actions
    in [-1, 1]. All its methods but `networks` and `replay` are traced by JAX.

    These members are optional:
        `priorities(networks, policy, batch, key, context)` gives [N] priorities for new windows. An agent whose
            sampler is `Prioritized(from_actor=True)` needs it.
        `sized_for(num_slots)` returns the agent to train when the run has this many env slots.
        `greedy_evaluation` is a field that `act` follows. If it is None, the policy is evaluated with both values.
        `default_num_envs` is how many envs it learns well from, for a run that leaves `num_envs` unset. Default: 1.
        `exploration_settings` names the hyperparameters that a population tunes only when asked to.
    """

    def networks(self, spec: EnvironmentSpec, torso: Any = None) -> Any:
        """The default networks, on the user's `Torso` if there is one. Refuses a spec that it cannot serve."""

    def replay(self, spec: EnvironmentSpec) -> Table:
        """The replay that it learns from."""

    def init(self, networks: Any, spec: EnvironmentSpec, key: Array) -> Any:
        """All that learning changes: a tree of arrays, which is what a checkpoint holds."""

    def policy(self, state: Any) -> Tree:
        """The part of the state that acting needs, normalisers included."""

    def initial_carry(self, networks: Any, batch_size: int) -> Tree:
        """Each slot's memory [B, ...] at the start of an episode, or `()`."""

    def act(
        self,
        networks: Any,
        policy: Tree,
        carry: Tree,
        step: Step,
        key: Array,
        context: Context,
        *,
        evaluation: bool,
    ) -> tuple[Tree, Tree, Tree]:
        """The actions [B, ...], the next carry, and extras [B, ...] to store beside the actions."""

    def update(self, networks: Any, state: Any, batch: Batch, key: Array, context: Context) -> Update:
        """Learns from one batch."""
