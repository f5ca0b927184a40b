"""Environments whose every number is known in advance, and a way to see all that reaches replay."""

import dm_env
import gymnasium
import numpy as np
import tree

from rltoolkit.adders import Adder
from rltoolkit.environment_loop import Choice, EnvironmentLoop
from rltoolkit.environments import to_batched
from rltoolkit.replay import EmbeddedReplay, Queue, RowFormat, Table


class Counter(gymnasium.Env):
    """Observes [label, episode, step, the action before], and pays 1, 2, 4, ... times growth ** episode.

    With `in_place`, it returns one array again and again.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Discrete(100)

    def __init__(self, length=3, terminated=True, truncated=False, label=0, in_place=False, growth=1):
        self.length, self.ending, self.label, self.growth = length, (terminated, truncated), label, growth
        self.buffer = np.zeros(4, np.float32) if in_place else None
        self.episode, self.seeds, self.closed = -1, [], False

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(-1), {}

    def step(self, action):
        assert self.t < self.length, "stepped after the end of the episode"
        self.t += 1
        ending = self.ending if self.t == self.length else (False, False)
        return self.observe(action), 2.0 ** (self.t - 1) * self.growth**self.episode, *ending, {}

    def observe(self, action):
        observation = np.empty(4, np.float32) if self.buffer is None else self.buffer
        observation[:] = self.label, self.episode, self.t, action
        return observation

    def close(self):
        self.closed = True


class DmCounter(dm_env.Environment):
    """A `Counter` as a dm_env."""

    def __init__(self, *args, **kwargs):
        self.inner = Counter(*args, **kwargs)

    def observation_spec(self):
        return dm_env.specs.Array((4,), np.float32)

    def action_spec(self):
        return dm_env.specs.DiscreteArray(100, np.int64)

    def reset(self):
        return dm_env.restart(self.inner.reset()[0])

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.inner.step(action)
        make = dm_env.termination if terminated else dm_env.truncation if truncated else dm_env.transition
        return make(reward, observation)


class Fixed(gymnasium.Env):
    """Has the given spaces, observes samples of them, and insists that actions lie in theirs."""

    def __init__(self, observation_space, action_space, reward=1.0):
        self.observation_space, self.action_space, self.reward = observation_space, action_space, reward
        self.observation_space.seed(0)
        self.observations, self.actions = [], []

    def reset(self, *, seed=None, options=None):
        self.observations.append(self.observation_space.sample())
        return self.observations[-1], {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.actions.append(action)
        return self.reset()[0], self.reward, False, False, {}


class CounterActor:
    """Chooses 10 * episode + step from a `Counter`'s observation, so that each action names its place."""

    def decide(self, step):
        action = (10 * step.observation[:, 1] + step.observation[:, 2]).astype(np.int64) % 100
        return Choice(action.copy(), action)


class Recorder:
    """An adder in front of a queue, from which every window can be read in order."""

    def __init__(self, spec, windows, num_envs=1, flush_every=1, extras=(), carry=()):
        self.format = RowFormat(spec, windows, extras, carry)
        self.replay = EmbeddedReplay(Table(windows=windows, sampler=Queue(), capacity=5000), self.format.schema)
        self.adder = Adder(self.format, self.replay.writer(), num_envs, flush_every)

    def drain(self):
        """All the windows, as one batch."""
        return self.format.unpack(self.replay.sample(self.replay.size()))


def record(env, windows, **until):
    """Runs `CounterActor`, and returns the windows that reach replay and the episodes."""
    env = to_batched(env)
    recorder = Recorder(env.spec, windows, env.num_envs)
    episodes = EnvironmentLoop(env, CounterActor(), recorder.adder).run(**until)
    return recorder.drain(), episodes


def assert_same(left, right):
    tree.map_structure(np.testing.assert_array_equal, left, right)
