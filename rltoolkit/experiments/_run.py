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
from rltoolkit.launch import _janitor, _local, _output, _portable, _signals, _supervisor
from rltoolkit.monitoring._display import Display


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
    plan = _preflight.make_plan(config, LOCAL)
    with _session(config, plan, overwrite, quiet, plan.replay == "reverb") as (plan, interruption, display):
        _local.run(make_graph(config, plan), interruption, display.watch)
    return _conclude(plan, interruption, display)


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
    launchpad = _import_launchpad()
    threads = lp_launch_type == "local_mt"
    if not threads:
        _portable.check(config)
    plan = _preflight.make_plan(config, "launchpad", num_actors)
    with _session(config, plan, overwrite, quiet, threads) as (plan, interruption, display):
        graph = make_graph(config, plan)
        with contextlib.closing(launchpad.Launcher(graph, threads, plan.workdir / _run_folder.LOGS)) as workers:
            ending = _supervisor.Supervisor(graph, workers, interruption, display.watch, display.notice).run()
        _amend_summary(plan, ending)
    if ending.failure:
        raise (InputError if ending.failure.bad_input else RunError)(ending.failure.text)
    return _conclude(plan, interruption, display)


def make_distributed_experiment(config: ExperimentConfig, num_actors: int = 2, *, overwrite: bool = False) -> Any:
    """The graph as a plain `launchpad.Program`, to extend and to pass to `lp.launch`.

    It trains, checkpoints and stops by itself. Launchpad alone restarts nothing and exits with 0 even after a
    failure, so read `status` in summary.json, or use `run_distributed`.
    """
    launchpad = _import_launchpad()
    plan = _preflight.make_plan(config, "launchpad", num_actors)
    with _preflight.claim_folder(config, plan, overwrite) as plan:
        graph = make_graph(config, plan, coordinator_takes_lock=True)
    return launchpad.make_program(graph, lambda: _portable.check(config))


@contextlib.contextmanager
def _session(
    config: ExperimentConfig, plan: Plan, overwrite: bool, quiet: bool, hide_native_output: bool
) -> Iterator[tuple[Plan, _signals.Interruption, Display]]:
    with contextlib.ExitStack() as stack:
        plan = stack.enter_context(_preflight.claim_folder(config, plan, overwrite))
        stack.enter_context(_janitor.guard())
        interruption = stack.enter_context(_signals.deferred())
        if hide_native_output:
            stack.enter_context(_output.native_stderr_to(plan.workdir / _run_folder.LOGS / "native.log"))
        nodes = "one process" if plan.launcher == LOCAL else f"{plan.launcher}, {plan.num_actors} actors"
        title = f"{type(config.agent).__name__} on {plan.record['env_name'] or 'your env'}"
        display = Display(f"{title}: {nodes} × {plan.num_envs} envs, {plan.replay} replay, in {plan.workdir}", quiet)
        yield plan, interruption, stack.enter_context(contextlib.closing(display))


def _conclude(plan: Plan, interruption: _signals.Interruption, display: Display) -> Result:
    result = _run_folder.read_result(plan.workdir)
    display.conclude(result.summary)
    interruption.reraise()
    return result


def _amend_summary(plan: Plan, ending: _supervisor.Ending) -> None:
    """Adds what only the supervisor knows, and stands in for a coordinator that could not write a summary."""
    path = plan.workdir / _run_folder.SUMMARY
    if ending.leader_finished and path.exists():
        summary = _files.read_versioned(path)
    elif ending.failure and ending.failure.bad_input:
        return
    else:
        saved = _checkpoints.newest(plan.workdir, lambda warning: None, only="policy")
        ledger = Ledger(plan, Counters(**saved.counters) if saved else Counters())
        summary = ledger.summary(*(("failed", ending.failure.text) if ending.failure else ("interrupted", None)))
    restarts = {
        "actor_restarts": ending.restarts["actor"],
        "graph_restarts": ending.restarts[_supervisor.GRAPH],
    }
    with contextlib.suppress(*[RunError] * bool(ending.failure)):  # the first error is the one to report
        if not (plan.workdir / _run_folder.CONFIG).exists():
            _files.write_json(plan.workdir / _run_folder.CONFIG, plan.record)
        _files.write_json(path, summary | restarts)


def _check_choice(name: str, value: str, known: list[str]) -> None:
    if value not in known:
        raise InputError(f"{name} cannot be {value!r}. {suggest(str(value), known)}")


def _import_launchpad() -> Any:
    if importlib.util.find_spec("launchpad") is None:
        raise InputError(
            "Launchpad is not installed: it needs Python 3.10 on Linux x86-64. "
            "Use that Python (`make setup` builds it), or run in one process."
        )
    from rltoolkit.launch import _launchpad

    return _launchpad
