"""Imports the user's own code. Only the user can name it: a run folder may come from anyone."""

import dataclasses
import importlib
import importlib.machinery
import importlib.util
import os
import shlex
import sys
from typing import Any

from rltoolkit._errors import InputError, suggest
from rltoolkit.environments import NamedEnvironment


def locate(reference: str, flag: str) -> Any:
    """What `module:name` names."""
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
    _make_findable(name.rpartition(":")[0])
    return NamedEnvironment(name)


def check_recorded_env(name: Any, source: os.PathLike[str]) -> None:
    """Refuses an env that only a run's config.json names, if making it would import a module."""
    if not (isinstance(name, str) and name.isprintable()):
        raise InputError(f"In {source}, env_name must be one line of text, but it is {name!r:.80}.")
    module = name.rpartition(":")[0]
    if module and module not in sys.modules:
        raise InputError(
            f"The env in {source} needs the module {module!r}, and importing a module runs its code. "
            f"If you trust it, pass --env_name={shlex.quote(name)}"
        )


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
