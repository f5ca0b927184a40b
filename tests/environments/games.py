"""PettingZoo games with known answers."""

import gymnasium
import numpy as np
import pettingzoo


class Relay(pettingzoo.ParallelEnv):
    """`early` terminates after 2 steps, `late` joins after 1, and the game is truncated after 4.

    An agent sees the clock, and is paid ten times the clock plus its action.
    """

    possible_agents = ("steady", "early", "late")

    def observation_space(self, agent):
        return gymnasium.spaces.Box(0, 9, (1,), np.float32)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.clock = ["steady", "early"], 0
        return {agent: np.zeros(1, np.float32) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.clock += 1
        told = self.agents + ["late"] * (self.clock == 1)
        terminated = {agent: agent == "early" and self.clock == 2 for agent in told}
        self.agents = [agent for agent in told if not terminated[agent] and self.clock < 4]
        return (
            {agent: np.full(1, self.clock, np.float32) for agent in told},
            {agent: 10 * self.clock + action for agent, action in actions.items()},
            terminated,
            dict.fromkeys(told, self.clock == 4),
            {agent: {"clock": self.clock} for agent in told},
        )


class HigherWins(pettingzoo.ParallelEnv):
    """One move each. The higher action gets 1, and the lower -1."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return gymnasium.spaces.Box(0, 1, (1,), np.float32)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(100)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        lead, self.agents = float(np.sign(actions["a"] - actions["b"])), []
        seen = dict.fromkeys(actions, np.zeros(1, np.float32))
        return seen, {"a": lead, "b": -lead}, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}
