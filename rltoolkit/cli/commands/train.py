"""`rltoolkit train`, and its parts for the baseline scripts."""

import dataclasses
import os
import pathlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rltoolkit import experiments
from rltoolkit.agents import registry
from rltoolkit.cli import config_file, flag_parser, requests, user_code
from rltoolkit.cli.exit_codes import exit_codes
from rltoolkit.cli.flag_parser import Known
from rltoolkit.cli.requests import Launch, Request
from rltoolkit.cli.requests import known_flags as known_flags
from rltoolkit.environments import NamedEnvironment
from rltoolkit.errors import InputError
from rltoolkit.experiments.config import ExperimentConfig, Settings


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
    _launch: Launch
    _request: Request


def parse_flags(agent_name: str, argv: Sequence[str] | None = None) -> Flags:
    """Reads the flags of a built-in agent, by default from this process's command line. Exits on bad ones."""
    with exit_codes():
        usage = f"usage: rltoolkit train {agent_name} [FLAGS]"
        return make_flags(requests.read(agent_name, sys.argv[1:] if argv is None else argv, usage))


def train(config: ExperimentConfig, flags: Flags) -> experiments.Result:
    """Runs a config in the topology that the flags ask for. Exits with the right code unless it finishes.

    Where the config holds a default or a preset's value that no flag asked for, a resumed run keeps its own value.
    If the config has an env of its own, the preset and the default run folder are those of that env.
    """
    with exit_codes():
        request = _with_choices_of_script(flags._request, config).resuming()
        final = make_flags(request)
        return _run(_revised(config, flags._request, final), final)


def command(argv: Sequence[str]) -> None:
    agent_name, rest = split_agent(argv, "usage: rltoolkit train NAME [FLAGS]")
    flags = make_flags(requests.read(agent_name, rest, f"usage: rltoolkit train {agent_name} [FLAGS]").resuming())
    _run(make_config(flags), flags)


def split_agent(argv: Sequence[str], usage: str, own: Known | None = None) -> tuple[str, Sequence[str]]:
    """The agent's name, from the first word or else from --config, and the other words."""
    if argv and not argv[0].startswith("-"):
        return argv[0], argv[1:]
    if (path := config_file.named_in(argv)) and (name := config_file.agent_name(path)):
        return name, argv
    agents = f"NAME is one of {', '.join(registry.AGENTS)}. With a NAME, --help lists every flag of training."
    if flag_parser.asks_for_help(argv):
        flag_parser.show_help(usage, agents, *([flag_parser.describe(own, {})] if own else []))
    raise InputError(f"Name an agent.\n{usage.splitlines()[0]}\n\n{agents}")


def make_flags(request: Request) -> Flags:
    """Sorts the values by what they configure, and checks them."""
    request.check()
    agent_class = registry.agent_class(request.agent_name)
    known, values = known_flags(agent_class), request.values()
    idle = requests.idle_flags(request.chosen, values)  # a script may yet supply a setting, but not the topology
    _refuse_idle({flag: other for flag, other in idle.items() if other == "run_distributed"})

    def fields_of(cls: Any) -> dict[str, Any]:
        return {known[flag][1]: value for flag, value in values.items() if known[flag][0] is cls}

    launch, hyperparameters, settings = Launch(**fields_of(Launch)), fields_of(agent_class), fields_of(Settings)
    agent_class(**hyperparameters)  # reports a bad value here, without a traceback
    return Flags(launch.env_name, hyperparameters, {**settings, "workdir": request.workdir()}, launch, request)


def make_config(flags: Flags) -> ExperimentConfig:
    """The config of a command that has no script around it."""
    agent = registry.agent_class(flags._request.agent_name)(**flags.hyperparameters)
    config = ExperimentConfig(agent=agent, environment_factory=user_code.environment(flags.env_name), **flags.settings)
    _check_config(config, flags._request)
    return config


