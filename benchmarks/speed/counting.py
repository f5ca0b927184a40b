"""Counts env steps from outside every toolkit, in a file that the harness reads. Peers import this too."""

import fcntl
import mmap
import os

import gymnasium

SLOTS = 1024
UPDATES, STEPS_AT_UPDATE, _TAKEN, FIRST_ENV = range(4)


def counters(path: str | None = None) -> memoryview:
    with open(path or os.environ["BENCHMARK_COUNTERS"], "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 8 * SLOTS)).cast("q")


class Counted(gymnasium.Wrapper):
    """Each env has a counter of its own, so that processes do not race."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._counters = counters()
        with open(os.environ["BENCHMARK_COUNTERS"]) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._slot = FIRST_ENV + self._counters[_TAKEN]
            self._counters[_TAKEN] += 1

    def step(self, action):
        self._counters[self._slot] += 1
        return self.env.step(action)


def make(name: str) -> gymnasium.Env:
    return Counted(gymnasium.make(name))
