"""Packs the user's own modules for hosts that do not share the launcher's files."""

import contextlib
import io
import os
import pathlib
import site
import sys
import sysconfig
import zipfile
from collections.abc import Callable, Iterator

MAX_BYTES = 100_000_000  # of one package


def pack(notify: Callable[[str], None]) -> bytes:
    """A zip of each imported package that is not installed, with its data, and of the modules beside the script."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for name, path in _own_code().items():
            files = list(_files(path))
            if sum(file.stat().st_size for file in files) > MAX_BYTES:
                notify(f"{path} is over {MAX_BYTES // 10**6} MB, so it is not sent to other hosts. Install it on each.")
                continue
            for file in files:
                with contextlib.suppress(OSError):
                    zipped.write(file, name / file.relative_to(path))
    return archive.getvalue()


def unpack(archive: bytes, folder: pathlib.Path) -> None:
    with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
        for member in zipped.infolist():
            os.chmod(zipped.extract(member, folder), member.external_attr >> 16 & 0o755)  # simulators stay runnable


def _own_code() -> dict[pathlib.Path, pathlib.Path]:
    """Top-level files and folders, by the name under which they are imported."""
    libraries = [
        *map(sysconfig.get_path, ("stdlib", "platstdlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    ]
    installed = tuple(os.path.join(os.path.realpath(folder), "") for folder in libraries)
    found = {}
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})
        if "." in name or name == "rltoolkit":
            continue
        for place in list(attributes.get("__path__") or filter(None, [attributes.get("__file__")])):
            path = pathlib.Path(place).absolute()
            if not path.exists() or os.path.realpath(path).startswith(installed):
                continue
            if path.is_dir():
                found[pathlib.Path(name)] = path
            else:  # with its neighbours, which it may import only later
                found |= {pathlib.Path(file.name): file for file in path.parent.glob("*.py")} | found
                found[pathlib.Path(path.name)] = path
    return found


def _files(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Leaves out what is hidden, compiled, a virtual environment or a run folder."""
    if path.is_file():
        yield path
    elif path.is_dir() and not any((path / mark).exists() for mark in ("pyvenv.cfg", ".lock")):
        for child in sorted(path.iterdir()) if os.access(path, os.R_OK) else []:
            loops = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not (child.name.startswith(".") or child.name == "__pycache__" or loops):
                yield from _files(child)
