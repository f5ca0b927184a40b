"""Finds run folders, and groups those that are known to differ only in their seed."""

import pathlib
from collections.abc import Iterator, Sequence

from rltoolkit.errors import InputError
from rltoolkit.run_folder.folders import CONFIG
from rltoolkit.run_folder.stored_run import StoredRun

_TOPOLOGY = ("launcher", "num_actors")  # in summary.json
_LONGEST_LABEL = 90


def find(paths: Sequence[pathlib.Path]) -> list[StoredRun]:
    """Each path is a run folder, or a folder with runs below it, such as a sweep's."""
    found: dict[pathlib.Path, StoredRun] = {}
    for path in paths:
        if not (folders := list(_run_folders(path, depth=3))):
            raise InputError(f"{path} is not a run folder, and holds none: there is no {CONFIG} in it.")
        found |= {folder.resolve(): StoredRun(folder) for folder in folders}
    return list(found.values())


def _run_folders(path: pathlib.Path, depth: int) -> Iterator[pathlib.Path]:
    if (path / CONFIG).is_file():
        yield path
    elif depth and path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _run_folders(child, depth - 1)


def group(runs: Sequence[StoredRun]) -> dict[str, list[StoredRun]]:
    """By a label that says how each group differs from the others."""
    traits = [_traits(run) for run in runs]
    groups: dict[str, list[StoredRun]] = {}
    for run, own in zip(runs, traits, strict=True):
        peers = [each for each in traits if each["agent_name"] == own["agent_name"]]
        names = _varying(("agent_name", "env_name"), traits)
        settings = _varying([key for key in own if key not in names], peers)
        label = ", ".join([*[own[key] for key in names], *[f"{key}={own[key]}" for key in settings]])
        groups.setdefault(label or own["agent_name"], []).append(run)
    for label, members in list(groups.items()):
        parts = _known_alike(members)
        if len(parts) > 1:
            del groups[label]
            groups |= {_label_by_folder(part): part for part in parts}
    if max(map(len, groups)) > _LONGEST_LABEL:  # as between the presets of two tasks
        return {_label_by_folder(members): members for members in groups.values()}
    return groups


def _known_alike(runs: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Splits runs that have the same settings by what settings do not show: their code and their past."""
    parts: dict[str, list[StoredRun]] = {}
    for run in runs:
        record, code = run.record, run.record.get("code", {})
        env_is_known = record.get("env_name") or code.get("environment_factory")
        networks_are_known = not record.get("custom_networks") or code.get("network_factory")
        agent_is_known = "agent" not in code or code["agent"]
        launches = record.get("launches", [])
        earlier_code = [(each["end_step"], each["code"]) for each in launches if each.get("code") not in (None, code)]
        key = [[each for each in code.values() if each], record.get("state"), run.earlier_values, earlier_code]
        is_known = env_is_known and networks_are_known and agent_is_known
        parts.setdefault(repr(key) if is_known else str(run.folder), []).append(run)
    alike = []
    for part in parts.values():  # runs that share a seed differ in their code, if in anything
        has_repeats = len({run.record.get("seed") for run in part}) < len(part)
        alike += [[run] for run in part] if has_repeats else [part]
    return alike


def _label_by_folder(runs: Sequence[StoredRun]) -> str:
    return f"{runs[0].folder}, ..." if len(runs) > 1 else str(runs[0].folder)


def _varying(keys: Sequence[str], traits: Sequence[dict[str, str]]) -> list[str]:
    """A run from before a setting existed differs in it. One that is under way has not yet told its topology."""
    values = {key: {each.get(key) for each in traits if key in each or key not in _TOPOLOGY} for key in keys}
    return [key for key in keys if len(values[key]) > 1]


def _traits(run: StoredRun) -> dict[str, str]:
    topology = {key: run.summary[key] for key in _TOPOLOGY if key in run.summary}
    traits = {"agent_name": "", "env_name": "", **run.values, **topology}
    return {key: str(value).removeprefix("custom:") for key, value in traits.items()}
