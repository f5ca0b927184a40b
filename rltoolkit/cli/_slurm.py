"""`rltoolkit slurm`: writes and submits a job that trains on Ray, and carries on after a pre-emption."""

import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from rltoolkit._errors import InputError
from rltoolkit.launch import _ray_session

_USAGE = """usage: rltoolkit slurm NAME [FLAGS] [--sbatch.OPTION=VALUE ...] [--dry_run]
       rltoolkit slurm SCRIPT.py [ARGUMENTS] [--sbatch.OPTION=VALUE ...] [--dry_run]

Submits a job that starts Ray on its hosts and runs `rltoolkit train NAME FLAGS` on it. A script of your own must
call run_distributed with ray_address="auto". Before the time limit, and on pre-emption, the job saves a checkpoint
and is requeued.

  --sbatch.OPTION=VALUE
      Any long option of sbatch, such as --sbatch.nodes=4, --sbatch.time=12:00:00 or --sbatch.gpus-per-node=1.
      The job takes whole hosts unless you give --sbatch.cpus-per-task.
  --dry_run
      Write the job's script, and do not submit it."""

_SBATCH = "--sbatch."
_RUNNER = [sys.executable, "-m", "rltoolkit.launch._slurm"]


def command(argv: Sequence[str]) -> None:
    if "-h" in argv or "--help" in argv:
        return print(_USAGE)
    options = ["--" + _dashed(word.removeprefix(_SBATCH)) for word in argv if word.startswith(_SBATCH)]
    dry_run = any(word in ("--dry_run", "--dry-run") for word in argv)
    words = [word for word in argv if not (word.startswith(_SBATCH) or word in ("--dry_run", "--dry-run"))]
    if not words or words[0].startswith("-"):
        raise InputError(f"Name an agent or a script.\n{_USAGE}")
    _ray_session.require(None)
    training, folder = _script(words) if words[0].endswith(".py") else _agent(words)

    defaults = [f"--job-name={folder.parent.name}", "--nodes=1", "--ntasks-per-node=1", "--no-kill"]
    if not any(option.startswith("--cpus-per-task") for option in options):
        defaults += ["--exclusive", *["--mem=0"] * (not any(option.startswith("--mem") for option in options))]
    body = f"exec {shlex.join([*_RUNNER, 'cluster', *training])}"
    job = _submit(body, folder, "slurm-%j.log", [*defaults, *options], dry_run)
    if job is None:
        return print(f"Wrote {folder / 'job.sbatch'}. Submit it with sbatch.")
    return print(f"Submitted job {job}. Its output goes to {folder / f'slurm-{job}.log'}.")


def submit_array(
    commands: Sequence[Sequence[str]], folder: pathlib.Path, options: Sequence[str] = (), dry_run: bool = False
) -> str | None:
    """Submits one job array with a task for each command line, and returns its id, or None for a dry run.

    A task gets SIGTERM before its time limit and on pre-emption, and is then requeued.
    """
    cases = [f"  {index}) set -- {shlex.join(words)} ;;" for index, words in enumerate(commands)]
    body = "\n".join(['case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac", f'exec {shlex.join(_RUNNER)} alone "$@"'])
    defaults = [f"--job-name={folder.absolute().name}", f"--array=0-{len(commands) - 1}"]
    return _submit(body, folder, "slurm-%A_%a.log", [*defaults, *options], dry_run)


def _agent(words: list[str]) -> tuple[list[str], pathlib.Path]:
    """Bad flags are refused now, rather than after hours in the queue."""
    from rltoolkit.cli._train import parse_flags

    name, flags = words[0], ["--run_distributed", "--ray_address=auto", *words[1:]]
    parsed = parse_flags(name, flags)
    launch = parsed._launch
    if not launch.run_distributed or launch.ray_address != "auto" or launch.launcher == "launchpad":
        raise InputError("The job always trains on a Ray cluster of its own. Leave out --ray_address and --launcher.")
    workdir = pathlib.Path(parsed.settings["workdir"]).expanduser()
    return [sys.executable, "-m", "rltoolkit", "train", name, *flags], workdir / "slurm"


def _script(words: list[str]) -> tuple[list[str], pathlib.Path]:
    if not os.path.isfile(words[0]):
        raise InputError(f"There is no script {words[0]}.")
    return [sys.executable, *words], pathlib.Path("runs", pathlib.Path(words[0]).stem, "slurm")


def _dashed(option: str) -> str:
    name, equals, value = option.partition("=")
    return name.replace("_", "-") + equals + value


def _submit(body: str, folder: pathlib.Path, log: str, options: Sequence[str], dry_run: bool) -> str | None:
    """Of two options with one name, the later holds."""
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
    path = folder / "job.sbatch"
    try:
        for missing in reversed([each for each in [folder, *folder.parents] if not each.exists()]):
            missing.mkdir(mode=0o755, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), "w") as file:
            file.write("\n".join(["#!/bin/bash", *directives.values(), "", *limits, body, ""]))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another workdir.") from None
    if dry_run:
        return None
    sbatch = subprocess.run(["sbatch", "--parsable", str(path)], capture_output=True, text=True)
    if sbatch.returncode:
        raise InputError(f"Slurm refused {path}:\n{sbatch.stderr.strip()}")
    return sbatch.stdout.strip().partition(";")[0]
