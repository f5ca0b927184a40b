"""Carries a node, and the user's code in it, to another process."""

import dataclasses
import functools
import importlib
import inspect
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle

from rltoolkit.errors import InputError


def check(value: Any, path: str = "config") -> None:
    """Refuses a value that cannot be pickled, naming the innermost variable at fault."""
    error = _pickling_error(value)
    if error is None:
        return
    seen = {id(value)}
    while culprit := next((p for p in _parts(value) if id(p[1]) not in seen and _pickling_error(p[1])), None):
        path, value = path + culprit[0], culprit[1]
        seen.add(id(value))
    raise InputError(
        f"The config cannot be sent to other processes: {path} holds a {type(value).__name__} ({error}). "
        "Create it inside the factory, or read the value that you need from it before you define the factory."
    )


def _pickling_error(value: Any) -> Exception | None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        return error
    return None


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(value):
        names = {name for code in _code_objects(value.__code__) for name in code.co_names}
        captured = {name: value.__globals__[name] for name in sorted(names) if name in value.__globals__}
        defaults = {name: parameter.default for name, parameter in inspect.signature(value).parameters.items()}
        for name, part in {**inspect.getclosurevars(value).nonlocals, **captured, **defaults}.items():
            yield f", whose captured variable `{name}`", part
    elif inspect.ismethod(value):
        yield ".__self__", value.__self__
    elif isinstance(value, functools.partial):
        yield from [("", value.func), (".args", value.args), (".keywords", value.keywords)]
    elif isinstance(value, dict | list | tuple):
        yield from ((f"[{key!r}]", v) for key, v in (value.items() if isinstance(value, dict) else enumerate(value)))
    elif not type(value).__module__.startswith("absl."):
        yield from ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())


def _code_objects(code: Any) -> Iterator[Any]:
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _code_objects(constant)


@dataclasses.dataclass(frozen=True)
class _Pickled:
    data: bytes
    path: list[str]
    flags: dict[str, tuple[str, bytes]] | None  # each changed or script-defined absl flag's module and value


class Portable:
    """Holds a value. In another process it first sets variables, and restores the sender's `sys.path` and absl flags.

    Unpickling imports the user's modules. Without the variables, one that makes a JAX array would start a GPU in every
    node. Without the rest, a module beside the script would not import, and its flags would have their defaults.
    """

    def __init__(self, value: Any, environment: Mapping[str, str]) -> None:
        self._value, self._environment = value, environment

    def __reduce__(self) -> tuple[Any, ...]:
        path = [os.path.abspath(entry) for entry in sys.path]
        return Portable, (_Pickled(cloudpickle.dumps(self._value), path, _changed_flags()), self._environment)

    @property
    def was_sent(self) -> bool:
        return isinstance(self._value, _Pickled)

    def load(self, first_on_path: str | None = None) -> Any:
        if isinstance(self._value, _Pickled):
            pickled = self._value
            _apply_environment(self._environment)
            launchpad = os.path.join("launchpad", "nodes", "python")  # it would shadow a user's node.py
            sys.path[:] = pickled.path + [p for p in sys.path if p not in pickled.path and not p.endswith(launchpad)]
            if first_on_path and os.path.isdir(first_on_path):
                sys.path.insert(0, first_on_path)
            if pickled.flags is not None:
                _restore_flags(pickled.flags)
            self._value = pickle.loads(pickled.data)
        return self._value


def _apply_environment(environment: Mapping[str, str]) -> None:
    """Sets variables in a process that may have imported JAX, but has not used it."""
    os.environ.update(environment)
    if "JAX_PLATFORMS" in environment and "jax" in sys.modules:  # it is read on import
        sys.modules["jax"].config.update("jax_platforms", environment["JAX_PLATFORMS"])


def _changed_flags() -> dict[str, tuple[str, bytes]] | None:
    flags = getattr(sys.modules.get("absl.flags"), "FLAGS", None)
    if flags is None or not flags.is_parsed():
        return None
    script = {flag.name for flag in flags.get_flags_for_module(sys.argv[0])}  # which no other process runs
    changed = [name for name in flags if name in script or flags[name].value != flags[name].default]
    return {name: (flags.find_module_defining_flag(name, ""), cloudpickle.dumps(flags[name].value)) for name in changed}


def _restore_flags(changed: dict[str, tuple[str, bytes]]) -> None:
    from absl import flags

    for name, (module, value) in changed.items():
        if name not in flags.FLAGS and all(part.isidentifier() for part in module.split(".")) and module != "__main__":
            importlib.import_module(module)
        if name not in flags.FLAGS:  # defined by the script itself, which does not run here
            flags.DEFINE_string(name, None, "")
        flags.FLAGS[name].value = pickle.loads(value)
    flags.FLAGS.mark_as_parsed()
