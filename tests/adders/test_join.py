import pytest

from rltoolkit import EnvironmentLoop, TimestepError, adders, environments, replay
from tests import toy


def make_loop(episode_length, windows):
    """A loop that fills one table for each of these windows, and the tables."""
    env = environments.to_batched(toy.Env(length=episode_length))
    formats = [replay.RowFormat(env.spec, each) for each in windows]
    tables = [replay.EmbeddedReplay(replay.Table(windows=each.windows), each.schema) for each in formats]
    joined = adders.join(adders.Adder(each, table.writer()) for each, table in zip(formats, tables, strict=True))
    return EnvironmentLoop(env, lambda observation: 0, joined), tables


def test_each_table_gets_every_step_in_its_own_windows():
    loop, tables = make_loop(6, [replay.Transitions(2), replay.Episodes(6), replay.Sequences(4, stride=3)])
    loop.run(num_episodes=2)
    assert [table.size() for table in tables] == [12, 2, 4]


def test_a_step_that_one_adder_refuses_reaches_no_table():
    loop, tables = make_loop(6, [replay.Transitions(1), replay.Episodes(4)])
    with pytest.raises(TimestepError, match="longer than the 4 steps"):
        loop.run(num_episodes=1)
    assert [table.size() for table in tables] == [3, 0]
