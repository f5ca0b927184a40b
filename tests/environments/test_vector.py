import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rltoolkit import InputError
from rltoolkit.environments import to_batched
from rltoolkit.environments.serial import SerialBatch
from rltoolkit.replay import Sequences, Transitions, Unrolls
from rltoolkit.specs import FIRST, IDLE, LAST, MID
from tests.scripted import Counter, CounterActor, record

MAKERS = [
    functools.partial(Counter, 3, label=0, in_place=True),
    functools.partial(Counter, 5, terminated=False, truncated=True, label=1, in_place=True),
]


def batched(mode, makers=MAKERS, **options):
    if mode == "serial":
        return SerialBatch([make() for make in makers], [None] * len(makers), **options)
    return to_batched(SyncVectorEnv(makers, copy=False, autoreset_mode=mode), **options)


def plain_loop(env, num_episodes):
    """Each timestep, as (step type, reward, discount, observation), by the book and with no toolkit code."""
    timesteps = []
    for _ in range(num_episodes):
        observation, done = env.reset()[0], False
        timesteps.append((FIRST, 0, 1, observation.tolist()))
        while not done:
            observation, reward, terminated, truncated, _ = env.step(int(10 * observation[1] + observation[2]))
            done = terminated or truncated
            timesteps.append((LAST if done else MID, reward, 1 - terminated, observation.tolist()))
    return timesteps


def timesteps(step, *index):
    return list(zip(*[field[index].tolist() for field in step], strict=True))


every_mode = pytest.mark.parametrize("mode", ["serial", *AutoresetMode])


@every_mode
def test_each_slot_reports_the_timesteps_of_a_plain_loop(mode):
    env, actor = batched(mode), CounterActor()
    steps = [env.reset()]
    for _ in range(50):
        action = actor.decide(steps[-1]).env_action
        steps.append(env.step(np.where(steps[-1].step_type <= MID, action, 99)))  # the others must be ignored
    for slot, make in enumerate(MAKERS):  # read only now: no step may share memory with a later one
        found = [row for step in steps if (row := timesteps(step, slice(None))[slot])[0] != IDLE]
        expected = plain_loop(make(), 6)
        assert found[: len(expected)] == expected


@every_mode
@pytest.mark.parametrize("windows", [Transitions(2), Sequences(4, 2)])
def test_windows_and_episodes_are_those_of_each_env_alone(mode, windows):
    def rows(batch, label):
        own = np.flatnonzero(batch.step.observation[0, :, 0] == label)
        return [(timesteps(batch.step, slice(None), n), batch.action[:, n].tolist()) for n in own]

    together, episodes = record(batched(mode), windows, num_steps=50)
    for slot, make in enumerate(MAKERS):
        alone, own_episodes = record(make(), windows, num_episodes=4)
        expected = rows(alone, slot)
        assert rows(together, slot)[: len(expected)] == expected
        assert [episode[1:] for episode in episodes if episode.slot == slot][:4] == [e[1:] for e in own_episodes]
    assert {episode[1:] for episode in episodes} == {(7, 3), (31, 5)}


@every_mode
def test_unrolls_hold_each_env_step_once(mode):
    """A normaliser counts the unmasked steps, so it sees what a plain loop would."""
    batch, _ = record(batched(mode), Unrolls(4), num_steps=60)
    for slot, make in enumerate(MAKERS):
        own = np.s_[:, slot::2]
        found = batch.step.observation[1:][own].swapaxes(0, 1)[batch.mask[own].T].tolist()
        expected = [row[3] for row in plain_loop(make(), 4) if row[0] != FIRST]
        assert found[: len(expected)] == expected


@every_mode
def test_a_reset_in_mid_episode_starts_afresh(mode):
    env = batched(mode)
    env.reset()
    for _ in range(3):
        step = env.step(np.zeros(2, int))
    assert step.step_type.tolist() == [LAST, MID]
    assert env.reset().step_type.tolist() == [FIRST, FIRST]
    assert env.step(np.array([4, 5])).observation[:, 2:].tolist() == [[1, 4], [1, 5]]


class Masked(Counter):
    """At step t, only action t is legal."""

    def __init__(self, length, masks_the_end, convert):
        super().__init__(length)
        self.masks_the_end, self.convert = masks_the_end, convert

    def info(self):
        given = self.t < self.length or self.masks_the_end
        return {"action_mask": self.convert(np.arange(100) == self.t)} if given else {}

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()


@every_mode
@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist])
def test_a_mask_in_info_stays_with_its_observation(mode, convert):
    makers = [lambda: Masked(2, True, convert), lambda: Masked(3, False, convert)]
    env = batched(mode, makers, find_mask=True)
    step, reported = env.reset(), set()
    assert step.observation["observation"][:, 1].tolist() == [0, 0]  # looking for the mask cost no episode
    for _ in range(12):
        for slot in np.flatnonzero(step.step_type != IDLE):
            t, legal = step.observation["observation"][slot, 2], np.flatnonzero(step.observation["action_mask"][slot])
            assert legal.tolist() == (list(range(100)) if (slot, t) == (1, 3) else [t])
            reported.add((slot, t))
        step = env.step(np.zeros(2, int))
    assert len(reported) == 3 + 4


def test_a_vector_env_that_hides_its_autoreset_mode_is_refused():
    env = gymnasium.vector.SyncVectorEnv(MAKERS)
    env.metadata = {}
    with pytest.raises(InputError, match="autoreset_mode"):
        to_batched(env)
