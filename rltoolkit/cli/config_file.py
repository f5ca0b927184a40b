"""`--config=FILE`: flags from a TOML file, or from a run's config.json. The file is only ever data."""

import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from rltoolkit import toml
from rltoolkit.agents import registry
from rltoolkit.cli.flag_parser import Known
from rltoolkit.errors import InputError, suggest
from rltoolkit.fields import check_value, is_optional, read_float
from rltoolkit.run_folder import folders
from rltoolkit.run_folder.files import FORMAT_VERSION
from rltoolkit.settings import Settings

_ALIASES = {"max_num_actor_steps": "num_steps"}  # its name in ExperimentConfig and config.json
_FLAGS_ONLY = ("config", "overwrite")  # a file that overwrote would erase its run instead of resuming it
# What a run found out for itself, and wrote into config.json.
_FINDINGS = {"format_version", "rltoolkit_version", "run_id", "launches", "custom_networks", "code", "probe"}
_FINDINGS |= {"spec", "state", "rows", "tuned"}


class Recorded(NamedTuple):
    """A run's config.json. The user need not have written it, or even read it."""

    path: pathlib.Path
    values: dict[str, Any]  # by flag; without env_name if the env was made in code
    custom_networks: bool


def named_in(argv: Sequence[str]) -> str | None:
    """The value of the last --config."""
    paths = [
        following if word == "--config" else word.partition("=")[2]
        for word, following in zip(argv, [*argv[1:], ""], strict=False)
        if word.partition("=")[0] == "--config"
    ]
    return paths[-1] if paths else None


def agent_name(path: str) -> str | None:
    name = _load(path).get("agent_name")
    if not isinstance(name, str | None):
        raise InputError(f"In {path}, agent_name must be text, but it is {name!r:.80}.")
    if name and name.startswith("custom:"):
        raise InputError(f"{path} is of an agent that is not built in, {name[7:]}. Run the script that defines it.")
    if name is not None and name not in registry.AGENTS:
        raise InputError(f"In {path}, there is no agent named {name!r}. {suggest(name, registry.AGENTS)}")
    return name


def read(path: str, agent: str, known: Known) -> dict[str, Any] | Recorded:
    """The values by flag, of a file that the user wrote or of one that a run wrote."""
    if (named := agent_name(path)) and registry.AGENTS[named] != registry.AGENTS[agent]:
        raise InputError(f"{path} is for the agent {named!r}, not {agent!r}.")
    file, contents = _file(path), _load(path)
    contents.pop("agent_name", None)
    if "format_version" not in contents and file.name != folders.CONFIG:
        return _values(path, contents, agent, known)
    choices = _choices_of_run(path, contents)
    if "format_version" in contents and isinstance(choices.get("agent"), dict):
        from rltoolkit.run_folder import records  # which loads JAX

        complete = records.with_defaults(contents, registry.agent_class(agent))  # or a preset would fill the gaps
        choices = _choices_of_run(path, complete)
    values = _values(path, choices, agent, known)
    if launch := [flag for flag in values if flag != "env_name" and not _is_recorded(flag, known)]:
        raise InputError(f"In {path}, {launch[0]} is not allowed, because no run records it. Give it as a flag.")
    return Recorded(file, values, bool(contents.get("custom_networks")))


def _is_recorded(flag: str, known: Known) -> bool:
    return flag.startswith("agent.") or known[flag][0] is Settings


def _values(path: str, contents: dict[str, Any], agent: str, known: Known) -> dict[str, Any]:
    hyperparameters, values = contents.pop("agent", {}), {}
    if not isinstance(hyperparameters, dict):
        raise InputError(f'In {path}, agent must be a table. To name the agent, write agent_name = "{agent}".')
    for key, value in [*contents.items(), *[(f"agent.{name}", each) for name, each in hyperparameters.items()]]:
        flag = _ALIASES.get(key, key).replace("-", "_")
        if flag in _FLAGS_ONLY:
            raise InputError(f"In {path}, {key} is not allowed. Give it as a flag, --{flag}.")
        if flag not in known:
            raise InputError(f"In {path}, there is no setting {key!r}. {_nearest(flag, known)}")
        if flag in values:
            raise InputError(f"In {path}, {flag} is set twice. Remove one.")
        is_none = isinstance(value, str) and value.lower() == "none" and is_optional(*known[flag])  # TOML has no null
        values[flag] = check_value(*known[flag], None if is_none else value, f"In {path}, {key}")
    return values


def _file(path: str) -> pathlib.Path:
    file = pathlib.Path(path).expanduser()
    return file / folders.CONFIG if os.path.isdir(file) else file


def _load(path: str) -> dict[str, Any]:
    file = _file(path)
    try:
        text = file.read_text("utf-8-sig")
        is_json = text.lstrip().startswith("{") or file.suffix.lower() == ".json"
        if is_json:
            contents = json.loads(text, object_pairs_hook=_without_repeats, parse_float=read_float)
        else:
            contents = toml.loads(text, parse_float=read_float)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid {'JSON' if is_json else 'TOML'}: {error}.") from None
    if not (contents and isinstance(contents, dict)):
        raise InputError(f"{file} holds no settings. Give it some, as in `seed = 1`, or leave out --config.")
    return contents


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"{repeated[0]!r} is set twice")
    return dict(pairs)


def _choices_of_run(path: str, record: dict[str, Any]) -> dict[str, Any]:
    """What was chosen for a run, without what was found out about it."""
    if not isinstance(version := record.get("format_version", FORMAT_VERSION), int):
        raise InputError(f"In {path}, format_version must be a whole number, but it is {version!r:.80}.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this rltoolkit reads up to {FORMAT_VERSION}. Upgrade rltoolkit."
        )
    choices = {key: value for key, value in record.items() if key not in _FINDINGS}
    if choices.get("env_name") is None:  # the env was made in code
        choices.pop("env_name", None)
    return choices


def _nearest(flag: str, known: Known) -> str:
    """A key is often right, but in the wrong table."""
    name = flag.removeprefix("agent.")
    if name in known:
        return "Move it above [agent]."
    if f"agent.{name}" in known:
        return "Move it under [agent]."
    return suggest(flag, [*known, "agent_name", "agent"])
