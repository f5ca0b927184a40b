"""Converts environments to one batched form of dm_env, and turns names into factories."""

from rltoolkit.environments._batched import BatchedEnvironment
from rltoolkit.environments._factory import to_batched
from rltoolkit.environments._names import NamedEnvironment

__all__ = ["BatchedEnvironment", "NamedEnvironment", "to_batched"]
