"""The file that a command was asked to write."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator, Sequence

from rltoolkit._errors import InputError
from rltoolkit.experiments import _files

PICTURES = (".png", ".svg", ".pdf")


@contextlib.contextmanager
def replacing(name: str, suffixes: Sequence[str]) -> Iterator[pathlib.Path]:
    """Lends a path to write. It becomes `name` only if the block succeeds, so a failure costs no earlier file."""
    path = pathlib.Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot tell what to write to {name!r}. End its name in {' or '.join(suffixes)}.")
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder.")
        _files.make_folder(path.parent)
        scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    with scratch as folder:
        partial = pathlib.Path(folder, f"output{path.suffix.lower()}").absolute()
        yield partial
        os.replace(partial, path)
