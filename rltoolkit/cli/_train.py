"""`rltoolkit train`, and its parts for the baseline scripts."""

import dataclasses
import re
import sys
from collections.abc import Sequence
from typing import Any, Literal

from rltoolkit import experiments
from rltoolkit._errors import InputError
from rltoolkit._fields import Checked, param
from rltoolkit.agents import _registry
from rltoolkit.cli import _config_file, _flags, _outline
from rltoolkit.cli._exit import exit_codes
from rltoolkit.cli._flags import Known
from rltoolkit.environments import NamedEnvironment
from rltoolkit.experiments._config import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Launch(Checked):
    """The flags that are not part of a config."""

    config: str | None = param(None, "A TOML file of these flags, or a run's config.json. Flags override it.")
    env_name: str = param(
        "", "A Gymnasium id, module:Id, an Atari game such as Pong, or a suite's task such as doom_basic."
    )
    workdir: str | None = param(None, "The run folder; the same command resumes it. None: runs/AGENT_ENV_SEED.")
    overwrite: bool = param(False, "Remove the run in the run folder and start again.")
    quiet: bool = param(False, "Show no progress.")
    run_distributed: bool = param(False, "Run a graph of nodes rather than one process.")
    num_actors: int | None = param(None, "Actor nodes, when distributed. None: 2.", low=1)
    launcher: Literal["launchpad", "processes", "ray"] | None = param(
        None, "What starts the nodes. None: Launchpad where it is installed, else plain processes."
    )
    ray_address: str | None = param(None, "The Ray cluster to join, as HOST:PORT or auto. It chooses --launcher=ray.")
    lp_launch_type: Literal["local_mp", "local_mt"] | None = param(
        None, "A process or a thread for each node. None: local_mp."
    )


_DISTRIBUTED_ONLY = ("num_actors", "launcher", "ray_address", "lp_launch_type")


@dataclasses.dataclass(frozen=True)
class Flags:
    """A command line, over the presets for its agent and env.

    Attributes:
        env_name: For `NamedEnvironment`.
        hyperparameters: Keyword arguments for the agent.
        settings: Keyword arguments for `ExperimentConfig`.
    """

    env_name: str
    hyperparameters: dict[str, Any]
    settings: dict[str, Any]
    _launch: _Launch


def parse_flags(agent_name: str, argv: Sequence[str] | None = None) -> Flags:
    """Reads the flags of a built-in agent, by default from this process's command line. Exits on bad ones."""
    with exit_codes():
        given = read_given(
            agent_name, sys.argv[1:] if argv is None else argv, f"usage: rltoolkit train {agent_name} [FLAGS]"
        )
        warn_of_idle_flags(given)
        return make_flags(agent_name, given)


def train(config: experiments.ExperimentConfig, flags: Flags) -> experiments.Result:
    """Runs a config in the topology that the flags ask for. Exits with the right code unless it finishes."""
    launch = flags._launch
    with exit_codes():
        if not launch.run_distributed:
            return experiments.run_experiment(config, overwrite=launch.overwrite, quiet=launch.quiet)
        chosen = {name: getattr(launch, name) for name in _DISTRIBUTED_ONLY if getattr(launch, name) is not None}
        return experiments.run_distributed(config, overwrite=launch.overwrite, quiet=launch.quiet, **chosen)


def command(argv: Sequence[str]) -> None:
    agent_name, rest = split_agent(argv, "usage: rltoolkit train NAME [FLAGS]")
    flags = parse_flags(agent_name, rest)
    train(make_config(agent_name, flags), flags)


def split_agent(argv: Sequence[str], usage: str, own: Known | None = None) -> tuple[str, Sequence[str]]:
    """The agent's name, from the first word or else from --config, and the other words."""
    if argv and not argv[0].startswith("-"):
        return argv[0], argv[1:]
    if (path := _config_file.named_in(argv)) and (name := _config_file.agent_name(path)):
        return name, argv
    agents = f"NAME is one of {', '.join(_registry.AGENTS)}. With a NAME, --help lists every flag of training."
    if _flags.asks_for_help(argv):
        _flags.show_help(usage, agents, *([_flags.describe(own, {})] if own else []))
    raise InputError(f"Name an agent.\n{usage.splitlines()[0]}\n\n{agents}")


def known_flags(agent_class: Any) -> Known:
    settings = _flags.flags_of(Settings)
    run = {**_flags.flags_of(_Launch), "num_steps": settings.pop("max_num_actor_steps"), **settings}
    return run | _flags.flags_of(agent_class, "agent.")


def read_given(agent_name: str, argv: Sequence[str], usage: str, own: Known | None = None) -> dict[str, Any]:
    """The flags over the values of --config. `own` are the flags that a command takes besides those of training."""
    wants_help = _flags.asks_for_help(argv)
    training = known_flags(_outline.agent_fields(agent_name) if wants_help else _registry.agent_class(agent_name))
    known = {**(own or {}), **training}
    given = _flags.read([word for word in argv if word not in _flags.HELP], known)
    for flag in ("workdir", "config"):
        if given.get(flag) == "":  # as from an unset variable; the default folder may hold another run
            raise InputError(f"--{flag} is empty. Give it a path, or leave it out.")
    if path := given.pop("config", None):
        given = _config_file.read(path, agent_name, training, given)
    if wants_help:
        values = _with_presets(agent_name, given)
        _flags.show_help(usage, f"Defaults are those for {values['env_name']}.", _flags.describe(known, values))
    return given


def warn_of_idle_flags(given: dict[str, Any]) -> None:
    for flag in idle_flags(given):
        print(f"--{flag} has no effect without --run_distributed.", file=sys.stderr)


def idle_flags(given: dict[str, Any]) -> list[str]:
    """Those that were given, but that one process has no use for."""
    flags = () if given.get("run_distributed") else (*_DISTRIBUTED_ONLY, "replay_shards", "num_learners")
    idle = [flag for flag in flags if given.get(flag) not in (None, 1)]
    return idle + ["inference_node"] * bool(flags and given.get("inference_node"))


def make_flags(agent_name: str, given: dict[str, Any]) -> Flags:
    """Adds the presets, and checks the whole."""
    agent_class = _registry.agent_class(agent_name)
    known, values = known_flags(agent_class), _with_presets(agent_name, given)

    def fields_of(cls: Any) -> dict[str, Any]:
        return {known[flag][1]: value for flag, value in values.items() if known[flag][0] is cls}

    launch, hyperparameters, settings = _Launch(**fields_of(_Launch)), fields_of(agent_class), fields_of(Settings)
    agent_class(**hyperparameters)  # reports a bad value here, without a traceback
    name = re.sub(r"[^\w.-]", "_", f"{agent_name}_{launch.env_name}_{Settings(**settings).seed}")
    return Flags(launch.env_name, hyperparameters, {**settings, "workdir": launch.workdir or f"runs/{name}"}, launch)


def make_config(agent_name: str, flags: Flags) -> experiments.ExperimentConfig:
    agent = _registry.agent_class(agent_name)(**flags.hyperparameters)
    return experiments.ExperimentConfig(
        agent=agent, environment_factory=NamedEnvironment(flags.env_name), **flags.settings
    )


def _with_presets(agent_name: str, given: dict[str, Any]) -> dict[str, Any]:
    env_name = given.get("env_name", _registry.preset(agent_name, [])["env_name"])
    tables = [NamedEnvironment(env_name).suite, env_name]
    preset = _registry.preset(agent_name, tables, distributed=given.get("run_distributed", False))
    return {f"agent.{name}": value for name, value in preset.pop("agent").items()} | preset | given
