"""Runs training commands side by side on this machine."""

import os
import pathlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rltoolkit.monitoring.writers import opener
from rltoolkit.run_folder import files
from rltoolkit.system import disk, janitor, signals
from rltoolkit.system.machine import shared_gpu, usable_cores


class Job(NamedTuple):
    arguments: Sequence[str]  # of the `rltoolkit` command
    log: pathlib.Path  # gets all that it prints


def run_jobs(jobs: Sequence[Job], at_once: int, on_exit: Callable[[int, int], None]) -> None:
    """Calls `on_exit(index, code)` as each ends. After a signal or an error, those that are running save and stop."""
    threads = max(1, usable_cores() // min(at_once, len(jobs)))
    waiting, running = list(range(len(jobs))), dict[int, subprocess.Popen]()
    with janitor.guard(), signals.deferred() as interruption:
        try:
            while (running or waiting) and not interruption.number:
                while waiting and len(running) < at_once and not interruption.number:
                    index = waiting.pop(0)
                    running[index] = _start(jobs[index], threads)
                    janitor.adopt(running[index].pid)
                time.sleep(0.05)
                for index in [index for index, process in running.items() if process.poll() is not None]:
                    on_exit(index, running.pop(index).returncode)
        finally:
            for process in running.values():
                process.send_signal(signal.SIGTERM)
            for index, process in running.items():
                on_exit(index, process.wait())
    interruption.reraise()


def _start(job: Job, threads: int) -> subprocess.Popen:
    """In a session of its own, so that it hears of an interruption once, from us."""
    environment = {"PJRT_NPROC": str(threads), **shared_gpu(), **os.environ}
    # `python -m` would search the current folder first, which may be someone else's run folder.
    program = f"import sys; sys.path[:] = {sys.path!r}; from rltoolkit.cli import main; main()"
    command = [sys.executable, "-c", program, *job.arguments]
    with files.writing(job.log):
        disk.make_folder(job.log.parent)
        with open(job.log, "ab", opener=opener) as log:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
            )
