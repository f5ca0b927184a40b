import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rltoolkit.replay.pacing import Pacing

PACINGS = st.builds(
    lambda ratio, min_size, batch, spare: Pacing(ratio, min_size, batch, batch + spare),
    st.sampled_from([0.01, 0.3, 1, 8, 1000]),
    st.integers(0, 200),
    st.integers(1, 300),
    st.sampled_from([0, 0.5, 100]),
)


@given(PACINGS, st.integers(1, 40), st.integers(1, 4), st.integers(0, 1000))
def test_one_side_can_always_move_and_the_ratio_holds(pacing, turn, num_actors, seed):
    rng, working = random.Random(seed), 0
    for _ in range(500):
        may_start = working < num_actors and pacing.can_act(promised=working * turn)
        moves = ["learn"] * pacing.can_learn() + ["start"] * may_start + ["finish"] * (working > 0)
        assert moves
        move = rng.choice(moves)
        if move == "learn":
            assert pacing.inserted > pacing.min_size
            pacing.sampled += pacing.batch
        else:
            working += 1 if move == "start" else -1
            pacing.inserted += rng.randint(0, turn) * (move == "finish")
        assert pacing.debt < pacing.slack + pacing.samples_per_insert * turn + 1e-6
        assert pacing.debt >= 0 or pacing.sampled == 0


def test_learning_starts_when_a_batch_is_owed():
    pacing = Pacing(samples_per_insert=8, min_size=100, batch=64, slack=64, inserted=107)
    assert (pacing.can_learn(), pacing.can_act(), pacing.can_act(promised=1)) == (False, True, False)
    pacing.inserted += 1
    assert (pacing.can_learn(), pacing.can_act()) == (True, False)


@pytest.mark.parametrize(
    ("size", "saved", "resumed"), [(1000, 40, 40), (1000, -5, 0), (101, 40, 8), (0, 40, -800), (50, -400, -400)]
)
def test_a_resume_keeps_the_debt_unless_the_table_must_refill(size, saved, resumed):
    pacing = Pacing(8, 100, 64, 64)
    pacing.resume(size, saved)
    assert pacing.debt == resumed


def test_a_slack_that_could_deadlock_is_refused():
    with pytest.raises(ValueError, match="deadlock"):
        Pacing(1, 0, batch=64, slack=63)
