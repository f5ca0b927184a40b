"""Where lines of metrics go."""

import json
import pathlib
from collections.abc import Callable, Mapping
from typing import Any


class JsonLines:
    """Appends one JSON object a line, unbuffered, after the first `keep_bytes` of an existing file."""

    def __init__(self, path: pathlib.Path, keep_bytes: int, opener: Callable[[str, int], int]) -> None:
        self._file = open(path, "ab", buffering=0, opener=opener)  # noqa: SIM115 - closed by close()
        self._file.truncate(min(keep_bytes, path.stat().st_size))

    def write(self, line: Mapping[str, Any]) -> int:
        """Returns the file's new size."""
        data = json.dumps(line).encode() + b"\n"
        while data:  # a full disk takes part of a line, and raises on the rest
            data = data[self._file.write(data) :]
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
