"""The run's private temporary folder, which holds its sockets. No other user can open it."""

import contextlib
import contextvars
import functools
import os
import pathlib
from collections.abc import Iterator

_LONGEST_SOCKET_PATH = 100  # bytes; the system allows 107
_folder: contextvars.ContextVar[pathlib.Path] = contextvars.ContextVar("scratch")


def folder() -> pathlib.Path:
    """That of the run which this thread works for."""
    return _folder.get()


@contextlib.contextmanager
def using(path: pathlib.Path) -> Iterator[None]:
    token = _folder.set(path)
    try:
        yield
    finally:
        _folder.reset(token)


def socket_path(path: pathlib.Path) -> str:
    """A name for the socket that is short enough to bind or connect to. It is good in this process only."""
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH:
        return str(path)
    return f"/proc/self/fd/{_descriptor(path.parent)}/{path.name}"


def current_folder(longest: int) -> str:
    """A name for the current folder, good in any process. It is a short one if its own is over `longest` bytes."""
    return os.getcwd() if len(os.fsencode(os.getcwd())) <= longest else f"/proc/{os.getpid()}/cwd"


@functools.cache
def _descriptor(parent: pathlib.Path) -> int:
    return os.open(parent, os.O_RDONLY)
