"""The envs that every toolkit steps. They count from outside, in a file that the harness reads."""

import fcntl
import mmap
import os

import gymnasium
import numpy as np

EPISODES_KEPT = 100
# The file is an array of 64-bit counters. These are the places in it.
UPDATES, STEPS_AT_UPDATE, EPISODES, _TAKEN, _FIRST_RETURN = range(5)
RETURNS = slice(_FIRST_RETURN, _FIRST_RETURN + EPISODES_KEPT)  # a ring
SLOTS = 1024
STEPS = slice(RETURNS.stop, SLOTS)  # one for each env, so that processes do not race


def counters(path: str | None = None) -> memoryview:
    with open(path or os.environ["BENCHMARK_COUNTERS"], "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 8 * SLOTS)).cast("q")


def take_slot(counts: memoryview) -> int:
    """The place of a new step counter, which no other env uses."""
    with open(os.environ["BENCHMARK_COUNTERS"]) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        counts[_TAKEN] += 1
        return STEPS.start + counts[_TAKEN] - 1


def count_updates(counts: memoryview, total: int) -> None:
    counts[UPDATES] = total
    counts[STEPS_AT_UPDATE] = sum(counts[STEPS])


class Counted(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._counts = counters()
        self._slot = take_slot(self._counts)

    def step(self, action):
        self._counts[self._slot] += 1
        return self.env.step(action)


class Scored(Counted):
    """Also keeps the latest lengths of episodes, which are CartPole's returns. All its envs share a process."""

    _started = 0

    def step(self, action):
        result, counts = super().step(action), self._counts
        if result[2] or result[3]:
            counts[RETURNS.start + counts[EPISODES] % EPISODES_KEPT] = counts[self._slot] - self._started
            counts[EPISODES] += 1
            self._started = counts[self._slot]
        return result


class Pong(gymnasium.Env):
    """ale-py's own preprocessing, in C++: four grey 84×84 frames, with a frame skip of 4."""

    def __init__(self) -> None:
        from ale_py.vector_env import AtariVectorEnv

        self._env = AtariVectorEnv("pong", 1, num_threads=1, noop_max=0, use_fire_reset=False)
        self.observation_space, self.action_space = self._env.single_observation_space, self._env.single_action_space

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed)[0][0], {}

    def step(self, action):
        observation, reward, terminated, truncated, _ = self._env.step(np.reshape(action, 1))
        return observation[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


def bare(name: str) -> gymnasium.Env:
    if name == "doom_basic":
        from rltoolkit.environments import NamedEnvironment

        return NamedEnvironment(name)(seed=0)
    return Pong() if name == "Pong" else gymnasium.make(name)


def make(workload: dict) -> gymnasium.Env:
    return (Scored if workload["goal"] else Counted)(bare(workload["env"]))
