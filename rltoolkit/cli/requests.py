"""What a training command asks for, and where each of its values comes from.

Each of these overrides those before it: the presets, the run that is being resumed, the file of --config, the flags.
"""

import dataclasses
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rltoolkit.agents import registry
from rltoolkit.cli import config_file, flag_parser, outline, user_code
from rltoolkit.cli.config_file import Recorded
from rltoolkit.cli.flag_parser import Known
from rltoolkit.environments import names
from rltoolkit.errors import InputError
from rltoolkit.fields import Checked, check_value, param
from rltoolkit.run_folder import folders
from rltoolkit.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch(Checked):
    """The flags that are not part of a config."""

    config: str | None = param(None, "A TOML file of these flags, or a run's config.json. Flags override it.")
    env_name: str = param(
        "", "A Gymnasium id, module:Id, an Atari game such as Pong, or a suite's task such as doom_basic."
    )
    workdir: str | None = param(
        None, "The run folder. A run in it resumes, and keeps its values for flags left out. None: runs/AGENT_ENV_SEED."
    )
    overwrite: bool = param(False, "Replace the run in the run folder, and start again.")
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


GRAPH_OPTIONS = ("num_actors", "launcher", "ray_address", "lp_launch_type")  # the keywords of run_distributed
_GRAPH_SETTINGS = ("replay_shards", "num_learners", "inference_node", "cpus_per_actor", "accelerators_per_learner")


@dataclasses.dataclass(frozen=True)
class Request:
    """The sources of a run's values, each by flag.

    Attributes:
        agent_name: As the command line has it, such as `rainbow`.
        chosen: The user's own: flags, over a TOML file.
        copied: The run whose config.json was given as --config.
        resumed: The run that is in the run folder.
        script: The name of the script, if it makes the env itself.
    """

    agent_name: str
    chosen: Mapping[str, Any]
    copied: Recorded | None = None
    resumed: Recorded | None = None
    script: str | None = None

    def choosing(self, flags: Mapping[str, Any]) -> "Request":
        return dataclasses.replace(self, chosen={**self.chosen, **flags})

    def without(self, *flags: str) -> "Request":
        return dataclasses.replace(self, chosen={flag: each for flag, each in self.chosen.items() if flag not in flags})

    def resuming(self) -> "Request":
        """With the values of the run that it would resume, if there is one."""
        workdir = self.workdir()
        run = recorded_in(workdir, self.agent_name, self.chosen.get("overwrite", False))
        if run and not self.chosen.get("workdir"):  # the default folder is named after these two, so they are settled
            settled = {"env_name": self.task(), "seed": self.given().get("seed", Settings.seed)}
            run.values.update({flag: value for flag, value in settled.items() if flag in run.values})
            if self.task() is None:
                run.values.pop("env_name", None)
        return dataclasses.replace(self, resumed=run)

    def runs(self) -> list[Recorded]:
        return [run for run in (self.resumed, self.copied) if run]

    def given(self) -> dict[str, Any]:
        """Every value that is not a preset's."""
        return {flag: value for run in self.runs() for flag, value in run.values.items()} | dict(self.chosen)

    def task(self) -> str | None:
        """The name of the env. None if a script makes the env, and nothing says which it is."""
        default = None if self.script else registry.preset(self.agent_name, [])["env_name"]
        return self.given().get("env_name", default)

    def preset_tables(self) -> list[str]:
        """The tables of the agent's presets that apply on top of its default one."""
        task = self.task()
        return [] if task is None else registry.tables_among(self.agent_name, names.preset_keys(task))

    def presets(self) -> dict[str, Any]:
        distributed = self.chosen.get("run_distributed", False)
        preset = registry.preset(self.agent_name, self.preset_tables(), distributed=distributed)
        values = {f"agent.{name}": value for name, value in preset.pop("agent").items()} | preset
        return {flag: tuple(value) if isinstance(value, list) else value for flag, value in values.items()}

    def values(self) -> dict[str, Any]:
        return self.presets() | self.given()

    def workdir(self) -> str:
        name = f"{self.agent_name}_{self.task() or self.script}_{self.given().get('seed', Settings.seed)}"
        return self.chosen.get("workdir") or default_folder(name)

    def check(self) -> None:
        """Refuses code that the user has not named, and a run of another agent."""
        naming = [run for run in self.runs() if "env_name" in run.values]
        if naming and "env_name" not in self.chosen:
            user_code.check_recorded_env(naming[-1].values["env_name"], naming[-1].path)
        if self.resumed:
            self._check_form(self.resumed)

    def _check_form(self, resumed: Recorded) -> None:
        """Names such as `rainbow` are forms of one class, and config.json holds only the class.

        The run's values override the preset that makes the form, so `train rainbow` could go on with a plain DQN.
        """
        forms = [name for name, cls in registry.AGENTS.items() if cls == registry.AGENTS[self.agent_name]]
        values, agent_class = self.values(), registry.agent_class(self.agent_name)

        def departures(form: str) -> list[str]:
            """The switches in which the run differs from a form, though no flag asks for that."""
            asked = dataclasses.replace(self, agent_name=form, resumed=None).values()
            defaults = {f"agent.{each.name}": each.default for each in dataclasses.fields(agent_class)}
            switches = {flag: asked.get(flag, each) for flag, each in defaults.items() if isinstance(each, bool | str)}
            return [flag for flag, each in switches.items() if values.get(flag, each) != each]

        others = departures(self.agent_name)
        is_name_of_class = self.agent_name == agent_class.__name__.lower()  # which suits any of its forms
        if not is_name_of_class and len(others) > min(len(departures(form)) for form in forms):
            found = flag_parser.as_words({flag: resumed.values[flag] for flag in others})
            raise InputError(
                f"The run in {resumed.path.parent} is not one of {self.agent_name}: it has {' '.join(found)}. "
                "To resume it, pass those flags. Otherwise choose another --workdir."
            )


