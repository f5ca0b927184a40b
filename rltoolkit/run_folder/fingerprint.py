"""Tells whether two runs had the same code, without storing any of it."""

import hashlib
import types
from typing import Any

import cloudpickle


def fingerprint(code: Any) -> str | None:
    """A digest of a factory, with the values that it has captured. None if they cannot be read.

    A class, or a function that can be imported, counts by its name alone.
    """
    digest = hashlib.sha256()
    try:
        _Pickler(types.SimpleNamespace(write=digest.update)).dump(code)
    except Exception:  # pickling runs the user's code, which may raise anything
        return None
    return digest.hexdigest()[:16]


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        """Left to itself, cloudpickle gives each class of a script a random id."""
        return f"{value.__module__}.{value.__qualname__}" if isinstance(value, type) else None
