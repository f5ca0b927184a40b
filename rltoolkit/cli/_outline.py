"""A built-in agent's hyperparameters without its code. Importing the agent loads JAX, which is too slow for --help."""

import ast
import dataclasses
import importlib.resources
from typing import Any, Literal

from rltoolkit._fields import Checked, param
from rltoolkit.agents import _registry

_NAMES = {"__name__": __name__, "dataclasses": dataclasses, "Checked": Checked, "Literal": Literal, "param": param}


def agent_fields(name: str) -> Any:
    """A dataclass that is built from only the field declarations in the agent's source."""
    try:
        module, class_name = _registry.AGENTS[name]
        source = ast.parse((importlib.resources.files("rltoolkit.agents") / f"{module}.py").read_text("utf-8"))
        outline = next(node for node in source.body if isinstance(node, ast.ClassDef) and node.name == class_name)
        outline.body = [node for node in outline.body if isinstance(node, ast.AnnAssign)]
        names = dict(_NAMES)
        exec(compile(ast.Module([outline], []), module, "exec"), names)
        return names[class_name]
    except (KeyError, OSError, NameError):  # no such agent, no source, or a declaration that needs its module
        return _registry.agent_class(name)
