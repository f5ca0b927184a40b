"""The three ways to run a config."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal

from rltoolkit import _streams
from rltoolkit._errors import InputError, RunError
from rltoolkit.experiments import _launchers, _preflight, _run_folder, _session
from rltoolkit.experiments._config import ExperimentConfig
from rltoolkit.experiments._graph import make_graph
from rltoolkit.experiments._plan import LOCAL, Plan
from rltoolkit.experiments._run_folder import Result
from rltoolkit.launch import _janitor, _local, _machine, _portable, _ray_session, _supervisor
from rltoolkit.launch._graph import Graph
from rltoolkit.launch._signals import Interruption
from rltoolkit.monitoring._display import Display


def run_experiment(config: ExperimentConfig, *, overwrite: bool = False, quiet: bool = False) -> Result:
    """Trains in this process, where breakpoints work and one seed gives one run.

    Args:
        config: If its run folder holds a run, that run is resumed.
        overwrite: Start again. The run in the folder goes when this one has saved its first update.
        quiet: Show no progress.

    Raises:
        InputError: The config, the env or the run folder cannot be used.
        RunError: The run could not go on. An exception from your own code is raised as it is.
        KeyboardInterrupt: Ctrl-C, after a checkpoint. SIGTERM raises SystemExit likewise.
    """
    with _guarded() as stack:
        config, plan = _plan(config, overwrite, LOCAL)
        plan, interruption, display = stack.enter_context(_session.hold(config, plan, overwrite, quiet))
        with _session.native_output(plan, hide=plan.replay == "reverb"):
            _local.run(make_graph(config, plan), interruption, display.watch)
        result = _session.result(plan)
    return _session.conclude(result, interruption, display)


def run_distributed(
    config: ExperimentConfig,
    num_actors: int = 2,
    *,
    launcher: Literal["launchpad", "processes", "ray"] | None = None,
    ray_address: str | None = None,
    lp_launch_type: Literal["local_mp", "local_mt"] = "local_mp",
    overwrite: bool = False,
    quiet: bool = False,
) -> Result:
    """Launches the graph, supervises it, and waits until every node has gone.

    Args:
        config: As for `run_experiment`.
        num_actors: Actor nodes, each with `config.num_envs` envs.
        launcher: What starts the nodes. None: Launchpad where it is installed, else plain processes.
        ray_address: The Ray cluster to join, as `HOST:PORT` or `auto`. None: the one that this program has
            joined with `ray.init`, or else a private one on this machine.
        lp_launch_type: On one machine, a process for each node, or a thread for each.
        overwrite: Start again. The run in the folder goes when this one has saved its first update.
        quiet: Show no progress.

    Raises:
        As `run_experiment` does, but a node's exception becomes a RunError that holds its traceback.
    """
    chosen = _launchers.choose_launcher(launcher, ray_address, lp_launch_type)
    on_ray, in_threads = chosen == "ray", lp_launch_type == "local_mt"
    if on_ray:
        _ray_session.require(ray_address)
    if not in_threads:
        _portable.check(config)
    with _guarded() as stack:
        if on_ray:
            config, plan = _plan(
                config, overwrite, chosen, num_actors, bool(ray_address) or _ray_session.is_connected()
            )
            make_workers = _launchers.on_ray(make_graph(config, plan), plan, ray_address, stack)
        else:
            make_workers = _launchers.on_this_machine(chosen, lp_launch_type, stack)
            config, plan = _plan(config, overwrite, chosen, num_actors)
        if in_threads:
            _launchers.check_threads(plan)
        plan, interruption, display = stack.enter_context(_session.hold(config, plan, overwrite, quiet))
        graph, logs = make_graph(config, plan), plan.workdir / _run_folder.LOGS
        with _session.native_output(plan, hide=on_ray or in_threads):
            result = _supervise(plan, graph, make_workers(graph, logs, display.notice), interruption, display)
    return _session.conclude(result, interruption, display)


def make_distributed_experiment(config: ExperimentConfig, num_actors: int = 2, *, overwrite: bool = False) -> Any:
    """The graph as a plain `launchpad.Program`, to extend and to pass to `lp.launch`.

    It trains, checkpoints and stops by itself. Launchpad restarts nothing, so any fault of a node ends the run. The
    launching process then prints the cause, and has a failing status when it exits.
    """
    _launchers.require_launchpad()
    from rltoolkit.launch import _launchpad

    with _guarded():
        config, checked = _plan(config, overwrite, "launchpad", num_actors)
    with _session.claim_folder(config, checked, overwrite):
        pass  # so that a folder which cannot be used is refused now

    def supervise(in_processes: bool, make_workers: Callable[[Graph, Interruption], _supervisor.Workers]) -> None:
        if in_processes:
            _portable.check(config)
        else:
            _launchers.check_threads(checked)
        with _guarded(), _session.hold(config, checked, overwrite, quiet=True) as (plan, interruption, display):
            graph = make_graph(config, plan)
            graph = dataclasses.replace(graph, limits=dataclasses.replace(graph.limits, max_restarts=0))
            _supervise(plan, graph, make_workers(graph, interruption), interruption, display)

    return _launchpad.make_program(make_graph(config, checked), supervise)


@contextlib.contextmanager
def _guarded() -> Iterator[contextlib.ExitStack]:
    """Within it no closed output is an error, and after it no process or temporary file of the run is left."""
    with _streams.guard(), _janitor.guard(), _machine.variables(_machine.shared_gpu()), contextlib.ExitStack() as stack:
        yield stack


def _plan(
    config: ExperimentConfig, overwrite: bool, launcher: str, num_actors: int = 1, on_cluster: bool = False
) -> tuple[ExperimentConfig, Plan]:
    config, stored_spec = _session.as_recorded(config, overwrite)
    with _janitor.adopting():  # the checks make envs
        return config, _preflight.make_plan(config, launcher, num_actors, on_cluster, stored_spec=stored_spec)


def _supervise(
    plan: Plan, graph: Graph, workers: _supervisor.Workers, interruption: Interruption, display: Display
) -> Result:
    with contextlib.closing(workers):
        started_from = _session.saved_counters(plan).actor_steps
        ending = _supervisor.Supervisor(graph, workers, interruption, display.watch, display.notice).run()
    _session.amend_summary(plan, ending, started_from)
    if ending.failure:
        raise (InputError if ending.failure.bad_input else RunError)(ending.failure.text)
    return _session.result(plan)
