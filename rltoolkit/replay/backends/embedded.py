"""The embedded back end: NumPy arrays in the replay node's own process."""

from rltoolkit.replay.backends import Backend, HeldTable, Hosting
from rltoolkit.replay.embedded import EmbeddedReplay
from rltoolkit.replay.rows import Schema
from rltoolkit.replay.table import Table


class _Table(EmbeddedReplay):
    def close(self) -> None:
        """It holds only memory."""


class Embedded:
    has_server = False

    def check_installed(self) -> None:
        """It needs only NumPy."""

    def hold(self, table: Table, schema: Schema, hosting: Hosting) -> HeldTable:
        held = _Table(table, schema, hosting.seed)
        return HeldTable(held, held.export, held.close)

    def windows_per_item(self, table: Table, schema: Schema) -> int:
        return 1

    def rows_per_window(self, table: Table, schema: Schema) -> int:
        return table.windows.stride


BACKEND: Backend = Embedded()
