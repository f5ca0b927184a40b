"""The flags of `rltoolkit train`, for a script that builds its own config, as those in examples/baselines do."""

import dataclasses
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

from rltoolkit import experiments
from rltoolkit.agents import registry
from rltoolkit.cli import training_flags
from rltoolkit.cli.commands.train import run
from rltoolkit.cli.exits import exit_codes
from rltoolkit.core import addon
from rltoolkit.environments import NamedEnvironment
from rltoolkit.errors import InputError
from rltoolkit.experiments.config import ExperimentConfig
from rltoolkit.experiments.requests import user_code
from rltoolkit.experiments.requests.request import Request
from rltoolkit.fields import as_text
from rltoolkit.settings import Settings


class Flags:
    """A script's command line, on top of the preset for its agent and env. `parse_flags` makes it.

    Attributes:
        env_name: For `NamedEnvironment`.
        seed: For the config.
        workdir: For the config. Without --workdir, it is `runs/AGENT_ENV_SEED`.
        run_distributed: Whether to call `run_distributed` or `run_experiment`.
        num_actors: For `run_distributed`.
        launch_options: The other keyword arguments for whichever of the two it is, such as `overwrite`.
    """

    def __init__(self, request: Request) -> None:
        request.check()
        agent_class, values, launch = registry.agent_class(request.agent_name), request.values(), request.launch()
        self._request = request
        self.env_name: str = launch.env_name
        self._hyperparameters = request.fields_of(agent_class, values)
        agent_class(**self._hyperparameters)  # reports a bad value now, without a traceback
        self._num_steps: int = values.get("num_steps", Settings.max_num_actor_steps)
        self.seed: int = request.seed()
        self.workdir: str = request.workdir()
        self._settings = request.fields_of(Settings, values)
        self._settings |= {"max_num_actor_steps": self._num_steps, "workdir": self.workdir}
        self.run_distributed: bool = launch.run_distributed
        self.num_actors: int = launch.actors
        self.launch_options: dict[str, Any] = launch.options()
        # What a script never reads it has written itself, even where its value happens to equal the preset's.
        self._has_read_hyperparameters = self._has_read_num_steps = False

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """Keyword arguments for the agent."""
        self._has_read_hyperparameters = True
        return self._hyperparameters

    @property
    def num_steps(self) -> int:
        """For the config's `max_num_actor_steps`."""
        self._has_read_num_steps = True
        return self._num_steps

    @property
    def settings(self) -> dict[str, Any]:
        """Keyword arguments for `ExperimentConfig`: the budget, the folder, and all that flags or the preset give."""
        self._has_read_num_steps = True
        return self._settings

    def complete(self, config: ExperimentConfig) -> ExperimentConfig:
        """The script's config, with the values that the script could not know or has left out.

        The script sets the agent, `max_num_actor_steps`, `seed` and `workdir`. Any other setting comes from its flag,
        or else from the script, or else from the preset.

        If the run folder holds a run, then each value that no flag gives, and that the script has not changed, is
        the run's own. If the script makes its own env, the run has no task's preset, and a folder of its own.

        Unless --quiet is given, it prints where the values come from.

        Raises:
            InputError: A flag would have no effect, or the config cannot continue the run in the folder.
        """
        _check_type(config)
        self._refuse_overridden_flags(config)
        chosen = self._request.fields_of(Settings, self._request.chosen)
        left_out = {
            name: value
            for name, value in self._settings.items()
            if name not in ("max_num_actor_steps", "seed", "workdir")
            and (name in chosen or getattr(config, name) == getattr(Settings, name))
        }
        request = self._request_for(config)
        if config.seed != self.seed:  # the default folder is named after it
            request = request.choosing({"seed": config.seed})
        return self._settle(dataclasses.replace(config, **left_out), request)

    def _refuse_overridden_flags(self, config: ExperimentConfig) -> None:
        """A script's own folder is the worst case: `--workdir=new --overwrite` would erase the run in it."""
        in_config = {f"agent.{name}": getattr(config.agent, name) for name in addon.hyperparameters(config.agent)}
        in_config |= {"num_steps": config.max_num_actor_steps, "seed": config.seed, "workdir": config.workdir}
        factory = config.environment_factory
        if isinstance(factory, NamedEnvironment) and self.env_name not in factory.name:  # it may add a prefix
            in_config["env_name"] = factory.name
        for flag, value in self._request.chosen.items():
            if flag not in in_config or in_config[flag] == value:
                continue
            if flag == "workdir" and config.workdir and pathlib.Path(config.workdir).is_relative_to(value):
                continue
            raise InputError(
                f"--{flag}={as_text(value)} has no effect, because the script's config has {as_text(in_config[flag])}. "
                "Leave the flag out, or make the script take that value from its flags."
            )

    def _settle(self, config: ExperimentConfig, request: Request) -> ExperimentConfig:
        """Works the values out again, now that the script's env and run folder are known."""
        first, final = self._request, Flags(request.resuming())

        def updates(part: object, owner: type) -> dict[str, Any]:
            """Only a value that is still what `parse_flags` gave is replaced. Any other is the script's choice."""
            old, new = (each.fields_of(owner, each.values()) for each in (first, final._request))
            defaults = {name: getattr(type(part), name) for name in {**old, **new}}
            unchanged = [name for name in defaults if getattr(part, name) == old.get(name, defaults[name])]
            return {name: new.get(name, defaults[name]) for name in unchanged}

        settings = updates(config, Settings)
        if not self._has_read_num_steps:
            settings.pop("max_num_actor_steps", None)
        agent, agent_class = addon.innermost(config.agent), registry.agent_class(first.agent_name)
        if self._has_read_hyperparameters and isinstance(agent, agent_class):
            settings["agent"] = addon.with_values(config.agent, updates(agent, agent_class))
        config = dataclasses.replace(config, **settings)
        if str(config.workdir) == self.workdir:
            config = dataclasses.replace(config, workdir=final.workdir)
        if config.environment_factory == NamedEnvironment(self.env_name):
            config = dataclasses.replace(config, environment_factory=user_code.environment(final.env_name))
        final._request.check_config(config)
        if not self.launch_options["quiet"]:
            print(final._request.describe_sources())
        return config

    def _request_for(self, config: ExperimentConfig) -> Request:
        """The request, with the run folder and the env that the script has chosen."""
        request, factory = self._request, config.environment_factory
        if config.workdir is None:  # the run gets a new folder, so there is nothing to resume
            request = request.choosing({"workdir": os.devnull})
        elif str(config.workdir) != self.workdir:
            request = request.choosing({"workdir": str(config.workdir)})
        if not isinstance(factory, NamedEnvironment):
            return dataclasses.replace(request, script=pathlib.Path(sys.argv[0]).stem.strip("-") or "script")
        if factory.name != self.env_name and "env_name" not in request.chosen:
            return request.choosing({"env_name": factory.name})
        return request


def parse_flags(agent_name: str, argv: Sequence[str] | None = None) -> Flags:
    """Reads the flags of `rltoolkit train AGENT_NAME`. On a bad one it prints the cause, and exits with 2.

    Args:
        agent_name: A built-in agent, such as `dqn`.
        argv: The words of the command line. None: those of this process.
    """
    with exit_codes():
        usage = f"usage: rltoolkit train {agent_name} [FLAGS]"
        values = training_flags.read(agent_name, sys.argv[1:] if argv is None else argv, usage)
        return Flags(Request.from_flags(agent_name, values))


def train(config: ExperimentConfig, flags: Flags) -> experiments.Result:
    """Runs a config that was built with `**flags.settings`, in one process or distributed, as the flags ask.

    A resumed run keeps its values, as with `Flags.complete`. A run that does not finish exits, as with `exit_codes`.
    """
    with exit_codes():
        _check_type(config)
        if flags.launch_options["overwrite"]:
            flags._refuse_overridden_flags(config)
        return run(flags._settle(config, flags._request_for(config)), flags._request.launch())


def _check_type(config: object) -> None:
    if not isinstance(config, ExperimentConfig):
        raise InputError(f"Expected an ExperimentConfig, but got {config!r:.80}.")
