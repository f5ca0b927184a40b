"""The run folder: who may use it, what it holds, and how a run ended."""

import contextlib
import dataclasses
import fcntl
import json
import os
import pathlib
import re
import shutil
from collections.abc import Iterator
from typing import Any

from rltoolkit._errors import InputError
from rltoolkit.experiments import _checkpoints, _files
from rltoolkit.monitoring import _loggers

CONFIG, METRICS, SUMMARY, LOGS = "config.json", "metrics.jsonl", "summary.json", "logs"
POPULATION, _JOB = "population.jsonl", ".slurm_job"
_OUR_LOGS = re.compile(r"(coordinator|replay|learner|evaluator|inference|actor|native)(_\d+)?\.log")


@dataclasses.dataclass(frozen=True)
class Result:
    """How a run ended. `summary` holds all of summary.json; the other fields repeat its main entries."""

    workdir: pathlib.Path
    status: str
    actor_steps: int
    learner_steps: int
    steps_per_second: float
    eval_return_mean: float | None
    policy_lag_max: int
    actor_restarts: int
    resumed_from_step: int
    launcher: str
    replay: str
    summary: dict[str, Any] = dataclasses.field(repr=False)


def read_result(workdir: pathlib.Path) -> Result:
    summary = _files.read_versioned(workdir / SUMMARY)
    repeated = {field.name: summary[field.name] for field in dataclasses.fields(Result)[1:-1]}
    return Result(workdir=workdir, summary=summary, **repeated)


def read_record(workdir: pathlib.Path) -> dict[str, Any]:
    """The contents of config.json."""
    try:
        record = _files.read_versioned(workdir / CONFIG)
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{workdir} is not a run folder: it has no {CONFIG}.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{workdir / CONFIG} is not a run's config: {error}. Choose another folder.") from None
    if record["format_version"] == 1 and record.get("tuned") and record.get("tune") is None:
        record["tune"] = list(record["tuned"])  # None meant all that could be tuned
    return record


def record_to_resume(workdir: pathlib.Path, overwrite: bool) -> dict[str, Any] | None:
    """The record of the run that a launch would resume. None if it would start from step 0."""
    if not ((workdir / CONFIG).exists() and _checkpoints.folders(workdir)):
        return None
    return read_record(workdir) if not overwrite or is_requeued(workdir) else None


def read_lines(workdir: pathlib.Path, name: str = METRICS) -> list[dict[str, Any]]:
    """The objects in a file of JSON lines. A last line that is still being written is left out."""
    path, lines = workdir / name, []
    texts = path.read_text("utf-8-sig", errors="replace").split("\n") if path.is_file() else []
    for number, text in enumerate(texts, 1):
        try:
            lines += [{"actor_steps": (line := json.loads(text))["actor_steps"], **line}] if text.strip() else []
        except (ValueError, TypeError, KeyError):
            if number < len(texts):
                raise InputError(f"Line {number} of {path} is damaged. Mend it or remove it.") from None
    return lines


def holds_run(workdir: pathlib.Path) -> bool:
    """Refuses a folder in which something else has taken the names that a run uses."""
    if (workdir / CONFIG).exists():
        return True
    taken = [name for name in (METRICS, SUMMARY, POPULATION, *_loggers.OUTPUTS) if (workdir / name).exists()]
    if taken or _checkpoints.folders(workdir):
        raise InputError(f"{workdir} holds {(taken or ['checkpoints'])[0]} but no {CONFIG}. Choose another workdir.")
    return False


@contextlib.contextmanager
def lock(workdir: pathlib.Path) -> Iterator[None]:
    """Makes the folder and keeps other runs out. The system frees the lock however this process ends."""
    try:
        _files.make_folder(workdir)
        _files.make_folder(workdir / LOGS)
        descriptor = _files.opener(str(workdir / ".lock"), os.O_RDWR | os.O_CREAT)
    except OSError as error:
        raise InputError(f"Cannot use {workdir} as the run folder: {error.strerror}. Choose another workdir.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = os.read(descriptor, 32).decode()
            raise InputError(
                f"Another run (process {owner}) is using {workdir}. Wait for it, or choose another workdir."
            ) from None
        with _files.explained(workdir / ".lock"):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, str(os.getpid()).encode())
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked simulator may still hold the descriptor
    finally:
        os.close(descriptor)


def record_job(workdir: pathlib.Path) -> None:
    """Notes which Slurm job, if any, has taken the folder."""
    with _files.explained(workdir / _JOB):
        if job := os.environ.get("SLURM_JOB_ID"):
            _files.write_durably(workdir / _JOB, job.encode())
        else:
            (workdir / _JOB).unlink(missing_ok=True)


def is_requeued(workdir: pathlib.Path) -> bool:
    """Whether this is the folder's own Slurm job come back, which must not overwrite its work."""
    came_back = os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and (workdir / _JOB).exists()
    return came_back and (workdir / _JOB).read_text() == os.environ.get("SLURM_JOB_ID")


def erase(workdir: pathlib.Path) -> None:
    """Removes what a run wrote, and nothing else. The config goes last, so a crash leaves a run folder."""
    read_record(workdir)
    for folder in _checkpoints.folders(workdir) + _checkpoints.folders(workdir, _checkpoints.BEST):
        shutil.rmtree(folder)
    logs = [path for path in (workdir / LOGS).glob("*") if _OUR_LOGS.fullmatch(path.name)]
    outputs = [workdir / name for name in (*_loggers.OUTPUTS, POPULATION, METRICS, SUMMARY, CONFIG)]
    for path in [*logs, *outputs]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
