"""A lock on a file, which the operating system frees however its holder ends."""

import os
import pathlib

import filelock


class LockHeldError(Exception):
    """Another process holds the lock. `holder` is its process id."""

    def __init__(self, holder: str) -> None:
        super().__init__(holder)
        self.holder = holder


class ProcessLock:
    """Takes the lock at once, or raises `LockHeldError`.

    It locks the file's descriptor. `filelock.FileLock` would fall back, on a disk without locks, to a marker file that
    a killed process leaves behind.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            if not filelock.lock_descriptor(self._descriptor, blocking=False):
                raise LockHeldError(os.read(self._descriptor, 32).decode())
        except BaseException:
            os.close(self._descriptor)
            raise

    def write_process_id(self) -> None:
        """Lets a process that is refused name the holder."""
        os.ftruncate(self._descriptor, 0)
        os.write(self._descriptor, str(os.getpid()).encode())

    def close(self) -> None:
        try:
            filelock.unlock_descriptor(self._descriptor)  # a forked simulator may still have the file open
        finally:
            os.close(self._descriptor)
