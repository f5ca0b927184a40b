"""Imports the user's own code. Only the user can name it: a run folder may come from anyone."""

import contextlib
import dataclasses
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import pathlib
import shlex
import sys
from typing import Any

from rltoolkit.environments import NamedEnvironment
from rltoolkit.errors import InputError, suggest
from rltoolkit.system import disk


def locate(reference: str, flag: str) -> Any:
    """Imports the function, class or agent that `module:name` names. `flag` is for error messages."""
    module_name, _, name = reference.partition(":")
    if not (name.isidentifier() and all(part.isidentifier() for part in module_name.split("."))):
        raise InputError(f"{flag} must have the form module:name, as in my_project.envs:make, but it is {reference!r}.")
    _make_findable(module_name)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"{flag} needs the module {error.name!r}, which cannot be imported from here.") from None
    if not hasattr(module, name):
        public = [each for each in vars(module) if not each.startswith("_")]
        raise InputError(f"{flag}: the module {module_name} has no {name!r}. {suggest(name, public)}")
    if not (callable(found := getattr(module, name)) or dataclasses.is_dataclass(found)):
        raise InputError(f"{flag} must name a function or a class, but {reference} is {found!r:.80}.")
    return found


def environment(name: str) -> NamedEnvironment:
    """The env that the user has named. The module of a `module:Id` may be in the current folder."""
    module = name.rpartition(":")[0]
    _make_findable(module)
    if place := _place_of(module):
        with contextlib.suppress(OSError):  # the user then has to name it again
            disk.make_folder(_consent(place).parent)
            _consent(place).touch()
    return NamedEnvironment(name)


def check_recorded_env(name: Any, record: pathlib.Path) -> None:
    """Refuses the env in a run's config.json if it would import a module that the user has never named.

    A module inside the run folder must be named every time, because the folder may have been replaced.
    """
    if not (isinstance(name, str) and name.isprintable()):
        raise InputError(f"In {record}, env_name must be one line of text, but it is {name!r:.80}.")
    module = name.rpartition(":")[0]
    if not module or module in sys.modules:
        return
    place = _place_of(module)
    if not (place and os.path.exists(_consent(place)) and not place.is_relative_to(record.parent.resolve())):
        raise InputError(
            f"The env in {record} needs the module {module!r}, and importing a module runs its code. "
            f"If you trust it, pass --env_name={shlex.quote(name)} (in Python, import the module first)."
        )


def _place_of(module: str) -> pathlib.Path | None:
    """Where a module would be imported from, without its suffix. It imports nothing, not even the module's package."""
    package, *inner = module.split(".")
    if not all(part.isidentifier() for part in (package, *inner)):
        return None
    spec = importlib.machinery.PathFinder.find_spec(package, [*sys.path, os.getcwd()])
    if package not in sys.modules:
        spec = importlib.util.find_spec(package) or spec  # which also knows of editable installs
    if spec is None:
        return None
    root = next(iter(spec.submodule_search_locations or []), None) or os.path.splitext(str(spec.origin))[0]
    return pathlib.Path(root, *inner).resolve()


def _consent(place: pathlib.Path) -> pathlib.Path:
    """An empty file, which shows that this user has named the module on a command line."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(cache, "rltoolkit", "named_modules", hashlib.sha256(os.fsencode(place)).hexdigest())


def _make_findable(module_name: str) -> None:
    """Puts the current folder on the path only for a module that is there, and nowhere else.

    Libraries import plugins from every folder on the path, and this one may be a run folder.
    """
    package, here = module_name.partition(".")[0], os.getcwd()
    if not package.isidentifier() or package in sys.modules or importlib.util.find_spec(package):
        return
    importlib.invalidate_caches()
    if importlib.machinery.PathFinder.find_spec(package, [here]):
        sys.path.append(here)