def read(agent_name: str, argv: Sequence[str], usage: str, own: Known | None = None) -> Request:
    """Reads the flags and --config. `own` are the flags that a command takes besides those of training."""
    wants_help = flag_parser.asks_for_help(argv)
    training = known_flags(outline.agent_fields(agent_name)) if wants_help else flags_of_agent(agent_name)
    known = {**(own or {}), **training}
    flags = flag_parser.read([word for word in argv if word not in flag_parser.HELP], known)
    for flag in ("workdir", "config"):
        if flags.get(flag) == "":  # as from an unset variable; the default folder may hold another run
            raise InputError(f"--{flag} is empty. Give it a path, or leave it out.")
    path = flags.pop("config", None)
    file = config_file.read(path, agent_name, training) if path else {}
    if isinstance(file, Recorded):
        if flags.get("overwrite") and "workdir" not in flags:  # rainbow's record, say, names the agent dqn
            raise InputError(f"{path} does not say which run folder to overwrite. Pass --workdir.")
        request = Request(agent_name, flags, copied=file)
    else:
        # A flag may switch off what the file asks for, as --norun_distributed does, and with it the file's details.
        switched_off = idle_flags(file, file | flags).keys() - idle_flags(file, file).keys()
        request = Request(agent_name, file).without(*switched_off).choosing(flags)
    if wants_help:
        flag_parser.show_help(
            usage, f"Defaults are those for {request.task()}.", flag_parser.describe(known, request.values())
        )
    return request


def known_flags(agent_class: Any) -> Known:
    settings = flag_parser.flags_of(Settings)
    run = {**flag_parser.flags_of(Launch), "num_steps": settings.pop("max_num_actor_steps"), **settings}
    return run | flag_parser.flags_of(agent_class, "agent.")


def flags_of_agent(agent_name: str) -> Known:
    return known_flags(registry.agent_class(agent_name))


def default_folder(name: str) -> str:
    return "runs/" + re.sub(r"[^\w.-]", "_", name)


def recorded_in(workdir: str | pathlib.Path, agent_name: str, overwrite: bool = False) -> Recorded | None:
    """The values of the run in a folder. None if this agent has nothing there to resume."""
    folder, known = pathlib.Path(workdir).expanduser(), flags_of_agent(agent_name)
    path, record = folder / folders.CONFIG, folders.record_to_resume(folder, overwrite)
    if record is None:
        return None
    if registry.AGENTS.get(record["agent_name"]) not in (None, registry.AGENTS[agent_name]):  # None: a subclass
        return None
    from rltoolkit.run_folder import records  # which loads JAX

    record = records.with_defaults(record, registry.agent_class(agent_name))
    values = {}
    for flag, (cls, name) in known.items():
        source = record["agent"] if flag.startswith("agent.") else record
        if name in source and (cls is not Launch or (flag == "env_name" and source[name] is not None)):
            values[flag] = check_value(cls, name, source[name], f"In {path}, {name}")
    return Recorded(path, values, bool(record["custom_networks"]))


def idle_flags(chosen: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, str]:
    """The chosen flags that would have no effect among these values, each with the flag that it lacks."""
    lacking = {}
    if not values.get("inference_node"):
        lacking["inference_deadline"] = "inference_node"
    if not values.get("run_distributed"):
        lacking |= dict.fromkeys([*GRAPH_OPTIONS, *_GRAPH_SETTINGS, "inference_deadline"], "run_distributed")
    if values.get("population", 1) == 1:
        lacking["population_fraction"] = "population"
        if values.get("opponents") != "past":  # whose versions are frozen once a period
            lacking["population_period"] = "population"
    neutral = {flag: getattr(Settings, flag, None) for flag in lacking} | {"num_actors": 1}
    return {flag: other for flag, other in lacking.items() if chosen.get(flag) not in (None, neutral[flag])}
