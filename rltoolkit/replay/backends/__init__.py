"""What a run needs of a replay back end.

To add one, write a module in this folder that defines `BACKEND`, and add the module's name to `BackendName`.
"""

import importlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Protocol

import numpy as np

from rltoolkit.replay.rows import Chunk, Sample, Schema, Writer
from rltoolkit.replay.table import Table

BackendName = Literal["embedded", "reverb"]


class Reader(Protocol):
    """The learner's way into a table."""

    def sample(self, count: int, /) -> Sample:
        """Draws this many windows. It never waits: too few windows is an error."""

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray, /) -> None:
        """The keys are those of a sample. Windows that have been evicted since are ignored."""

    def close(self) -> None:
        """Ends this connection, and those of its writers."""


class Client(Reader, Protocol):
    """A connection to one table."""

    def size(self) -> int:
        """The number of windows that it holds."""

    def writer(self) -> Writer:
        """A way in for one adder."""


class ClosableWriter(Writer, Protocol):
    def close(self) -> None:
        """Frees the rows that it kept for later windows."""


class LocalClient(Client, Protocol):
    """The replay node's own connection to a table."""

    def writer(self) -> ClosableWriter:
        """A way in for one adder."""

    def clear(self) -> None:
        """Evicts every window."""


class HeldTable(NamedTuple):
    """One table, as the replay node holds it."""

    client: LocalClient
    export: Callable[[], Iterator[Chunk]]  # its windows and their priorities, oldest first, for a checkpoint
    close: Callable[[], None]
    # Is sent to other nodes, which call it to connect directly. None: they go through the replay node.
    connect: Callable[[], Client] | None = None


class Hosting(NamedTuple):
    """What a back end may need to know of the run."""

    seed: int
    timeout: float  # seconds that a call may take
    num_envs: int  # slots in each adder
    on_network: bool  # whether other hosts must reach it


class Backend(Protocol):
    """Its module is imported by every node, so it imports its libraries only when they are used."""

    has_server: bool  # whether each table is a native server, with its own threads, files and log output

    def check_installed(self) -> None:
        """Raises an InputError that says what to install."""

    def hold(self, table: Table, schema: Schema, hosting: Hosting) -> HeldTable:
        """Makes an empty table in this process."""

    def windows_per_item(self, table: Table, schema: Schema) -> int:
        """How many windows a writer collects before any of them can be sampled."""

    def rows_per_window(self, table: Table, schema: Schema) -> int:
        """How many rows of memory each further window takes."""


def backend(name: BackendName) -> Backend:
    return importlib.import_module(f"{__name__}.{name}").BACKEND
