"""Reads `--name=value` flags into the fields of `Checked` dataclasses, and describes them."""

import dataclasses
import shutil
import textwrap
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from rltoolkit._errors import InputError, suggest
from rltoolkit._fields import described_fields, parse

Known = Mapping[str, tuple[Any, str]]  # each flag's dataclass and field


def flags_of(cls: Any, prefix: str = "") -> dict[str, tuple[Any, str]]:
    return {prefix + name: (cls, name) for name in described_fields(cls)}


def read(argv: Sequence[str], known: Known) -> dict[str, Any]:
    """Takes `--name=value` and `--name value`; for a switch, `--name` and `--noname` too. The last one holds."""
    values, rest = {}, list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            raise InputError(f"Expected a flag such as --name=value, but got {word!r}.")
        flag, has_value, text = word[2:].partition("=")
        flag = flag.replace("-", "_")
        group, dot, name = flag.rpartition(".")
        negated = group + dot + name.removeprefix("no") if name.startswith("no") else flag.removeprefix("no")
        if flag not in known and not has_value and negated in known and _is_switch(*known[negated]):
            values[negated] = False
            continue
        if flag not in known:
            similar = [f"--{other}" for other in known if not dot or other.startswith(group + dot)]
            raise InputError(f"There is no flag --{flag}. {suggest(f'--{flag}', similar)}")
        if not has_value and _is_switch(*known[flag]):
            text = rest.pop(0) if rest and rest[0].lower() in ("true", "false") else "true"
        elif not has_value:
            if not rest or rest[0].startswith("--"):
                raise InputError(f"--{flag} needs a value, as in --{flag}=VALUE.")
            text = rest.pop(0)
        values[flag] = parse(*known[flag], text)
    return values


def describe(known: Known, defaults: Mapping[str, Any]) -> str:
    """Each flag with its default and meaning."""
    width, entries = min(shutil.get_terminal_size().columns, 110), []
    for flag, (cls, name) in known.items():
        default = defaults.get(flag, next(f.default for f in dataclasses.fields(cls) if f.name == name))
        shown = ",".join(map(str, default)) if isinstance(default, tuple | list) else str(default)
        choices = _choices(typing.get_type_hints(cls)[name])
        doc = described_fields(cls)[name].doc + (f" One of {', '.join(choices)}." if choices else "")
        head = f"  --{flag}={shown.lower() if default is None or isinstance(default, bool) else shown}"
        entries.append(f"{head}\n{textwrap.fill(doc, width, initial_indent=' ' * 6, subsequent_indent=' ' * 6)}")
    return "\n".join(entries)


def _is_switch(cls: Any, name: str) -> bool:
    return typing.get_type_hints(cls)[name] in (bool, bool | None)


def _choices(hint: Any) -> list[str]:
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for option in typing.get_args(hint) for choice in _choices(option)]
