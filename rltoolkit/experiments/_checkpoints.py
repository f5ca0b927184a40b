"""Checkpoints: folders of safetensors files under a checksummed manifest, which appear whole or not at all."""

import dataclasses
import hashlib
import json
import pathlib
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from rltoolkit._errors import InputError
from rltoolkit.experiments import _files
from rltoolkit.replay._rows import Chunk, Schema

Arrays = Mapping[str, np.ndarray]

LATEST, BEST = "checkpoint", "best"  # a best one holds only a policy
_MANIFEST = "manifest.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: pathlib.Path
    counters: dict[str, Any]
    checksums: dict[str, str]  # of each part

    def read(self, part: str) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self._verified(part))

    def _verified(self, part: str) -> bytes:
        data = (self.path / f"{part}.safetensors").read_bytes()
        if _checksum(data) != self.checksums[part]:
            raise ValueError(f"{part}.safetensors does not match its checksum")
        return data


def folders(workdir: pathlib.Path, kind: str = LATEST) -> list[pathlib.Path]:
    """Newest first."""
    found = [path for path in workdir.glob("checkpoints/*") if re.fullmatch(rf"{kind}_\d+", path.name)]
    return sorted(found, key=_serial, reverse=True)


def save(
    workdir: pathlib.Path,
    kind: str,
    counters: Mapping[str, Any],
    parts: Iterable[tuple[str, Arrays]],
    keep: int,
) -> None:
    """Writes a checkpoint, and only then removes those beyond the newest `keep`."""
    root, earlier = workdir / "checkpoints", folders(workdir, kind)
    partial = root / f".{kind}.partial"
    with _files.explained(root):
        shutil.rmtree(partial, ignore_errors=True)
        try:
            _files.make_folder(partial)
            checksums = {}
            for name, arrays in parts:
                data = safetensors.numpy.save({key: np.asarray(value, order="C") for key, value in arrays.items()})
                _files.write_durably(partial / f"{name}.safetensors", data)
                checksums[name] = _checksum(data)
            manifest = {"format_version": _files.FORMAT_VERSION, "counters": counters, "parts": checksums}
            _files.write_json(partial / _MANIFEST, {**manifest, "checksum": _manifest_checksum(manifest)})
            _files.rename_durably(partial, root / f"{kind}_{_serial(earlier[0]) + 1 if earlier else 1:06d}")
            for folder in earlier[keep - 1 :]:
                folder.rename(partial)  # so that a crash cannot leave half a checkpoint
                shutil.rmtree(partial)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def amend(path: pathlib.Path, counters: Mapping[str, Any]) -> None:
    """Gives a checkpoint later counters that go with the same arrays."""
    manifest = _files.read_versioned(path / _MANIFEST) | {"counters": counters}
    del manifest["checksum"]
    _files.write_json(path / _MANIFEST, {**manifest, "checksum": _manifest_checksum(manifest)})


def newest(workdir: pathlib.Path, warn: Callable[[str], None], kind: str = LATEST, only: str = "") -> Checkpoint | None:
    """The newest whole checkpoint, or None if none was ever saved. Verifies the parts that start with `only`."""
    candidates = folders(workdir, kind)
    for path in candidates:
        try:
            manifest = _files.read_versioned(path / _MANIFEST)
            if manifest.pop("checksum", None) != _manifest_checksum(manifest):
                raise ValueError("the manifest does not match its checksum")
            checkpoint = Checkpoint(path, manifest["counters"], manifest["parts"])
            for part in checkpoint.checksums:
                if part.startswith(only):
                    checkpoint._verified(part)
            return checkpoint
        except InputError:
            raise
        except (OSError, ValueError) as error:
            warn(f"The checkpoint {path} is damaged, so it is passed over: {error}.")
    if candidates:
        raise InputError(
            f"Every checkpoint in {workdir / 'checkpoints'} is damaged. "
            "Restore one from a backup, or pass --overwrite to start again."
        )
    return None


def part_of(player: int, name: str) -> str:
    return f"{name}.{player}" if player else name


def replay_part(member: int, index: int) -> str:
    return part_of(member, f"replay_{index:05d}")


def chunk_to_arrays(chunk: Chunk) -> Arrays:
    """One array for each field, so that the file does not depend on how rows are packed."""
    assert chunk.priorities is not None
    fields = {name: records[name] for records in (chunk.rows, chunk.heads) for name in records.dtype.names or ()}
    return {**fields, "windows": chunk.windows.astype(np.int32), "priorities": chunk.priorities}


def arrays_to_chunk(arrays: Arrays, schema: Schema) -> Chunk:
    rows, heads = (
        np.zeros(len(arrays["step_type"]), schema.row),
        np.zeros(len(arrays["windows"]), schema.head),
    )
    for records in (rows, heads):
        for name in records.dtype.names or ():
            records[name] = arrays[name]
    return Chunk(rows, arrays["windows"], heads, arrays["priorities"])


def _serial(path: pathlib.Path) -> int:
    return int(path.name.rpartition("_")[2])


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _manifest_checksum(manifest: Mapping[str, Any]) -> str:
    return _checksum(json.dumps(manifest, sort_keys=True).encode())
