"""Values from files: the user's TOML file of flags, and a run's config.json. A file is only ever data."""

import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from rltoolkit import toml
from rltoolkit.agents import registry
from rltoolkit.errors import InputError, suggest
from rltoolkit.experiments.requests.flags import Launch, training_flags
from rltoolkit.fields import Flag, check_value, is_optional, read_float
from rltoolkit.run_folder import folders
from rltoolkit.run_folder.files import FORMAT_VERSION

_NOT_IN_TOML = ("config", "overwrite")  # a file that overwrote would erase its run instead of resuming it
# The entries of config.json that describe a run, and that nobody chose.
_DESCRIPTIONS = {"format_version", "rltoolkit_version", "run_id", "launches", "custom_networks", "code", "probe"}
_DESCRIPTIONS |= {"spec", "state", "rows", "tuned"}


class Recorded(NamedTuple):
    """A run's config.json. The user need not have written it, or even read it, so it is not trusted as flags are."""

    path: pathlib.Path
    values: dict[str, Any]  # by flag; without env_name if the env was made in code
    custom_networks: bool


def agent_name_in(path: str) -> str | None:
    """The agent that the file of --config names, if it names one."""
    file = _file(path)
    return _agent_name(file, _load(file))


def read(path: str, agent_name: str) -> dict[str, Any] | Recorded:
    """The values in the file of --config, by flag. A .toml file is the user's own, and a .json file is a run's."""
    file = _file(path)
    contents = _load(file)
    if (named := _agent_name(file, contents)) and registry.AGENTS[named] != registry.AGENTS[agent_name]:
        raise InputError(f"{file} is for the agent {named!r}, not {agent_name!r}.")
    contents.pop("agent_name", None)
    if not isinstance(contents.get("agent", {}), dict):
        raise InputError(f'In {file}, agent must be a table. To name the agent, write agent_name = "{agent_name}".')
    return _read_json(file, contents, agent_name) if _is_json(file) else _read_toml(file, contents, agent_name)


def run_to_resume(workdir: str | pathlib.Path, agent_name: str, overwrite: bool = False) -> Recorded | None:
    """The values of the run in a folder. None if this agent has nothing there to resume."""
    folder = pathlib.Path(workdir).expanduser()
    record = folders.record_to_resume(folder, overwrite)
    if record is None:
        return None
    if registry.AGENTS.get(record["agent_name"]) not in (None, registry.AGENTS[agent_name]):  # None: a subclass
        return None
    values = record["agent"]
    while isinstance(values.get("agent"), dict):  # flags are for the agent inside any add-ons
        values = values["agent"]
    return _recorded(folder / folders.CONFIG, _with_defaults({**record, "agent": values}, agent_name), agent_name)


def _read_toml(file: pathlib.Path, contents: Mapping[str, Any], agent_name: str) -> dict[str, Any]:
    known, values = training_flags(agent_name), {}
    for key, value in _flat(contents).items():
        if key in _NOT_IN_TOML:
            raise InputError(f"In {file}, {key} is not allowed. Give it as a flag, --{key}.")
        if key not in known:
            raise _no_such_setting(file, key, known)
        is_none = isinstance(value, str) and value.lower() == "none" and is_optional(*known[key])  # TOML has no null
        values[key] = check_value(*known[key], None if is_none else value, f"In {file}, {key}")
    return values


def _read_json(file: pathlib.Path, record: Mapping[str, Any], agent_name: str) -> Recorded:
    version = record.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int):
        raise InputError(f"In {file}, format_version must be a whole number, but it is {version!r:.80}.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {version}, and this rltoolkit reads up to {FORMAT_VERSION}. Upgrade rltoolkit."
        )
    known, recorded_flags = training_flags(agent_name), _recorded_flags(agent_name)
    for key in _flat(record):
        if key in recorded_flags or key in _DESCRIPTIONS:
            continue
        if key in known and known[key].owner is Launch:
            raise InputError(f"In {file}, {key} is not allowed, because no run records it. Give it as a flag.")
        raise _no_such_setting(file, key, recorded_flags)
    if "format_version" in record and "agent" in record:  # or a preset would fill in what an older version lacked
        record = _with_defaults(record, agent_name)
    run = _recorded(file, record, agent_name)
    has_default = hasattr(registry.agent_class(agent_name), "default_num_envs")
    if has_default and record.get("env_name") and record.get("num_envs", 1) is None:
        run.values["num_envs"] = 1  # which is what the run had, whatever the agent's default is
    return run


