"""Replay: declared once as a `Table`, and served by an embedded NumPy back end or by Reverb."""

from rltoolkit.replay.embedded import EmbeddedReplay
from rltoolkit.replay.rows import Batch, RowFormat
from rltoolkit.replay.table import (
    Episodes,
    Prioritized,
    Queue,
    Sequences,
    Table,
    Transitions,
    Uniform,
    Unrolls,
)

__all__ = [
    "Batch",
    "EmbeddedReplay",
    "Episodes",
    "Prioritized",
    "Queue",
    "RowFormat",
    "Sequences",
    "Table",
    "Transitions",
    "Uniform",
    "Unrolls",
]
