"""What both back ends promise."""

import collections

import numpy as np
import pytest

from rltoolkit import RunError
from rltoolkit.adders import Adder
from rltoolkit.replay import Episodes, Prioritized, Queue, Sequences, Transitions, Uniform, Unrolls
from rltoolkit.replay.rows import Sample
from tests.adders import reference
from tests.replay.backends import BACKENDS, LARGE, SMALL, assert_frequencies, names_in

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
PROPORTIONAL = Prioritized(exponent=1.0)
LAYOUTS = {  # as Reverb would hold them
    "single": {"sampler": PROPORTIONAL, "capacity": 1024},
    "packed": {"sampler": Uniform(), "capacity": 1024},
    "shared": {"sampler": PROPORTIONAL, "capacity": 1024, "width": LARGE},
    "queue": {"sampler": Queue(), "capacity": 1024, "width": LARGE},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def fill(table, num_envs=3, calls=30):
    adder = Adder(table.format, table.writer, num_envs, flush_every=4)
    played = reference.play(adder, table.format, num_envs, calls, seed=0, idling=0.3)
    assert adder.inserted == table.replay.size()
    return collections.Counter((window, 1.0) for window in reference.expected(table.format, *played))


def exported(table):
    """Each window with its priority. Reverb orders by a clock, so the windows of one write may change places."""
    found = collections.Counter()
    for chunk in table.source.export():
        sample = Sample(chunk.dense(table.format.schema), chunk.heads, None, chunk.priorities)
        found.update(zip(reference.summarize(table.format, sample), chunk.priorities.tolist(), strict=True))
    return found


@every_layout
@pytest.mark.parametrize("windows", [Transitions(3), Sequences(4, 2, 2), Episodes(5), Unrolls(4)], ids=repr)
def test_an_adders_windows_come_out_as_they_went_in(backend, open_table, layout, windows):
    table = open_table(backend, windows=windows, frame_stack=2, **LAYOUTS[layout])
    expected, held = fill(table), exported(table)
    assert held <= expected
    assert held.total() == table.replay.size() > expected.total() - (4 if layout == "packed" else 1)
    sample = table.replay.sample(held.total())
    drawn = collections.Counter((window, 1.0) for window in reference.summarize(table.format, sample))
    assert drawn == held if layout == "queue" else drawn.keys() <= held.keys()


@every_layout
@pytest.mark.parametrize("target", BACKENDS)
def test_an_export_can_be_restored_on_either_back_end(backend, open_table, layout, target, monkeypatch):
    monkeypatch.setattr("rltoolkit.replay.embedded.EXPORT_BYTES", 2**14)  # so that there are several chunks
    if backend == "reverb":
        monkeypatch.setattr("rltoolkit.replay.reverb.server.EXPORT_BYTES", 2**14)
    declared = {"windows": Sequences(3, 1, 1), "frame_stack": 2, **LAYOUTS[layout]}
    old, new = open_table(backend, **declared), open_table(target, **declared)
    fill(old)
    if layout in ("single", "shared"):
        old.replay.update_priorities(old.replay.sample(10).keys, np.arange(10.0) + 2)
    for chunk in old.source.export():
        new.writer.write(chunk)
    restored = exported(new)
    assert restored <= exported(old)
    assert restored.total() == new.replay.size() > old.replay.size() - (4 if layout == "packed" else 1)


@pytest.mark.parametrize("target", BACKENDS)
def test_each_frame_is_stored_once_before_and_after_a_restore(backend, open_table, target):
    declared = {"windows": Transitions(3), "frame_stack": 4, "width": LARGE}
    old, new = open_table(backend, num_envs=32, **declared), open_table(target, **declared)
    rows, _ = reference.play(Adder(old.format, old.writer, 32, 3), old.format, 32, 20, seed=0, longest=30)
    (chunk,) = old.source.export()
    assert len(chunk.rows) == len(np.unique(chunk.rows["observation"][:, 0])) > 0.9 * sum(map(len, rows))
    new.writer.write(chunk)
    assert [len(restored.rows) for restored in new.source.export()] == [len(chunk.rows)]


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(0.5)], ids=repr)
@pytest.mark.parametrize("capacity", [1, 2, 7, 8, 9, 1024])
def test_frequencies_past_wrap_around_match_a_reference(backend, open_table, sampler, capacity):
    table, total = open_table(backend, sampler=sampler, capacity=capacity), 2 * capacity + 4
    priorities = (1.0 + np.arange(total) % 5) ** 2
    for names in np.array_split(np.arange(total), 5):
        table.add(names, priorities[names])
    weights = np.where(np.arange(total) < total - capacity, 0, priorities ** getattr(sampler, "exponent", 0))
    expected = weights / weights.sum()
    assert table.replay.size() == capacity
    sample = table.replay.sample(max(1000, 20 * capacity))
    np.testing.assert_allclose(sample.probabilities, expected[names_in(sample)], rtol=1e-6)
    if (backend, sampler, capacity) == ("reverb", Uniform(), 1024):  # packed, which test_reverb.py measures
        assert expected[names_in(sample)].all()
    else:
        assert_frequencies(names_in(sample), expected)


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_a_new_window_among_three_of_priority_100_is_drawn_a_quarter_of_the_time(backend, open_table, width):
    table = open_table(backend, width, sampler=PROPORTIONAL)
    table.add(range(3))
    keys = np.unique(table.replay.sample(100).keys)
    table.replay.update_priorities(keys, np.full(3, 100.0))
    table.add([3])
    table.replay.sample(1000)  # Reverb fetches ahead
    assert_frequencies(names_in(table.replay.sample(2000)), [0.25] * 4)