def _recorded(path: pathlib.Path, record: Mapping[str, Any], agent_name: str) -> Recorded:
    known, entries = training_flags(agent_name), _flat(record)
    if entries.get("env_name") is None:  # the env was made in code
        entries.pop("env_name", None)
    values = {
        flag: check_value(*known[flag], entries[key], f"In {path}, {key}")
        for key, flag in _recorded_flags(agent_name).items()
        if key in entries
    }
    return Recorded(path, values, bool(record.get("custom_networks")))


def _recorded_flags(agent_name: str) -> dict[str, str]:
    """The flags that a run records, by their keys in config.json."""
    flags = [flag for flag, field in training_flags(agent_name).items() if field.owner is not Launch]
    return {"max_num_actor_steps" if flag == "num_steps" else flag: flag for flag in ["env_name", *flags]}


def _with_defaults(record: Mapping[str, Any], agent_name: str) -> dict[str, Any]:
    from rltoolkit.run_folder import records  # which loads JAX

    return records.with_defaults(record, registry.agent_class(agent_name))


def _flat(contents: Mapping[str, Any]) -> dict[str, Any]:
    """With each entry of the table `agent` as `agent.NAME`."""
    hyperparameters = {f"agent.{name}": value for name, value in contents.get("agent", {}).items()}
    return {key: value for key, value in contents.items() if key != "agent"} | hyperparameters


def _agent_name(file: pathlib.Path, contents: Mapping[str, Any]) -> str | None:
    name = contents.get("agent_name")
    if not isinstance(name, str | None):
        raise InputError(f"In {file}, agent_name must be text, but it is {name!r:.80}.")
    if name and name.startswith("custom:"):
        own = name.removeprefix("custom:")
        raise InputError(f"{file} is of an agent that is not built in, {own}. Run the script that defines it.")
    if name is not None and name not in registry.AGENTS:
        raise InputError(f"In {file}, there is no agent named {name!r}. {suggest(name, registry.AGENTS)}")
    return name


def _file(path: str) -> pathlib.Path:
    file = pathlib.Path(path).expanduser()
    if os.path.isdir(file):
        return file / folders.CONFIG
    if file.suffix.lower() not in (".toml", ".json"):
        raise InputError(f"--config must be a .toml file, a run's config.json or a run folder, but it is {path!r}.")
    return file


def _is_json(file: pathlib.Path) -> bool:
    return file.suffix.lower() == ".json"


def _load(file: pathlib.Path) -> dict[str, Any]:
    try:
        text = file.read_text("utf-8-sig")
        if _is_json(file):
            contents = json.loads(text, object_pairs_hook=_without_repeats, parse_float=read_float)
        else:
            contents = toml.loads(text, parse_float=read_float)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid {'JSON' if _is_json(file) else 'TOML'}: {error}.") from None
    if not (contents and isinstance(contents, dict)):
        raise InputError(f"{file} holds no settings. Give it some, as in `seed = 1`, or leave out --config.")
    return contents


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"{repeated[0]!r} is set twice")
    return dict(pairs)


def _no_such_setting(file: pathlib.Path, key: str, known: Mapping[str, Flag | str]) -> InputError:
    """A key is often right, but in the wrong table."""
    name = key.removeprefix("agent.")
    if name in known:
        fix = "Move it above [agent]."
    elif f"agent.{name}" in known:
        fix = "Move it under [agent]."
    elif key == "max_num_actor_steps":
        fix = "Its flag is num_steps."
    else:
        fix = suggest(key, [*known, "agent_name", "agent"])
    return InputError(f"In {file}, there is no setting {key!r}. {fix}")
