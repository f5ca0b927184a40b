"""A built-in agent's hyperparameters without its code. Importing the agent loads JAX, which is too slow for --help."""

import ast
import dataclasses
import importlib.resources
from collections.abc import Iterator
from typing import Any, Literal

from rltoolkit.agents import registry
from rltoolkit.fields import Checked, param

_NAMES = {"__name__": __name__, "dataclasses": dataclasses, "Checked": Checked, "Literal": Literal, "param": param}


def agent_fields(name: str) -> Any:
    """A dataclass that is built from only the field declarations in the agent's source."""
    try:
        module, class_name = registry.AGENTS[name]
        source = _statements(f"rltoolkit.agents.{module}")
        outline = next(node for node in source if isinstance(node, ast.ClassDef) and node.name == class_name)
        outline.body = [node for node in outline.body if isinstance(node, ast.AnnAssign)]
        used = {node.id for node in ast.walk(outline) if isinstance(node, ast.Name)} - _NAMES.keys()
        names = dict(_NAMES)
        exec(compile(ast.Module([*_aliases(source, used), outline], []), module, "exec"), names)
        return names[class_name]
    except (KeyError, OSError, NameError):  # no such agent, no source, or a declaration that needs its module
        return registry.agent_class(name)


def _statements(module: str) -> list[ast.stmt]:
    path = importlib.resources.files("rltoolkit") / f"{module.removeprefix('rltoolkit.').replace('.', '/')}.py"
    return ast.parse(path.read_text("utf-8")).body


def _aliases(source: list[ast.stmt], names: set[str]) -> Iterator[ast.stmt]:
    """The assignments to these names, such as a shared `Literal`, here or in the modules that they come from."""
    for node in source:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in names:
            yield node
        elif isinstance(node, ast.ImportFrom) and (imported := names & {alias.name for alias in node.names}):
            yield from _aliases(_statements(str(node.module)), imported)
