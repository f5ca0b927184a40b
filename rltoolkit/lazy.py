"""Exports that load on first use, so that `--help` and the nodes without a model never import JAX."""

import importlib
from collections.abc import Mapping
from typing import Any


def export(package: str, name: str, homes: Mapping[str, str]) -> Any:
    """Serves a package's `__getattr__`. `homes` maps each lazy name to the submodule that defines it."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
