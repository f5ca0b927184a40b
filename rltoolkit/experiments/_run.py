"""The three ways to run a config."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any, Literal

from rltoolkit._errors import InputError, RunError, suggest
from rltoolkit.experiments import _checkpoints, _files, _preflight, _run_folder
from rltoolkit.experiments._config import ExperimentConfig
from rltoolkit.experiments._graph import make_graph
from rltoolkit.experiments._ledger import Counters, Ledger
from rltoolkit.experiments._plan import LOCAL, Plan
from rltoolkit.experiments._run_folder import Result
from rltoolkit.launch import _janitor, _local, _output, _portable, _processes, _signals, _supervisor
from rltoolkit.monitoring._display import Display

# Imported once, before the nodes are forked. None of them may start a thread or touch a device.
_NODE_MODULES = ("rltoolkit.launch._launchpad", "rltoolkit.experiments._graph", "haiku", "optax")


def run_experiment(config: ExperimentConfig, *, overwrite: bool = False, quiet: bool = False) -> Result:
    """Trains in this process, where breakpoints work and one seed gives one run.

    Args:
        config: If its run folder holds a run, that run is resumed.
        overwrite: Remove the run in the folder and start again.
        quiet: Show no progress.

    Raises:
        InputError: The config, the env or the run folder cannot be used.
        RunError: The run could not go on. An exception from your own code is raised as it is.
        KeyboardInterrupt: Ctrl-C, after a checkpoint. SIGTERM raises SystemExit likewise.
    """
    with _janitor.guard(), _session(config, LOCAL, 1, overwrite, quiet) as (plan, interruption, display):
        with _native_output(plan, hide=plan.replay == "reverb"):
            _local.run(make_graph(config, plan), interruption, display.watch)
        result = _run_folder.read_result(plan.workdir)
    return _conclude(result, interruption, display)


def run_distributed(
    config: ExperimentConfig,
    num_actors: int = 2,
    *,
    launcher: Literal["launchpad"] | None = None,
    lp_launch_type: Literal["local_mp", "local_mt"] = "local_mp",
    overwrite: bool = False,
    quiet: bool = False,
) -> Result:
    """Launches the graph, supervises it, and waits until every node has gone.

    Args:
        config: As for `run_experiment`.
        num_actors: Actor nodes, each with `config.num_envs` envs.
        launcher: What starts the nodes.
        lp_launch_type: A process for each node, or a thread for each.
        overwrite: Remove the run in the folder and start again.
        quiet: Show no progress.

    Raises:
        As `run_experiment` does, but a node's exception becomes a RunError that holds its traceback.
    """
    _check_choice("launcher", launcher or "launchpad", ["launchpad"])
    _check_choice("lp_launch_type", lp_launch_type, ["local_mp", "local_mt"])
    _require_launchpad()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_janitor.guard())
        forker = None
        if lp_launch_type == "local_mp":
            _portable.check(config)
            forker = stack.enter_context(contextlib.closing(_processes.Forker(_NODE_MODULES)))
        plan, interruption, display = stack.enter_context(_session(config, "launchpad", num_actors, overwrite, quiet))
        from rltoolkit.launch import _launchpad

        graph, logs = make_graph(config, plan), plan.workdir / _run_folder.LOGS
        workers = _launchpad.ProcessLauncher(graph, forker, logs) if forker else _launchpad.ThreadLauncher(graph)
        started_from = _saved_counters(plan).actor_steps
        with _native_output(plan, hide=True), contextlib.closing(workers):
            ending = _supervisor.Supervisor(graph, workers, interruption, display.watch, display.notice).run()
        _amend_summary(plan, ending, started_from)
        if ending.failure:
            raise (InputError if ending.failure.bad_input else RunError)(ending.failure.text)
        result = _run_folder.read_result(plan.workdir)
    return _conclude(result, interruption, display)


def make_distributed_experiment(config: ExperimentConfig, num_actors: int = 2, *, overwrite: bool = False) -> Any:
    """The graph as a plain `launchpad.Program`, to extend and to pass to `lp.launch`.

    It trains, checkpoints and stops by itself. Launchpad alone restarts nothing and exits with 0 even after a
    failure, so read `status` in summary.json, or use `run_distributed`.
    """
    _require_launchpad()
    from rltoolkit.launch import _launchpad

    plan = _preflight.make_plan(config, "launchpad", num_actors)
    with _preflight.claim_folder(config, plan, overwrite) as plan:
        graph = make_graph(config, plan, coordinator_takes_lock=True)
    return _launchpad.make_program(graph, lambda: _portable.check(config))


@contextlib.contextmanager
def _session(
    config: ExperimentConfig, launcher: str, num_actors: int, overwrite: bool, quiet: bool
) -> Iterator[tuple[Plan, _signals.Interruption, Display]]:
    """Checks the config, and holds the run folder, the signals and the display."""
    plan = _preflight.make_plan(config, launcher, num_actors)
    with (
        _signals.deferred() as interruption,
        _preflight.claim_folder(config, plan, overwrite) as plan,
        contextlib.closing(Display(plan.title, quiet)) as display,
    ):
        yield plan, interruption, display


def _native_output(plan: Plan, hide: bool) -> contextlib.AbstractContextManager[None]:
    log = plan.workdir / _run_folder.LOGS / "native.log"
    return _output.native_stderr_to(log) if hide else contextlib.nullcontext()


def _conclude(result: Result, interruption: _signals.Interruption, display: Display) -> Result:
    display.conclude(result.summary)
    interruption.reraise()
    return result


def _amend_summary(plan: Plan, ending: _supervisor.Ending, started_from: int) -> None:
    """Adds what only the supervisor knows, and stands in for a coordinator that could not write a summary."""
    path = plan.workdir / _run_folder.SUMMARY
    if ending.leader_finished and path.exists():
        summary = _files.read_versioned(path)
    elif ending.failure and ending.failure.bad_input:
        return
    else:
        status, error = ("failed", ending.failure.text) if ending.failure else ("interrupted", None)
        summary = Ledger(plan, _saved_counters(plan)).summary(status, error) | {"resumed_from_step": started_from}
    restarts = {
        "actor_restarts": ending.restarts["actor"],
        "graph_restarts": ending.restarts[_supervisor.GRAPH],
    }
    with contextlib.suppress(*[RunError] * bool(ending.failure)):  # the first error is the one to report
        if not (plan.workdir / _run_folder.CONFIG).exists():
            _files.write_json(plan.workdir / _run_folder.CONFIG, plan.record)
        _files.write_json(path, summary | restarts)


def _saved_counters(plan: Plan) -> Counters:
    return Counters.of(_checkpoints.newest(plan.workdir, lambda warning: None, only="policy"))


def _check_choice(name: str, value: str, known: list[str]) -> None:
    if value not in known:
        raise InputError(f"{name} cannot be {value!r}. {suggest(str(value), known)}")


def _require_launchpad() -> None:
    if importlib.util.find_spec("launchpad") is None:
        raise InputError(
            "Launchpad is not installed: it needs Python 3.10 on Linux x86-64. "
            "Use that Python (`make setup` builds it), or run in one process."
        )
