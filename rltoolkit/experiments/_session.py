"""The launcher's side of a run: it claims the run folder, shows progress and records how the run ended."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Iterator
from typing import Any

from rltoolkit._errors import InputError, RunError
from rltoolkit.experiments import (
    _agent_values,
    _checkpoints,
    _files,
    _inventory,
    _launches,
    _record,
    _run_folder,
    _writer,
)
from rltoolkit.experiments._config import ExperimentConfig
from rltoolkit.experiments._counters import Counters
from rltoolkit.experiments._ledger import Ledger
from rltoolkit.experiments._plan import LOCAL, Plan
from rltoolkit.experiments._run_folder import Result
from rltoolkit.experiments._writer import Writer
from rltoolkit.launch import _output, _signals, _supervisor
from rltoolkit.monitoring import _loggers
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
    if config.tune is None and config.population > 1 and record["tune"]:
        config = dataclasses.replace(config, tune=record["tune"])
    return config, _record.environment_spec(record)


@contextlib.contextmanager
def claim_folder(config: ExperimentConfig, plan: Plan, overwrite: bool) -> Iterator[Plan]:
    """Locks the run folder, and refuses a launch that would lose something there. The plan gains the run's history."""
    workdir = plan.workdir
    with _run_folder.lock(workdir):
        _checkpoints.check_folder(workdir)
        _run_folder.inventory(workdir).check([*_outputs(plan), *_node_logs(plan)])
        old = _run_folder.record_to_resume(workdir, overwrite)
        yield _resumed(config, plan, old) if old else _started_afresh(plan, overwrite)


def _resumed(config: ExperimentConfig, plan: Plan, old: dict[str, Any]) -> Plan:
    changes = _record.check_resume(old, plan.record, config.agent)
    if old["format_version"] == 1:  # which may hold a secret in clear
        old["launches"][0]["values"]["agent"] = _agent_values.in_todays_form(old["agent"], config.agent)
    series = _checkpoints.Series(plan.workdir, old["run_id"])
    newest = series.newest(lambda warning: None, _checkpoints.needed_to_resume(plan.saves_replay))
    steps = Counters.of(newest, plan.rules.players).actor_steps
    earlier, launch = _launches.up_to(old["launches"], steps), _launch(plan, steps)
    history = {"run_id": old["run_id"], "launches": [*earlier, launch], "probe": old["probe"]}
    notices, is_repeat = [f"Changed {change}" for change in changes], _run_folder.is_repeat(plan.workdir, launch)
    needed = steps + plan.steps_to_refill
    if earlier and plan.settings.max_num_actor_steps < needed:
        _record.check_repeat(earlier[-1]["values"], launch["values"], steps, needed)
    if earlier and not _launches.has_steps_to_take(launch):
        notices, history["code"] = [], old.get("code", {})  # the code that it trained with
    if is_repeat:
        _record.check_evaluation(old, plan.record)
        notices = ["This run has already finished, so its results stay as they are."]
        plan = dataclasses.replace(plan, settings=dataclasses.replace(plan.settings, eval_episodes=0))
    return dataclasses.replace(plan, record=plan.record | history, notices=(*plan.notices, *notices))


def _started_afresh(plan: Plan, overwrite: bool) -> Plan:
    workdir, notices = plan.workdir, list(plan.notices)
    old = _run_folder.record_if_any(workdir)
    if old and _run_folder.has_saved(workdir, old):
        if not overwrite or _launches.is_requeued(old["launches"]):
            raise _run_folder.lost_checkpoints(workdir)
        notices.append("The earlier run in this folder stays until this one has saved its first update.")
    elif old:
        notices.append("The earlier run in this folder ended before its first checkpoint, so this one starts afresh.")
    elif _checkpoints.any_in(workdir):
        raise InputError(f"{workdir} holds checkpoints but no {_run_folder.CONFIG}. Choose another workdir.")
    history = {"run_id": _launches.new_id(), "launches": [_launch(plan, 0)], "probe": {}}
    return dataclasses.replace(plan, record=plan.record | history, notices=tuple(notices))


