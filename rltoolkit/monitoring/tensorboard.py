"""Writes scalars as a TensorBoard event file.

The libraries that write this format would load protobuf and much else into the coordinator. Scalars need only
TFRecord's framing and three small messages, which are written out here.
"""

import pathlib
import struct
import time
from collections.abc import Mapping

import numpy as np

from rltoolkit.monitoring.writers import opener


def files(workdir: pathlib.Path) -> list[pathlib.Path]:
    """The event files that are named as ours are."""
    return list(workdir.glob("tensorboard/events.out.tfevents.*.rltoolkit"))


def new_file(workdir: pathlib.Path) -> pathlib.Path:
    return workdir / f"tensorboard/events.out.tfevents.{time.time():.6f}.rltoolkit"


class TensorBoard:
    """Wall time is training time, so pauses between launches leave no gap."""

    def __init__(self, path: pathlib.Path, seconds_so_far: float) -> None:
        path.parent.mkdir(mode=0o755, exist_ok=True)
        self._origin = time.time() - seconds_so_far
        self._file = open(path, "wb", opener=opener)  # noqa: SIM115 - closed by close()
        self._event(self._origin, 0, _field(3, b"brain.Event:2"))  # Event.file_version

    def write(self, line: Mapping[str, float]) -> None:
        values = [_field(1, _scalar(tag, value)) for tag, value in line.items() if tag != "actor_steps"]
        wall_time = self._origin + line["seconds"] if "seconds" in line else time.time()
        self._event(wall_time, int(line["actor_steps"]), _field(5, b"".join(values)))  # Event.summary

    def close(self) -> None:
        self._file.close()

    def _event(self, wall_time: float, step: int, content: bytes) -> None:
        """An Event, with wall_time = 1 and step = 2, as one TFRecord."""
        event = b"\x09" + struct.pack("<d", wall_time) + b"\x10" + _varint(step) + content
        length = struct.pack("<Q", len(event))
        self._file.write(length + _checksum(length) + event + _checksum(event))
        self._file.flush()


def _scalar(tag: str, value: float) -> bytes:
    """A Summary.Value, with tag = 1 and simple_value = 2."""
    with np.errstate(over="ignore"):
        return _field(1, tag.encode()) + b"\x15" + np.array(value, "<f4").tobytes()


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
