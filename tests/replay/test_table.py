import pytest

from rltoolkit import InputError
from rltoolkit.replay import Prioritized, Queue, Sequences, Table, Transitions


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Table(capacity=10, min_size=11), "Lower min_replay_size or raise max_replay_size"),
        (lambda: Table(capacity=0), "capacity must be at least 1"),
        (lambda: Table(samples_per_insert=0), "must be above 0"),
        (lambda: Table(sampler=Queue(), samples_per_insert=2), "gives out each window once"),
        (lambda: Table(capcity=5), "Did you mean 'capacity'"),
        (lambda: Table(sampler=Prioritized), r"sampler must be.*Prioritized\(\)"),
        (lambda: Table(windows=3), r"windows must be.*Transitions\("),
        (lambda: Sequences(4, stride=5), "would leave steps out"),
        (lambda: Transitions(0), "length must be at least 1"),
    ],
)
def test_a_table_that_cannot_work_is_refused(declare, message):
    with pytest.raises(InputError, match=message):
        declare()
