"""One way to open, fill and measure a table on either back end."""

import typing

import numpy as np
import pytest

from rltoolkit.replay import EmbeddedReplay, Table, Transitions
from rltoolkit.replay.backends import BackendName
from rltoolkit.replay.rows import Chunk
from tests.adders import reference

BACKENDS = [
    pytest.param(name, marks=pytest.mark.launchpad if name == "reverb" else ()) for name in typing.get_args(BackendName)
]
SMALL, LARGE = 2, 256  # floats in an observation. Reverb shares rows of 1 kB or more, and packs the others


class Opened:
    """A table, with `replay` to use it and `source` to export it."""

    def __init__(self, backend, width=SMALL, frame_stack=1, timeout=20, num_envs=1, group=1, **declared):
        table = Table(**{"windows": Transitions()} | declared)
        self.format = reference.row_format(table.windows, frame_stack, width)
        if backend == "reverb":
            from rltoolkit.replay.reverb.server import ReverbServer

            self.source = ReverbServer(table, self.format.schema._replace(group=group))
            self.replay = self.source.connect(timeout, num_envs)
        else:
            assert backend == "embedded", f"Open a table of {backend} here."
            self.source = self.replay = EmbeddedReplay(table, self.format.schema)
        self.writer = self.replay.writer()

    def add(self, names, priorities=None):
        """Writes one window for each name, which all its rewards hold."""
        names, schema = np.array(names, int), self.format.schema
        rows = np.zeros((len(names), schema.length), schema.row)
        rows["reward"] = names[:, None]
        windows = np.arange(rows.size).reshape(rows.shape)
        priorities = None if priorities is None else np.array(priorities, float)
        return self.writer.write(Chunk(rows.ravel(), windows, np.zeros(len(names), schema.head), priorities))

    def held(self):
        """The name and priority of each window, oldest first."""
        return [
            pair
            for chunk in self.source.export()
            for pair in zip(chunk.rows["reward"][chunk.windows[:, 0]].tolist(), chunk.priorities.tolist(), strict=True)
        ]

    def close(self):
        self.writer.close()
        if self.source is not self.replay:
            self.replay.close()
            self.source.close()


def names_in(sample):
    return sample.rows["reward"][:, 0].astype(int)


def assert_frequencies(names, probabilities):
    """A chi-squared test. Reverb cannot be seeded, so a right table fails it less than once in 10 ** 8 runs."""
    from scipy import stats

    counts, expected = np.bincount(names, minlength=len(probabilities)), len(names) * np.asarray(probabilities)
    assert not counts[expected == 0].any()
    statistic = ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()
    assert statistic < stats.chi2.isf(1e-9, max(1, np.count_nonzero(expected) - 1))