def test_an_update_for_an_evicted_window_changes_no_live_one(backend, open_table):
    table = open_table(backend, sampler=PROPORTIONAL, capacity=2)
    table.add([0], [1])
    keys = table.replay.sample(1).keys
    assert keys.dtype == np.uint64
    table.add([1, 2], [3, 4])
    table.replay.update_priorities(keys, np.array([1000.0]))
    assert sorted(table.held()) == [(1, 3), (2, 4)]


def test_the_last_priority_of_a_repeated_key_holds_and_zero_stays_drawable(backend, open_table):
    table = open_table(backend, sampler=PROPORTIONAL)
    table.add([0])
    keys = table.replay.sample(3).keys
    table.replay.update_priorities(keys, np.array([9, 2, 5], np.float32))
    assert table.held() == [(0, 5)]
    table.replay.update_priorities(keys, np.zeros(3))
    assert table.held() == [(0, 1e-6)]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_a_bad_priority_changes_nothing(backend, open_table, bad):
    table = open_table(backend, sampler=PROPORTIONAL)
    table.add([0], [2])
    with pytest.raises(RunError, match="negative or not finite"):
        table.add([1, 2], [3, bad])
    with pytest.raises(RunError, match="negative or not finite"):
        table.replay.update_priorities(table.replay.sample(2).keys, np.array([3, bad]))
    assert table.held() == [(0, 2)]


@every_layout
def test_clearing_and_refilling_gives_the_same_shapes_and_nothing_old(backend, open_table, layout):
    table, shapes = open_table(backend, **LAYOUTS[layout]), set()
    for first in range(0, 500, 100):
        assert table.replay.size() == 0 and table.held() == []
        with pytest.raises(RunError, match="holds 0"):
            table.replay.sample(1)
        table.add(range(first, first + 10 + first // 100))
        sample = table.replay.sample(8)
        assert names_in(sample).min() >= first
        shapes.add(tuple((part.shape, part.dtype) for part in sample))
        table.replay.clear()
    assert len(shapes) == 1


@every_layout
def test_chunks_that_are_empty_or_too_small_to_pack_are_exported_oldest_first(backend, open_table, layout):
    table = open_table(backend, **LAYOUTS[layout])
    assert table.add([]) == 0
    assert sum(table.add([name]) for name in range(8)) == table.replay.size() == 8
    assert [name for name, _ in table.held()] == list(range(8))


def test_a_chunk_larger_than_the_table_leaves_its_newest(backend, open_table):
    table = open_table(backend, capacity=3)
    assert table.add(range(10)) == 10
    assert sorted(name for name, _ in table.held()) == [7, 8, 9]


def test_a_queue_gives_each_window_once_in_order_and_drops_none(backend, open_table):
    table = open_table(backend, sampler=Queue(), capacity=4, timeout=1)
    table.add(range(3))
    assert names_in(table.replay.sample(2)).tolist() == [0, 1]
    with pytest.raises(RunError, match=r"Cannot sample 2 windows.*holds 1"):
        table.replay.sample(2)
    table.add(range(3, 6))
    with pytest.raises(RunError):
        table.add([6])
    assert names_in(table.replay.sample(4)).tolist() == [2, 3, 4, 5]


def test_a_queue_keeps_its_order_when_windows_come_in_groups(backend, open_table):
    table = open_table(backend, sampler=Queue(), group=3)
    assert table.add(range(6)) + table.add(range(6, 12)) == table.replay.size() == 12
    assert names_in(table.replay.sample(9)).tolist() == list(range(9))
    assert table.replay.size() == 3


def test_several_writers_keep_their_own_rows(backend, open_table):
    table, expected = open_table(backend, LARGE, windows=Transitions(2)), []
    for seed, writer in enumerate([table.writer, table.replay.writer(), table.writer]):
        played = reference.play(Adder(table.format, writer, 2), table.format, 2, 6, seed)
        expected += reference.expected(table.format, *played)
    assert exported(table) == collections.Counter((window, 1.0) for window in expected)
