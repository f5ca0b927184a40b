"""Keeps compiled programs between runs. Compiling is most of the start-up of a small run."""

import contextlib
import functools
import os
import pathlib
import platform
import warnings
import zlib

import filelock
import jax

_MAX_BYTES = 2**29


@functools.cache
def enable() -> None:
    """Leaves alone a user's own choice: JAX_COMPILATION_CACHE_DIR, or JAX_ENABLE_COMPILATION_CACHE=false."""
    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        return
    try:
        root = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache", "rltoolkit")
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = root.stat()
    except (OSError, RuntimeError):  # no home, or a read-only one
        return
    if status.st_uid != os.getuid() or status.st_mode & 0o022:  # it holds machine code
        return
    folder = root / f"jax-{_processor():08x}"
    _remove_unfinished(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
    # An entry that cannot be read or written costs one compile, and is no concern of the user's.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _remove_unfinished(folder: pathlib.Path) -> None:
    """JAX never writes an entry again, even one that a killed run left half written. It dates each when it is whole."""
    with contextlib.suppress(OSError), filelock.FileLock(folder / ".lockfile", timeout=1):
        names = set(os.listdir(folder))
        for name in names:
            if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in names:
                (folder / name).unlink()


def _processor() -> int:
    """Hosts that share a home folder may not share an instruction set."""
    info = pathlib.Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
    return zlib.crc32(features.encode())
