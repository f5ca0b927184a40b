"""What only Reverb needs: packing that is fair, and calls that end."""

import re
import subprocess
import sys
import time

import numpy as np
import pytest

from rltoolkit import RunError
from rltoolkit.replay import Prioritized, Table
from rltoolkit.replay.rows import Chunk
from tests.adders.reference import row_format
from tests.replay.backends import LARGE, SMALL, Opened, assert_frequencies, names_in

pytestmark = pytest.mark.launchpad


def test_packed_windows_are_equally_likely_and_come_apart_from_their_item(open_table):
    table = open_table("reverb", capacity=4096)
    per_item = table.replay._layout.per_item
    assert per_item == 16
    table.add(range(4096 + 512))
    batches = np.array([names_in(table.replay.sample(size))[-100:] for size in [100] * 1500 + [5000]]) - 512
    assert batches.min() >= 0 and len(np.unique(batches)) == 4096

    # An item's windows come out equally often, so the draws that are independent are those of one place in it.
    for place in (0, 7, 15):
        assert_frequencies(batches[batches % per_item == place] // per_item, np.full(256, 1 / 256))
    assert_frequencies(batches.ravel() % per_item, np.full(per_item, 1 / per_item))
    # Independent draws would put 83 of the 256 items into a batch, and whole items 7.
    assert np.mean([len(np.unique(batch // per_item)) for batch in batches]) > 65


def serve(width):
    table = Opened("reverb", width, sampler=Prioritized())
    table.add(range(100))
    print(table.source.address, flush=True)
    sys.stdin.read()


def outlive_a_server(width):
    """Prints the name of each call that fails, and how long it took."""
    from rltoolkit.replay.reverb.client import ReverbReplay

    table = Table(sampler=Prioritized())
    schema = row_format(table.windows, width=width).schema
    with subprocess.Popen(running(f"serve({width})"), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        replay = ReverbReplay(server.stdout.readline().decode().strip(), table, schema, timeout=30)
        writer, sample = replay.writer(), replay.sample(8)
        server.kill()
    replay._timeout = 0.3
    for call in (
        lambda: [replay.sample(8) for _ in range(1000)],  # some are fetched already
        lambda: writer.write(Chunk(sample.rows[0], np.array([[0, 1]]), sample.heads[:1])),
        lambda: replay.update_priorities(sample.keys, np.ones(8)),
        replay.size,
        replay.clear,
    ):
        started = time.monotonic()
        with pytest.raises(RunError, match=r"replay \(Reverb at /.*\) did not answer") as error:
            call()
        print(re.search(r"the call (\w+)", str(error.value))[1], time.monotonic() - started)
    replay.close()
    assert "tensorflow" not in sys.modules


def running(call):
    return [sys.executable, "-c", f"from tests.replay.test_reverb import *; {call}"]


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_each_call_to_a_killed_server_fails_within_the_timeout(width, request, tmp_path, monkeypatch):
    """In a process of its own, which must then be able to exit, and takes the abandoned calls with it."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    output = subprocess.check_output(running(f"outlive_a_server({width})"), cwd=request.config.rootpath, timeout=90)
    seconds = dict(line.split() for line in output.decode().splitlines())
    assert list(seconds) == ["sample", "write", "update_priorities", "size", "clear"]
    assert max(map(float, seconds.values())) < 5
