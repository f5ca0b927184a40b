"""What a training command asks for, and where each of its values comes from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rltoolkit.agents import registry
from rltoolkit.environments import NamedEnvironment
from rltoolkit.errors import InputError, suggest
from rltoolkit.experiments import presets
from rltoolkit.experiments.config import ExperimentConfig
from rltoolkit.experiments.requests import config_file, flags, user_code
from rltoolkit.experiments.requests.config_file import Recorded
from rltoolkit.fields import as_words, check_value
from rltoolkit.settings import Settings


@dataclasses.dataclass(frozen=True)
class Request:
    """The sources of a run's values. Values are keyed by their flags, such as `num_steps` and `agent.n_step`.

    Attributes:
        agent_name: As the command line has it, such as `rainbow`.
        chosen: The user's own values: the flags, on top of a TOML file.
        copied: The run whose config.json was given as --config.
        resumed: The run that is in the run folder.
        script: The name of the script, if it makes the env itself.
    """

    agent_name: str
    chosen: Mapping[str, Any]
    copied: Recorded | None = None
    resumed: Recorded | None = None
    script: str | None = None

    @classmethod
    def from_flags(cls, agent_name: str, values: Mapping[str, Any]) -> "Request":
        """Checks each value, and reads the file that `config` names."""
        known, chosen = flags.training_flags(agent_name), {}
        for flag, value in values.items():
            if flag not in known:
                raise InputError(f"There is no flag {flag!r}. {suggest(flag, known)}")
            if flag in ("workdir", "config") and value == "":  # as from an unset variable of the shell
                raise InputError(f"--{flag} is empty. Give it a path, or leave it out.")
            chosen[flag] = check_value(*known[flag], value, flag)
        path = chosen.pop("config", None)
        file = config_file.read(path, agent_name) if path else {}
        if isinstance(file, Recorded):
            if chosen.get("overwrite") and "workdir" not in chosen:  # rainbow's record, say, names the agent dqn
                raise InputError(f"{path} does not say which run folder to overwrite. Pass --workdir.")
            return cls(agent_name, chosen, copied=file)
        # A flag may switch off what the file asks for, as --norun_distributed does, and with it the file's details.
        switched_off = flags.without_effect(file, file | chosen).keys() - flags.without_effect(file, file).keys()
        return cls(agent_name, file).without(*switched_off).choosing(chosen)

    def choosing(self, values: Mapping[str, Any]) -> "Request":
        return dataclasses.replace(self, chosen={**self.chosen, **values})

    def without(self, *names: str) -> "Request":
        return dataclasses.replace(self, chosen={flag: each for flag, each in self.chosen.items() if flag not in names})

    def resuming(self) -> "Request":
        """With the values of the run that it would resume, if there is one."""
        run = config_file.run_to_resume(self.workdir(), self.agent_name, self.chosen.get("overwrite", False))
        if run and not self.chosen.get("workdir"):  # the default folder is named after these two, so they are settled
            settled = {"env_name": self.env_name(), "seed": self.seed()}
            run.values.update({flag: value for flag, value in settled.items() if flag in run.values})
            if self.env_name() is None:
                run.values.pop("env_name", None)
        return dataclasses.replace(self, resumed=run)

    def given(self) -> dict[str, Any]:
        """The values from the runs and from the user."""
        return {flag: value for run in self._runs() for flag, value in run.values.items()} | dict(self.chosen)

    def values(self) -> dict[str, Any]:
        """The given values, on top of the preset's. A flag that is not here has its default."""
        return self._preset() | self.given()

    def env_name(self) -> str | None:
        """None if a script makes the env, and nothing says which it is."""
        default = None if self.script else registry.preset(self.agent_name, [])["env_name"]
        return self.given().get("env_name", default)

    def seed(self) -> int:
        return self.given().get("seed", Settings.seed)

    def workdir(self) -> str:
        default = presets.default_workdir(self.agent_name, self.env_name() or self.script, self.seed())
        return self.chosen.get("workdir") or default

    def launch(self) -> flags.Launch:
        return flags.Launch(**self.fields_of(flags.Launch, self.values()))

    def fields_of(self, owner: type, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the values that are for one dataclass, as its keyword arguments."""
        known = flags.training_flags(self.agent_name)
        return {known[flag].name: value for flag, value in values.items() if known[flag].owner is owner}

    def config(self) -> ExperimentConfig:
        """The config of a command that has no script around it."""
        self.check()
        launch, given = self.launch(), self.given()
        config = presets.preset(
            self.agent_name,
            launch.env_name,
            distributed=launch.run_distributed,
            hyperparameters=self.fields_of(registry.agent_class(self.agent_name), given),
            environment_factory=user_code.environment(launch.env_name),
            workdir=self.workdir(),
            **self.fields_of(Settings, given),
        )
        self.check_config(config)
        return config

    def check(self) -> None:
        """Refuses code that the user has not named, a run of another agent, and a flag that needs --run_distributed."""
        runs_with_env = [run for run in self._runs() if "env_name" in run.values]
        if runs_with_env and "env_name" not in self.chosen:
            user_code.check_recorded_env(runs_with_env[-1].values["env_name"], runs_with_env[-1].path)
        if self.resumed:
            self._check_form(self.resumed)
        useless = flags.without_effect(self.chosen, self.values())  # a script may yet supply what the others need
        flags.refuse({flag: needed for flag, needed in useless.items() if needed == "run_distributed"})

    def check_config(self, config: ExperimentConfig) -> None:
        """Refuses a config that lacks the code of a run that it takes values from, or in which a flag has no effect."""
        has_named_env = isinstance(config.environment_factory, NamedEnvironment)
        for run in self._runs():
            if has_named_env and "env_name" not in {**run.values, **self.chosen}:
                raise InputError(
                    f"The run of {run.path} made its env in code, which the file does not hold. "
                    "Pass --env_name, or run the script that made it."
                )
            if run.custom_networks and config.network_factory is None:
                raise InputError(
                    f"The run of {run.path} had networks of its own, which the file does not hold. "
                    "Run a script that gives ExperimentConfig the same network_factory."
                )
        flags.refuse(flags.without_effect(self.chosen, self.values() | dataclasses.asdict(config._settings())))

    def describe_sources(self) -> str:
        """Says which preset the run takes, unless the values of an earlier run replace all of it."""
        if tables := presets.tables_for(self.agent_name, self.env_name()):
            preset = f"Preset: {self.agent_name} for {' and '.join(tables)}."
        else:
            env = self.env_name() or "an env that the script makes"
            preset = f"Preset: none for {env}, so {self.agent_name} has its defaults."
        if not self._runs():
            return preset
        if not self._preset().keys() - self.given().keys() - {"env_name"}:
            preset = "Preset: none."
        return f"{preset} Flags left out have the values in {self._runs()[-1].path}."

    def _runs(self) -> list[Recorded]:
        return [run for run in (self.resumed, self.copied) if run]

    def _preset(self) -> dict[str, Any]:
        tables = presets.tables_for(self.agent_name, self.env_name())
        preset = registry.preset(self.agent_name, tables, distributed=self.chosen.get("run_distributed", False))
        values = {f"agent.{name}": value for name, value in preset.pop("agent").items()} | preset
        return {flag: tuple(value) if isinstance(value, list) else value for flag, value in values.items()}

    def _check_form(self, resumed: Recorded) -> None:
        """Refuses to go on as `rainbow`, say, with a run that is more like another form of DQN.

        Such names share one class, and config.json holds only the class. The run's values override the preset that
        makes the form, so nothing else would notice.
        """
        agent_class, values = registry.agent_class(self.agent_name), self.values()
        if self.agent_name == agent_class.__name__.lower():  # the name of the class suits all of its forms
            return
        defaults = {f"agent.{field.name}": field.default for field in dataclasses.fields(agent_class)}
        switches = {flag: default for flag, default in defaults.items() if isinstance(default, bool | str)}

        def differences_from(form: str) -> list[str]:
            wanted = switches | dataclasses.replace(self, agent_name=form, resumed=None).values()
            return [flag for flag in switches if values.get(flag, wanted[flag]) != wanted[flag]]

        forms = [name for name in registry.AGENTS if registry.AGENTS[name] == registry.AGENTS[self.agent_name]]
        differences = differences_from(self.agent_name)
        if any(len(differences_from(form)) < len(differences) for form in forms):
            found = as_words({flag: resumed.values[flag] for flag in differences})
            raise InputError(
                f"The run in {resumed.path.parent} is not one of {self.agent_name}: it has {' '.join(found)}. "
                "To resume it, pass those flags. Otherwise choose another --workdir."
            )
