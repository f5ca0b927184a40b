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


class Fold(pettingzoo.AECEnv):
    """The first player can only fold, and pays 1 to the second, who never moves."""

    possible_agents = ("folder", "winner")

    def observation_space(self, agent):
        masks = gymnasium.spaces.Box(0, 1, (2,), np.int8)
        return gymnasium.spaces.Dict({"action_mask": masks, "observation": gymnasium.spaces.Discrete(2)})

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def observe(self, agent):
        mask = np.full(2, not self.terminations[agent], np.int8)
        return {"action_mask": mask, "observation": self.possible_agents.index(agent)}

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "folder"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        assert self.agent_selection == "folder"
        self.rewards, self.terminations = {"folder": -1, "winner": 1}, dict.fromkeys(self.agents, True)
        return self._accumulate_rewards()


class Lingering(HigherWins):
    """`a` dies in step 1, and `b` in step 3. Neither is removed from `agents`. Each step alive pays 1."""

    def __init__(self, repeats_flag=True, pays_the_dead=False):
        self.repeats_flag, self.pays_the_dead = repeats_flag, pays_the_dead

    def reset(self, seed=None, options=None):
        self.clock = 0
        return super().reset()

    def step(self, actions):
        self.clock += 1
        deaths = {"a": 1, "b": 3}
        flags = {agent: self.clock >= at if self.repeats_flag else self.clock == at for agent, at in deaths.items()}
        rewards = {agent: float(self.clock <= at or self.pays_the_dead) for agent, at in deaths.items()}
        return dict.fromkeys(deaths, np.zeros(1, np.float32)), rewards, flags, dict.fromkeys(deaths, False), {}
