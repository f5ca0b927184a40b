"""Writes Slurm jobs and submits them. What runs inside one is `launch.ray.slurm`."""

import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from rltoolkit.analysis import output_files
from rltoolkit.errors import InputError

_RUNNER = [sys.executable, "-m", "rltoolkit.launch.ray.slurm"]


class Job(NamedTuple):
    script: pathlib.Path
    id: str | None  # None after a dry run


def submit_cluster(command: Sequence[str], folder: pathlib.Path, options: Sequence[str], dry_run: bool) -> Job:
    """Submits a job that starts Ray on its hosts and runs the command."""
    defaults = [f"--job-name={folder.parent.name}", "--nodes=1", "--ntasks-per-node=1", "--no-kill"]
    if not any(option.startswith("--cpus-per-task") for option in options):
        defaults += ["--exclusive", *["--mem=0"] * (not any(option.startswith("--mem") for option in options))]
    body = f"exec {shlex.join([*_RUNNER, 'cluster', *command])}"
    return _submit(body, folder, "slurm-%j.log", [*defaults, *options], dry_run, subjects=[body])


def submit_array(
    commands: Sequence[Sequence[str]], folder: pathlib.Path, options: Sequence[str] = (), dry_run: bool = False
) -> Job:
    """Submits one job array with a task for each command line.

    A task gets SIGTERM before its time limit and on pre-emption, and is then requeued.
    """
    cases = [f"  {index}) set -- {shlex.join(words)} ;;" for index, words in enumerate(commands)]
    body = "\n".join(['case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac", f'exec {shlex.join(_RUNNER)} alone "$@"'])
    defaults = [f"--job-name={folder.absolute().name}", f"--array=0-{len(commands) - 1}"]
    return _submit(body, folder, "slurm-%A_%a.log", [*defaults, *options], dry_run, subjects=[])


def _submit(
    body: str, folder: pathlib.Path, log: str, options: Sequence[str], dry_run: bool, subjects: Sequence[str]
) -> Job:
    """Of two options with one name, the later holds. `subjects` are as for `output_files.renew`."""
    if not (dry_run or shutil.which("sbatch")):
        raise InputError("There is no sbatch on the PATH. Run this on a host of the Slurm cluster, or add --dry_run.")
    output = os.path.join(str(folder.absolute()).replace("%", "%%"), log)
    fixed = [f"--chdir={os.getcwd()}", f"--output={output}", "--open-mode=append", "--requeue", "--signal=B:TERM@120"]
    directives = {}
    for option in [*fixed, *options]:
        if not (match := re.fullmatch(r"(--[a-z][a-z-]*)(?:=(.*))?", option)):
            raise InputError(f"{option!r} is not a long option of sbatch, such as --time=60.")
        directives[match[1]] = f"#SBATCH {match[1]}" + ("" if match[2] is None else f"={shlex.quote(match[2])}")
    limits = ["# Under the low limits of a login host, gRPC hangs.", 'ulimit -u "$(ulimit -Hu)" -n "$(ulimit -Hn)"']
    script = "\n".join(["#!/bin/bash", *directives.values(), "", *limits, body, ""])
    path = output_files.renew(folder / "job.sbatch", script, subjects)
    if dry_run:
        return Job(path, None)
    sbatch = subprocess.run(["sbatch", "--parsable", str(path)], capture_output=True, text=True)
    if sbatch.returncode:
        raise InputError(f"Slurm refused {path}:\n{sbatch.stderr.strip()}")
    return Job(path, sbatch.stdout.strip().partition(";")[0])
