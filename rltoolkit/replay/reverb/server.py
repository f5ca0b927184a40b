"""The Reverb server, and the export of its table in the form that either back end can restore."""

import contextlib
import io
import itertools
import os
import pathlib
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import cramjam
import numpy as np

from rltoolkit.errors import RunError
from rltoolkit.replay.embedded import EXPORT_BYTES
from rltoolkit.replay.reverb import private_socket
from rltoolkit.replay.reverb.client import ReverbReplay
from rltoolkit.replay.reverb.native import TABLE, Layout, core, message
from rltoolkit.replay.rows import PAD, Chunk, Schema, from_bytes
from rltoolkit.replay.table import Prioritized, Table
from rltoolkit.system import grpc


class ReverbServer:
    """Serves one table. It uses none of Reverb's rate limits, since the coordinator paces both back ends.

    Args:
        scratch: Where its private folder goes.
        on_network: Listen on a port, for other hosts. Otherwise only this user can reach it, on this machine.
    """

    def __init__(
        self, table: Table, schema: Schema, scratch: pathlib.Path | None = None, on_network: bool = False
    ) -> None:
        self._table, self._schema, self._layout = table, schema, Layout(table, schema)
        self._private = pathlib.Path(tempfile.mkdtemp(prefix="reverb-", dir=scratch))
        self._folder = self._private / "saved"  # Reverb's checkpointer deletes whatever else is in its folder
        self._folder.mkdir()
        self._server: Any = None
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            self.address = self._start_on_port() if on_network else self._start_on_socket()
            on_error.pop_all()

    def connect(self, timeout: float, num_envs: int = 1) -> ReverbReplay:
        """A client. `num_envs` is the number of slots in an adder that will write through it."""
        return ReverbReplay(self.address, self._table, self._schema, timeout, num_envs)

    def export(self) -> Iterator[Chunk]:
        """The windows, oldest first. Reverb cannot list a table, so this reads them out of its own checkpoint."""
        try:
            try:
                saved = pathlib.Path(core().Client(private_socket.target(self.address)).Checkpoint())
            except RuntimeError as error:
                raise self._cannot_save(error) from None
            if not (saved / "DONE").exists():
                raise RunError(f"Reverb reported a checkpoint in {saved}, but did not complete it.")
            item_bytes = self._layout.window_bytes * self._layout.per_item
            with open(self._folder / "chunks", "w+b") as file:
                chunks, items = _ChunkFile(file, saved / "chunks.tfrecord"), _read(saved / "items.tfrecord", "Item")
                while part := list(itertools.islice(items, max(1, EXPORT_BYTES // item_bytes))):
                    yield self._to_chunk(part, chunks)
        except OSError as error:
            raise self._cannot_save(error) from None
        finally:
            (self._folder / "chunks").unlink(missing_ok=True)
            for path in self._folder.glob("*"):
                shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        if self._server:
            self._server.Stop()
        shutil.rmtree(self._private, ignore_errors=True)

    def _start_on_socket(self) -> str:
        path = self._private / private_socket.NAME
        with private_socket.listening_at(path):
            self._start(port=0)
        return str(path)

    def _start_on_port(self) -> str:
        with grpc.reserve_port() as holder:
            port = holder.getsockname()[1]
            self._start(port)
        grpc.restrict(port)
        return grpc.endpoint(port)

    def _start(self, port: int) -> None:
        checkpointer = core().create_default_checkpointer(str(self._folder), "", None)
        self._server = core().Server([self._make_table()], port, checkpointer)

    def _cannot_save(self, error: Exception) -> RunError:
        return RunError(f"Reverb cannot save to {self._folder}: {error}. Free space there, or set TMPDIR.")

    def _make_table(self) -> Any:
        reverb, table, endless = core(), self._table, sys.float_info.max
        if isinstance(table.sampler, Prioritized):
            sampler = reverb.PrioritizedSelector(table.sampler.exponent)
        else:
            sampler = reverb.FifoSelector() if table.sampler.draws_once else reverb.UniformSelector()
        items = table.capacity // self._layout.per_item
        return reverb.Table(
            name=TABLE,
            sampler=sampler,
            remover=reverb.FifoSelector(),
            max_size=items,
            max_times_sampled=int(table.sampler.draws_once),
            # A full queue holds up the writer, rather than drop a window.
            rate_limiter=reverb.RateLimiter(1.0, 1, -endless, items if table.sampler.draws_once else endless),
            extensions=[],
            signature=None,
        )

    def _to_chunk(self, items: list[Any], chunks: "_ChunkFile") -> Chunk:
        def decode(keys: Any, width: int) -> np.ndarray:
            data = b"".join(chunks.read(key) for key in keys)
            return np.frombuffer(data, np.uint8).reshape(-1, width)

        schema, layout = self._schema, self._layout
        columns = [[[part.chunk_key for part in column.slices] for column in item.trajectory.columns] for item in items]
        priorities = np.repeat([item.priority for item in items], layout.per_item)
        if not layout.shares_rows:
            rows, heads = layout.unpack(decode([column[0][0] for column in columns], layout.window_bytes))
            return Chunk(rows.ravel(), np.arange(rows.size).reshape(rows.shape), heads, priorities)
        heads, padding = layout.read_labels(decode([column[1][0] for column in columns], schema.head.itemsize + 4))
        places: dict[int, int] = {}
        windows = np.full((len(items), schema.length), PAD)
        for window, (keys, _), start in zip(windows, columns, padding, strict=True):
            window[start : start + len(keys)] = [places.setdefault(key, len(places)) for key in keys]
        return Chunk(from_bytes(decode(places, schema.row.itemsize), schema.row), windows, heads, priorities)


class _ChunkFile:
    """Reverb's chunks by key. They are kept in a file: in memory they would be a second copy of the table."""

    def __init__(self, file: BinaryIO, source: pathlib.Path) -> None:
        self._file = file
        self._places = {  # an offset and a length in one number
            chunk.key: file.tell() << 32 | file.write(chunk.data.tensors[0].content)
            for chunk in _read(source, "ChunkData")
        }
        file.flush()

    def read(self, key: int) -> Any:
        offset, length = divmod(self._places[key], 1 << 32)
        return cramjam.snappy.decompress_raw(os.pread(self._file.fileno(), length, offset))


def _read(path: pathlib.Path, name: str) -> Iterator[Any]:
    """The messages in a zlib TFRecord file, where each has 8 bytes of length and 4 of checksum, and 4 after."""
    with open(path, "rb") as file:
        stream = io.BufferedReader(_Inflated(file))
        while header := stream.read(12):
            yield message(name).FromString(stream.read(int.from_bytes(header[:8], "little")))
            stream.read(4)


class _Inflated(io.RawIOBase):
    """A zlib file, decompressed as it is read."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._zlib = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and not self._zlib.eof:
            compressed = self._zlib.unconsumed_tail or self._file.read(2**14)
            data = self._zlib.decompress(compressed, len(buffer))
            if not (compressed or data or self._zlib.eof):
                raise RunError(f"Reverb's checkpoint {self._file.name} is cut short.")
        buffer[: len(data)] = data
        return len(data)
