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
from rltoolkit.cli import _flags
from rltoolkit.cli._exit import exit_codes
from rltoolkit.environments import NamedEnvironment
from rltoolkit.experiments._config import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Launch(Checked):
    """The flags that are not part of a config."""

    env_name: str = param(
        "", "A Gymnasium id, module:Id, an Atari game such as Pong, or a suite's task such as doom_basic."
    )
    workdir: str | None = param(None, "The run folder; the same command resumes it. None: runs/AGENT_ENV_SEED.")
    overwrite: bool = param(False, "Remove the run in the run folder and start again.")
    quiet: bool = param(False, "Show no progress.")
    run_distributed: bool = param(False, "Run a graph of nodes rather than one process.")
    num_actors: int | None = param(None, "Actor nodes, when distributed. None: 2.", low=1)
    launcher: Literal["launchpad", "ray"] | None = param(
        None, "What starts the nodes. None: Launchpad where it is installed, else Ray."
    )
    ray_address: str | None = param(None, "The Ray cluster to join, as HOST:PORT or auto. None: a private one.")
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
    argv = sys.argv[1:] if argv is None else argv
    with exit_codes():
        agent_class = _registry.agent_class(agent_name)
        settings = _flags.flags_of(Settings)
        known = {**_flags.flags_of(_Launch), "num_steps": settings.pop("max_num_actor_steps"), **settings}
        known |= _flags.flags_of(agent_class, "agent.")
        given = _flags.read([word for word in argv if word not in ("-h", "--help")], known)
        values = _with_presets(agent_name, given)
        if "-h" in argv or "--help" in argv:
            print(f"usage: rltoolkit train {agent_name} [FLAGS]\n\nDefaults are those for {values['env_name']}.\n")
            print(_flags.describe(known, values))
            sys.exit(0)

        def fields_of(cls: Any) -> dict[str, Any]:
            return {known[flag][1]: value for flag, value in values.items() if known[flag][0] is cls}

        launch = _Launch(**fields_of(_Launch))
        for flag in _DISTRIBUTED_ONLY:
            if given.get(flag) is not None and not launch.run_distributed and (flag, given[flag]) != ("num_actors", 1):
                print(f"--{flag} has no effect without --run_distributed.", file=sys.stderr)
        hyperparameters, seed = fields_of(agent_class), Settings(**fields_of(Settings)).seed
        agent_class(**hyperparameters)  # reports a bad value here, without a traceback
        name = re.sub(r"[^\w.-]", "_", f"{agent_name}_{launch.env_name}_{seed}")
        return Flags(
            launch.env_name,
            hyperparameters,
            {**fields_of(Settings), "workdir": launch.workdir or f"runs/{name}"},
            launch,
        )


def train(config: experiments.ExperimentConfig, flags: Flags) -> experiments.Result:
    """Runs a config in the topology that the flags ask for. Exits with the right code unless it finishes."""
    launch = flags._launch
    with exit_codes():
        if not launch.run_distributed:
            return experiments.run_experiment(config, overwrite=launch.overwrite, quiet=launch.quiet)
        chosen = {name: getattr(launch, name) for name in _DISTRIBUTED_ONLY if getattr(launch, name) is not None}
        return experiments.run_distributed(config, overwrite=launch.overwrite, quiet=launch.quiet, **chosen)


def command(argv: Sequence[str]) -> None:
    if not argv or argv[0].startswith("-"):
        usage = f"usage: rltoolkit train NAME [--help] [FLAGS]\n\nNAME is one of {', '.join(_registry.AGENTS)}."
        if argv and argv[0] in ("-h", "--help"):
            return print(usage)
        raise InputError(f"Name an agent.\n{usage}")
    flags = parse_flags(argv[0], argv[1:])
    agent = _registry.agent_class(argv[0])(**flags.hyperparameters)
    factory = NamedEnvironment(flags.env_name)
    train(experiments.ExperimentConfig(agent=agent, environment_factory=factory, **flags.settings), flags)
    return None


def _with_presets(agent_name: str, given: dict[str, Any]) -> dict[str, Any]:
    env_name = given.get("env_name", _registry.preset(agent_name, [])["env_name"])
    tables = [NamedEnvironment(env_name).suite, env_name]
    preset = _registry.preset(agent_name, tables, distributed=given.get("run_distributed", False))
    return {f"agent.{name}": value for name, value in preset.pop("agent").items()} | preset | given
