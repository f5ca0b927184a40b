"""The launcher's side of a run: it claims the run folder, shows progress and records how the run ended."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Iterator

from rltoolkit._errors import RunError
from rltoolkit.experiments import _checkpoints, _files, _record, _run_folder
from rltoolkit.experiments._config import ExperimentConfig
from rltoolkit.experiments._counters import Counters
from rltoolkit.experiments._ledger import Ledger
from rltoolkit.experiments._plan import Plan
from rltoolkit.experiments._run_folder import Result
from rltoolkit.launch import _output, _signals, _supervisor
from rltoolkit.monitoring._display import Display
from rltoolkit.specs import EnvironmentSpec


def as_recorded(config: ExperimentConfig, overwrite: bool) -> tuple[ExperimentConfig, EnvironmentSpec | None]:
    """The config to plan with, and the spec of the run that it resumes, if any. Writes nothing.

    A run keeps its own values of the settings whose defaults have changed since it began.
    """
    if not isinstance(config, ExperimentConfig) or config.workdir is None:
        return config, None
    record = _run_folder.record_to_resume(pathlib.Path(config.workdir).expanduser(), overwrite)
    if record is None:
        return config, None
    config = _record.as_recorded(config, record)
    config = dataclasses.replace(config, agent=_record.as_recorded(config.agent, record["agent"]))
    if config.tune is None and config.population > 1 and record["tune"]:
        config = dataclasses.replace(config, tune=record["tune"])
    return config, _record.environment_spec(record)


@contextlib.contextmanager
def claim_folder(config: ExperimentConfig, plan: Plan, overwrite: bool) -> Iterator[Plan]:
    """Locks the run folder, and empties it or checks that its run can be resumed."""
    with _run_folder.lock(plan.workdir):
        overwrite = overwrite and not _run_folder.is_requeued(plan.workdir)
        if _run_folder.holds_run(plan.workdir):
            old = _run_folder.read_record(plan.workdir)
            if overwrite:
                _run_folder.erase(plan.workdir)
            elif _checkpoints.folders(plan.workdir):
                changes = _record.check_resume(old, plan.record, config.agent)
                plan = dataclasses.replace(plan, notices=tuple(f"Changed {change}" for change in changes))
            else:
                _run_folder.erase(plan.workdir)  # or its best policy would pass for this run's
                notice = "The earlier run in this folder ended before its first checkpoint, so this one starts afresh."
                plan = dataclasses.replace(plan, notices=(notice,))
        _run_folder.record_job(plan.workdir)
        yield plan


@contextlib.contextmanager
def hold(
    config: ExperimentConfig, plan: Plan, overwrite: bool, quiet: bool
) -> Iterator[tuple[Plan, _signals.Interruption, Display]]:
    """Holds the run folder, the signals and the display."""
    with (
        _signals.deferred() as interruption,
        claim_folder(config, plan, overwrite) as plan,
        contextlib.closing(Display(plan.title, quiet)) as display,
    ):
        yield plan, interruption, display


def native_output(plan: Plan, hide: bool) -> contextlib.AbstractContextManager[None]:
    log = plan.workdir / _run_folder.LOGS / "native.log"
    return _output.native_stderr_to(log) if hide else contextlib.nullcontext()


def conclude(result: Result, interruption: _signals.Interruption, display: Display) -> Result:
    display.conclude(result.summary)
    interruption.reraise()
    return result


def amend_summary(plan: Plan, ending: _supervisor.Ending, started_from: int) -> None:
    """Adds what only the supervisor knows, and stands in for a coordinator that could not write a summary."""
    path = plan.workdir / _run_folder.SUMMARY
    if ending.leader_finished and path.exists():
        summary = _files.read_versioned(path)
    elif ending.failure and ending.failure.bad_input:
        return
    else:
        status, error = ("failed", ending.failure.text) if ending.failure else ("interrupted", None)
        summary = Ledger(plan, saved_counters(plan)).summary(status, error) | {"resumed_from_step": started_from}
    restarts = {
        "actor_restarts": ending.restarts["actor"],
        "graph_restarts": ending.restarts[_supervisor.GRAPH],
    }
    with contextlib.suppress(*[RunError] * bool(ending.failure)):  # the first error is the one to report
        if not (plan.workdir / _run_folder.CONFIG).exists():
            _files.write_json(plan.workdir / _run_folder.CONFIG, plan.record)
        _files.write_json(path, summary | restarts)


def saved_counters(plan: Plan) -> Counters:
    return Counters.of(_checkpoints.newest(plan.workdir, lambda warning: None, only="policy"), plan.rules.players)
