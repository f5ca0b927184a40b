"""A small process that outlives a killed launcher just long enough to end all that the launcher started.

It runs this file as a script, so the file imports nothing of rltoolkit.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator

import psutil

SCRATCH = "RLTOOLKIT_SCRATCH"  # names a private folder for temporary files, which goes with the run


@contextlib.contextmanager
def guard() -> Iterator[None]:
    """No process that is started inside the block outlives it, even if this one is killed."""
    earlier = [str(child.pid) for child in psutil.Process().children(recursive=True)]
    previous = os.environ.get(SCRATCH)  # inside another guard's folder, all of this one goes with that one
    scratch = tempfile.mkdtemp(prefix="rltoolkit-", dir=previous if previous and os.path.isdir(previous) else None)
    # Not run by its path: that would put this package's folder first on sys.path.
    start = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    command = [sys.executable, "-c", start, str(os.getpid()), scratch, *earlier]
    quiet = subprocess.DEVNULL
    janitor = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True, cwd="/")
    os.environ[SCRATCH] = scratch
    try:
        yield
    finally:
        os.environ.pop(SCRATCH, None)
        if previous:
            os.environ[SCRATCH] = previous
        kill(process for process in marked(SCRATCH, scratch) if not _is_pythons_own(process))
        janitor.kill()
        janitor.wait()
        shutil.rmtree(scratch, ignore_errors=True)


def _is_pythons_own(process: psutil.Process) -> bool:
    """multiprocessing starts these helpers on first use, and the rest of the user's program may need them."""
    with contextlib.suppress(psutil.Error):
        return any(
            f"multiprocessing.{name} " in " ".join(process.cmdline()) for name in ("resource_tracker", "forkserver")
        )
    return False


def descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Those of the processes that still run, with everything below them."""
    found: set[psutil.Process] = set()
    for process in sorted(processes, key=lambda process: process.pid):
        if process not in found and process.is_running():  # which also tells a reused id from the original
            with contextlib.suppress(psutil.Error):
                found |= {process, *process.children(recursive=True)}
    return found


def marked(variable: str, value: str) -> set[psutil.Process]:
    """The processes that inherited this setting, or a path below it. That finds even those handed to init."""
    settings = {p: (p.info["environ"] or {}).get(variable, "") for p in psutil.process_iter(["environ"])}
    return {process for process, setting in settings.items() if f"{setting}/".startswith(f"{value}/")}


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in descendants(processes):
        with contextlib.suppress(psutil.Error):
            process.kill()


def _main(launcher_id: int, scratch: str, earlier: set[int]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals every process of a job
    known: set[psutil.Process] = set()
    while os.getppid() == launcher_id:
        with contextlib.suppress(psutil.Error):
            # Each search reads every process of the machine, so there is one for all the children, not one for each.
            below = {child for child in psutil.Process(launcher_id).children(True) if child.pid != os.getpid()}
            others = descendants(child for child in below if child.pid in earlier)
            known = {process for process in known if process.is_running()} | (below - others)
        time.sleep(0.5)
    for _ in range(2):  # the second pass catches what was forked during the first
        kill(known | marked(SCRATCH, scratch))
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2], set(map(int, sys.argv[3:])))
