"""Lets some of an agent's hyperparameters change without a recompile."""

import copy
from typing import Any, NamedTuple

import numpy as np

from rltoolkit.core.protocol import Agent, Context, Update
from rltoolkit.replay import Batch, Table
from rltoolkit.specs import Array, EnvironmentSpec, Step, Tree


class Tuned(NamedTuple):
    """An agent's state, or its policy, with the values in force."""

    agent: Tree
    hyperparameters: dict[str, Array]


class Tunable:
    """An agent whose named hyperparameters live in its state, so they are traced, published and saved with it."""

    def __init__(self, agent: Agent, names: list[str]) -> None:
        self._agent, self._names = agent, names
        if hasattr(agent, "priorities"):
            self.priorities = self._priorities

    def networks(self, spec: EnvironmentSpec, torso: Any = None) -> Any:
        return self._agent.networks(spec, torso)

    def replay(self, spec: EnvironmentSpec) -> Table:
        return self._agent.replay(spec)

    def init(self, networks: Any, spec: EnvironmentSpec, key: Array) -> Tuned:
        values = {name: np.float32(getattr(self._agent, name)) for name in self._names}
        return Tuned(self._agent.init(networks, spec, key), values)

    def policy(self, state: Tuned) -> Tuned:
        return state._replace(agent=self._agent.policy(state.agent))

    def initial_carry(self, networks: Any, batch_size: int) -> Tree:
        return self._agent.initial_carry(networks, batch_size)

    def act(
        self, networks: Any, policy: Tuned, carry: Tree, step: Step, key: Array, context: Context, *, evaluation: bool
    ) -> tuple[Tree, Tree, Tree]:
        return self._with(policy).act(networks, policy.agent, carry, step, key, context, evaluation=evaluation)

    def update(self, networks: Any, state: Tuned, batch: Batch, key: Array, context: Context) -> Update:
        update = self._with(state).update(networks, state.agent, batch, key, context)
        return update._replace(state=state._replace(agent=update.state))

    def _priorities(self, networks: Any, policy: Tuned, batch: Batch, key: Array, context: Context) -> Array:
        return self._with(policy).priorities(networks, policy.agent, batch, key, context)

    def _with(self, tuned: Tuned) -> Any:
        agent = copy.copy(self._agent)
        for name, value in tuned.hyperparameters.items():
            object.__setattr__(agent, name, value)  # past the frozen dataclass's checks, which a tracer would fail
        return agent
