import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rltoolkit.adders import Adder
from rltoolkit.agents import n_step_transition
from rltoolkit.replay import EmbeddedReplay, Episodes, Queue, Sequences, Table, Transitions, Unrolls
from rltoolkit.specs import FIRST, IDLE, LAST, MID
from tests.adders import reference
from tests.scripted import Counter, DmCounter, record

LENGTHS = st.integers(1, 6)
KINDS = {
    "transitions": st.builds(Transitions, LENGTHS),
    "sequences": LENGTHS.flatmap(lambda n: st.builds(Sequences, st.just(n), st.integers(1, n), st.integers(0, 4))),
    "episodes": st.builds(Episodes, LENGTHS),
    "unrolls": st.builds(Unrolls, LENGTHS),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(
    data=st.data(),
    frame_stack=st.integers(1, 4),
    num_envs=st.integers(1, 4),
    flush_every=st.integers(1, 12),
    idling=st.sampled_from([0, 0.05, 0.5]),
    flushing=st.sampled_from([0, 0.2]),
    longest=st.sampled_from([1, 4, 15]),
    seed=st.integers(0, 2**16),
)
def test_windows_match_a_brute_force_reference(
    kind, data, frame_stack, num_envs, flush_every, idling, flushing, longest, seed
):
    fmt = reference.row_format(data.draw(KINDS[kind]), frame_stack)
    replay = EmbeddedReplay(Table(windows=fmt.windows, sampler=Queue(), capacity=500), fmt.schema)
    adder = Adder(fmt, replay.writer(), num_envs, flush_every)
    expected = reference.expected(fmt, *reference.play(adder, fmt, num_envs, 50, seed, idling, longest, flushing))
    assert adder.inserted == replay.size() == len(expected) > 0
    found = reference.summarize(fmt, replay.sample(replay.size()))
    assert sorted(found, key=lambda window: window[0]) == sorted(expected, key=lambda window: window[0])


def test_adders_that_share_a_writer_keep_their_own_rows():
    fmt = reference.row_format(Transitions(2))
    replay = EmbeddedReplay(Table(windows=fmt.windows, sampler=Queue()), fmt.schema)
    writer, expected = replay.writer(), []
    for seed in range(4):
        expected += reference.expected(fmt, *reference.play(Adder(fmt, writer), fmt, 1, 4, seed, longest=2))
    found = reference.summarize(fmt, replay.sample(replay.size()))
    assert collections.Counter(found) == collections.Counter(expected)


@pytest.mark.parametrize("env_class", [Counter, DmCounter])
@pytest.mark.parametrize(
    ("terminated", "truncated", "factors"),
    [(False, True, [0.125, 0.125, 0.25, 0.5]), (True, False, [0.125, 0, 0, 0]), (True, True, [0.125, 0, 0, 0])],
)
def test_three_step_returns_at_the_end_of_an_episode(env_class, terminated, truncated, factors):
    batch, _ = record(env_class(4, terminated, truncated), Transitions(3), num_episodes=1)
    transition = n_step_transition(batch, 0.5)
    assert transition.r_t.tolist() == [3, 6, 8, 8]
    assert transition.discount_t.tolist() == factors
    assert transition.o_t[:, 2].tolist() == [3, 4, 4, 4]


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(False, True, 19), (True, False, 1), (True, True, 1)])
def test_a_truncation_bootstraps_from_the_final_observation(terminated, truncated, target):
    batch, _ = record(Counter(1, terminated, truncated), Transitions(), num_episodes=2)
    transition = n_step_transition(batch, 0.9)
    value = np.where(transition.o_t[:, 2] == 1, 20, 100)  # a reset observation is worth 100
    np.testing.assert_allclose(transition.r_t + transition.discount_t * value, [target, target], rtol=1e-6)


@pytest.mark.parametrize("windows", [Transitions(5), Sequences(5, 1, 2), Episodes(5)])
def test_no_window_sees_the_next_episode(windows):
    batch, _ = record(Counter(2, growth=1000), windows, num_episodes=2)
    of_first = batch.step.observation[windows.burn_in, :, 1] == 0
    assert batch.step.reward[:, of_first].max() == 2
    assert batch.step.reward[:, ~of_first].max() == 2000


def test_an_unroll_keeps_the_final_observation_and_masks_the_reset():
    batch, _ = record(Counter(2, False, True), Unrolls(4), num_steps=4)
    assert batch.step.step_type[:, 0].tolist() == [FIRST, MID, LAST, FIRST, MID]
    assert batch.step.observation[:, 0, 2].tolist() == [0, 1, 2, 0, 1]
    assert batch.mask[:, 0].tolist() == [True, True, False, True]


def test_an_episode_is_one_padded_window():
    batch, _ = record(Counter(2), Episodes(4), num_episodes=1)
    assert batch.step.step_type.T.tolist() == [[FIRST, MID, LAST, IDLE, IDLE]]
    assert batch.mask.T.tolist() == [[True, True, False, False]]


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
def test_every_step_reaches_replay(stride):
    for length in range(1, 21):
        batch, _ = record(Counter(length), Sequences(4, stride), num_episodes=1)
        assert set(batch.action[batch.mask].tolist()) == set(range(length))


@pytest.mark.parametrize("env_class", [Counter, DmCounter])
def test_an_observation_that_is_rewritten_in_place_is_stored_as_it_was(env_class):
    batch, _ = record(env_class(2, in_place=True), Transitions(), num_episodes=2)
    assert batch.step.observation[..., 1:3].tolist() == [
        [[0, 0], [0, 1], [1, 0], [1, 1]],
        [[0, 1], [0, 2], [1, 1], [1, 2]],
    ]
