"""The three ways to run a config."""

import contextlib
import importlib.util
import pathlib
from collections.abc import Callable
from typing import Any, Literal

from rltoolkit._errors import InputError, RunError, suggest
from rltoolkit.experiments import _preflight, _run_folder, _session
from rltoolkit.experiments._config import ExperimentConfig
from rltoolkit.experiments._graph import make_graph
from rltoolkit.experiments._plan import LOCAL, Plan
from rltoolkit.experiments._run_folder import Result
from rltoolkit.launch import _janitor, _local, _portable, _processes, _ray_session, _supervisor
from rltoolkit.launch._graph import Graph

# Imported once, before the nodes are forked. None of them may start a thread or touch a device.
_NODE_MODULES = ("rltoolkit.launch._launchpad", "rltoolkit.experiments._graph", "haiku", "optax")
_MakeWorkers = Callable[[Graph, pathlib.Path, Callable[[str], None]], Any]  # from a graph, logs/ and a way to notify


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
    with (
        _janitor.guard(),
        _session.hold(config, _preflight.make_plan(config, LOCAL), overwrite, quiet) as (plan, interruption, display),
    ):
        with _session.native_output(plan, hide=plan.replay == "reverb"):
            _local.run(make_graph(config, plan), interruption, display.watch)
        result = _run_folder.read_result(plan.workdir)
    return _session.conclude(result, interruption, display)


def run_distributed(
    config: ExperimentConfig,
    num_actors: int = 2,
    *,
    launcher: Literal["launchpad", "ray"] | None = None,
    ray_address: str | None = None,
    lp_launch_type: Literal["local_mp", "local_mt"] = "local_mp",
    overwrite: bool = False,
    quiet: bool = False,
) -> Result:
    """Launches the graph, supervises it, and waits until every node has gone.

    Args:
        config: As for `run_experiment`.
        num_actors: Actor nodes, each with `config.num_envs` envs.
        launcher: What starts the nodes. None: Launchpad where it is installed, else Ray.
        ray_address: The Ray cluster to join, as `HOST:PORT` or `auto`. None: the one that this program has
            joined with `ray.init`, or else a private one on this machine.
        lp_launch_type: Under Launchpad, a process for each node, or a thread for each.
        overwrite: Remove the run in the folder and start again.
        quiet: Show no progress.

    Raises:
        As `run_experiment` does, but a node's exception becomes a RunError that holds its traceback.
    """
    _check_choice("lp_launch_type", lp_launch_type, ["local_mp", "local_mt"])
    on_ray = choose_launcher(launcher, ray_address, lp_launch_type) == "ray"
    with contextlib.ExitStack() as stack:
        stack.enter_context(_janitor.guard())
        if on_ray:
            plan, make_workers = _prepare_ray(config, num_actors, ray_address, stack)
        else:
            plan, make_workers = _prepare_launchpad(config, num_actors, lp_launch_type, stack)
        plan, interruption, display = stack.enter_context(_session.hold(config, plan, overwrite, quiet))
        if on_ray and not (launcher or plan.on_cluster or quiet):
            display.notice("Launchpad is not installed (it needs Python 3.10), so Ray runs the nodes.")
        graph, started_from = make_graph(config, plan), _session.saved_counters(plan).actor_steps
        with (
            _session.native_output(plan, hide=True),
            contextlib.closing(make_workers(graph, plan.workdir / _run_folder.LOGS, display.notice)) as workers,
        ):
            ending = _supervisor.Supervisor(graph, workers, interruption, display.watch, display.notice).run()
        _session.amend_summary(plan, ending, started_from)
        if ending.failure:
            raise (InputError if ending.failure.bad_input else RunError)(ending.failure.text)
        result = _run_folder.read_result(plan.workdir)
    return _session.conclude(result, interruption, display)


def make_distributed_experiment(config: ExperimentConfig, num_actors: int = 2, *, overwrite: bool = False) -> Any:
    """The graph as a plain `launchpad.Program`, to extend and to pass to `lp.launch`.

    It trains, checkpoints and stops by itself. Launchpad alone restarts nothing and exits with 0 even after a
    failure, so read `status` in summary.json, or use `run_distributed`.
    """
    _require_launchpad()
    from rltoolkit.launch import _launchpad

    plan = _preflight.make_plan(config, "launchpad", num_actors)
    with _session.claim_folder(config, plan, overwrite) as plan:
        graph = make_graph(config, plan, coordinator_takes_lock=True)
    return _launchpad.make_program(graph, lambda: _portable.check(config))


def choose_launcher(launcher: str | None, ray_address: str | None, lp_launch_type: str) -> str:
    threads = lp_launch_type == "local_mt"
    if launcher is None:
        has_cluster = ray_address or (_ray_session.is_connected() and not threads)
        launcher = "launchpad" if not has_cluster and (threads or importlib.util.find_spec("launchpad")) else "ray"
    _check_choice("launcher", launcher, ["launchpad", "ray"])
    if launcher == "launchpad" and ray_address:
        raise InputError("Launchpad cannot join a Ray cluster. Leave out either launcher or ray_address.")
    if launcher == "ray" and threads:
        raise InputError("Ray runs each node in a process, so lp_launch_type cannot be local_mt. Leave it out.")
    return launcher


def _prepare_launchpad(
    config: ExperimentConfig, num_actors: int, launch_type: str, stack: contextlib.ExitStack
) -> tuple[Plan, _MakeWorkers]:
    _require_launchpad()
    forker = None
    if launch_type == "local_mp":
        _portable.check(config)
        forker = stack.enter_context(contextlib.closing(_processes.Forker(_NODE_MODULES)))
    plan = _preflight.make_plan(config, "launchpad", num_actors)
    if plan.num_learners > 1 and not forker:
        raise InputError("Each learner needs a process of its own, so num_learners cannot be above 1 under local_mt.")
    from rltoolkit.launch._launchpad import ProcessLauncher, ThreadLauncher

    return plan, lambda graph, logs, notify: ProcessLauncher(graph, forker, logs) if forker else ThreadLauncher(graph)


def _prepare_ray(
    config: ExperimentConfig, num_actors: int, address: str | None, stack: contextlib.ExitStack
) -> tuple[Plan, _MakeWorkers]:
    """All that can be refused is refused here, before the run folder is touched."""
    _ray_session.require(address)
    _portable.check(config)
    on_cluster = address is not None or _ray_session.is_connected()
    plan = _preflight.make_plan(config, "ray", num_actors, on_cluster)
    stack.enter_context(_ray_session.connect(address, plan.settings.startup_timeout))
    from rltoolkit.launch import _ray

    if on_cluster:
        _ray.check_room(make_graph(config, plan))
    return plan, lambda graph, logs, notify: _ray.RayLauncher(graph, logs, on_cluster, notify)


def _check_choice(name: str, value: str, known: list[str]) -> None:
    if value not in known:
        raise InputError(f"{name} cannot be {value!r}. {suggest(str(value), known)}")


def _require_launchpad() -> None:
    if importlib.util.find_spec("launchpad") is None:
        raise InputError(
            "Launchpad is not installed: it needs Python 3.10 on Linux x86-64. "
            "Use that Python (`make setup` builds it), or use Ray, which is the default without it."
        )