def _describe_sources(request: Request) -> str:
    """Which preset the run takes, if the values of an earlier run leave room for one."""
    tables, runs = request.preset_tables(), request.runs()
    if tables:
        preset = f"Preset: {request.agent_name} for {' and '.join(tables)}."
    else:
        task = request.task() or "an env that the script makes"
        preset = f"Preset: none for {task}, so {request.agent_name} has its defaults."
    if not runs:
        return preset
    kept = f"Flags left out have the values in {runs[-1].path}."
    from_preset = request.presets().keys() - request.given().keys() - {"env_name"}
    return f"{preset} {kept}" if from_preset else f"Preset: none. {kept}"


def _run(config: ExperimentConfig, flags: Flags) -> experiments.Result:
    launch = flags._launch
    if not launch.quiet:
        print(_describe_sources(flags._request))
    if not launch.run_distributed:
        return experiments.run_experiment(config, overwrite=launch.overwrite, quiet=launch.quiet)
    options = {name: getattr(launch, name) for name in requests.GRAPH_OPTIONS if getattr(launch, name) is not None}
    return experiments.run_distributed(config, overwrite=launch.overwrite, quiet=launch.quiet, **options)


def _check_config(config: ExperimentConfig, request: Request) -> None:
    """Refuses a config that lacks the code of a run that it takes values from, or in which a flag has no effect."""
    named_env = isinstance(config.environment_factory, NamedEnvironment)
    for run in request.runs():
        if named_env and "env_name" not in {**run.values, **request.chosen}:
            raise InputError(
                f"The run of {run.path} made its env in code, which the file does not hold. "
                "Pass --env_name, or run the script that made it."
            )
        if run.custom_networks and config.network_factory is None:
            raise InputError(
                f"The run of {run.path} had networks of its own, which the file does not hold. "
                "Run a script that gives ExperimentConfig the same network_factory."
            )
    _refuse_idle(requests.idle_flags(request.chosen, request.values() | dataclasses.asdict(config._settings())))


def _refuse_idle(idle: Mapping[str, str]) -> None:
    for flag, other in idle.items():
        raise InputError(f"--{flag} has no effect without --{other}. Add that flag, or leave this one out.")


def _with_choices_of_script(request: Request, config: ExperimentConfig) -> Request:
    """`parse_flags` could not yet know which env and which run folder the script would use."""
    if not isinstance(config, ExperimentConfig):
        raise InputError(f"Expected an ExperimentConfig, but got {config!r:.80}.")
    if config.workdir is None:  # the run gets a new folder, so there is nothing to resume
        request = request.choosing({"workdir": os.devnull})
    elif str(config.workdir) != request.workdir():
        request = request.choosing({"workdir": str(config.workdir)})
    factory = config.environment_factory
    if not isinstance(factory, NamedEnvironment):
        return dataclasses.replace(request, script=pathlib.Path(sys.argv[0]).stem.strip("-") or "script")
    if factory.name != request.task() and "env_name" not in request.chosen:
        return request.choosing({"env_name": factory.name})
    return request


def _revised(config: ExperimentConfig, first: Request, final: Flags) -> ExperimentConfig:
    """The config with the final values in place of the first ones. Any that the script has changed stay as they are."""
    known, old, new = requests.flags_of_agent(first.agent_name), first.values(), final._request.values()

    def changes_to(part: Any) -> dict[str, Any]:
        changes = {}
        for flag, (cls, name) in known.items():
            if isinstance(part, cls) and getattr(part, name) == old.get(flag, default := getattr(type(part), name)):
                changes[name] = new.get(flag, default)
        return changes

    agent: Any = config.agent
    changes = changes_to(config) | {"agent": dataclasses.replace(agent, **changes_to(agent))}
    if str(config.workdir) == first.workdir():
        changes["workdir"] = final.settings["workdir"]
    if config.environment_factory == NamedEnvironment(old["env_name"]):
        changes["environment_factory"] = user_code.environment(final.env_name)
    config = dataclasses.replace(config, **changes)
    _check_config(config, final._request)
    return config