def _launch(plan: Plan, step: int) -> _launches.Launch:
    return _launches.describe(plan.record, step, plan.launcher, plan.num_actors)


def _outputs(plan: Plan) -> list[pathlib.Path]:
    """The files with fixed names that the coordinator will write."""
    names = [_run_folder.CONFIG, _run_folder.METRICS, _run_folder.SUMMARY]
    if plan.rules.members > 1:
        names.append(_run_folder.POPULATION)
    if "csv" in plan.settings.loggers:
        names.append(_loggers.CSV_FILE)
    return [plan.workdir / name for name in names]


def _node_logs(plan: Plan) -> list[pathlib.Path]:
    if plan.launcher == LOCAL:
        names = ["native"] if plan.replay == "reverb" else []
    else:
        names = ["native", "coordinator", "replay", "learner", "evaluator", "inference"]
        names += [f"replay_{index}" for index in range(1, plan.replay_shards)]
        names += [f"learner_{index}" for index in range(1, plan.num_learners)]
        names += [f"actor_{index}" for index in range(plan.num_actors)]
    return [plan.workdir / _run_folder.LOGS / f"{name}.log" for name in names]


@contextlib.contextmanager
def hold(
    config: ExperimentConfig, plan: Plan, overwrite: bool, quiet: bool
) -> Iterator[tuple[Plan, _signals.Interruption, Display]]:
    """Holds the run folder, the signals and the display."""
    with (
        _signals.deferred() as interruption,
        claim_folder(config, plan, overwrite) as plan,
        _writer.marked(plan.workdir, plan.record),
        contextlib.closing(Display(plan.title, quiet)) as display,
    ):
        with _files.explained(plan.workdir / _run_folder.LOGS):
            _files.make_folder(plan.workdir / _run_folder.LOGS)
        _run_folder.inventory(plan.workdir).add(_inventory.EVERY_RUN, *_node_logs(plan))
        yield plan, interruption, display


def native_output(plan: Plan, hide: bool) -> contextlib.AbstractContextManager[None]:
    log = plan.workdir / _run_folder.LOGS / "native.log"
    return _output.native_stderr_to(log) if hide else contextlib.nullcontext()


def conclude(result: Result, interruption: _signals.Interruption, display: Display) -> Result:
    display.conclude(result.summary)
    interruption.reraise()
    return result


def result(plan: Plan) -> Result:
    """How the launch ended. Call it while the folder is held."""
    writer = Writer(plan.workdir, plan.record)
    summary = writer.own_summary()
    if writer.is_repeat:
        summary = _run_folder.read_summary(plan.workdir) | {"resumed_from_step": writer.launch["start_step"]}
    # A launch that was stopped before it changed anything has left the earlier summary in the folder.
    return _run_folder.as_result(plan.workdir, summary or _stand_in_summary(plan, "interrupted", None))


def amend_summary(plan: Plan, ending: _supervisor.Ending, started_from: int) -> None:
    """Adds what only the supervisor knows, and stands in for a coordinator that could not write a summary."""
    restarts = {"actor_restarts": ending.restarts["actor"], "graph_restarts": ending.restarts[_supervisor.GRAPH]}
    try:
        writer = Writer(plan.workdir, plan.record)
        if ending.leader_finished and (summary := writer.own_summary()):
            writer.write_summary(summary | restarts)
        elif not (ending.failure and ending.failure.bad_input):
            status, error = ("failed", ending.failure.text) if ending.failure else ("interrupted", None)
            summary = _stand_in_summary(plan, status, error) | {"resumed_from_step": started_from}
            writer.write_summary(summary | restarts)
    except RunError:
        if not ending.failure:  # the first error is the one to report
            raise


def saved_counters(plan: Plan) -> Counters:
    whole = _checkpoints.Series(plan.workdir, plan.record["run_id"]).whole(
        _checkpoints.needed_to_resume(plan.saves_replay)
    )
    return Counters.of(next(whole, None), plan.rules.players)


def _stand_in_summary(plan: Plan, status: str, error: str | None) -> dict[str, Any]:
    return Ledger(plan, saved_counters(plan)).summary(status, error)
