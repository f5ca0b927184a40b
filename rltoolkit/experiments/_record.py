"""config.json: what a run is, and which changes to it can be resumed."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

import rltoolkit
from rltoolkit._errors import InputError
from rltoolkit._fields import described_fields
from rltoolkit.agents import _jax, _registry
from rltoolkit.agents._model import Model
from rltoolkit.environments import NamedEnvironment
from rltoolkit.experiments import _format_1
from rltoolkit.experiments._config import ExperimentConfig, Settings
from rltoolkit.experiments._files import FORMAT_VERSION
from rltoolkit.experiments._population._rules import Rules
from rltoolkit.specs import ArraySpec, EnvironmentSpec, Tree


def describe(config: ExperimentConfig, model: Model, rules: Rules) -> dict[str, Any]:
    """Plain JSON. Factories are code, so only their presence is recorded."""
    agent: Any = config.agent
    factory, spec, schema = config.environment_factory, model.env_spec, model.row_format.schema
    record = {
        "format_version": FORMAT_VERSION,
        "rltoolkit_version": rltoolkit.__version__,
        "agent_name": _registry.name_of(agent),
        "agent": {field.name: getattr(agent, field.name) for field in dataclasses.fields(agent)},
        "env_name": factory.name if isinstance(factory, NamedEnvironment) else None,
        "custom_networks": config.network_factory is not None,
        **dataclasses.asdict(config._settings()),
        "tuned": {name: rules.values[name] for name in rules.ranges},  # with member 0's first values
        "spec": {
            "observations": _encode(spec.observations),
            "actions": _encode(spec.actions),
            "frame_stack": spec.frame_stack,
        },
        "state": {name: _shape(leaf.dtype, leaf.shape) for name, leaf in _jax.named_arrays(model.state_shapes).items()},
        "rows": {
            "windows": repr(model.table.windows),
            **{name: _shape(part[name].base, part[name].shape) for part in schema[:2] for name in part.names or ()},
        },
    }
    return json.loads(json.dumps(record, default=lambda value: getattr(value, "__qualname__", type(value).__name__)))


def environment_spec(record: Mapping[str, Any]) -> EnvironmentSpec:
    spec = record["spec"]
    return EnvironmentSpec(_decode(spec["observations"]), _decode(spec["actions"]), spec["frame_stack"])


def with_defaults(record: Mapping[str, Any], agent: Any) -> dict[str, Any]:
    """A setting or hyperparameter that has been added since the record was written had its default then."""

    def defaults(cls: Any) -> dict[str, Any]:
        described = described_fields(cls)
        return json.loads(json.dumps({f.name: f.default for f in dataclasses.fields(cls) if f.name in described}))

    return {**defaults(Settings), **record, "agent": defaults(agent) | record["agent"]}


def as_recorded(given: Any, recorded: Mapping[str, Any]) -> Any:
    """A config or an agent, with the run's own values where it leaves unset what once had another default."""
    unset = [name for name in _format_1.defaults(type(given)) if getattr(given, name) is None]
    values = {name: recorded[name] for name in unset if recorded.get(name) is not None}
    return dataclasses.replace(given, **values) if values else given


def check_agent(record: Mapping[str, Any], agent: Any) -> None:
    """Refuses an agent to which the saved policy would mean something else."""
    saved = with_defaults(record, agent)["agent"]
    given = json.loads(json.dumps({name: getattr(agent, name) for name in _fixed(agent)}))
    if changes := differences({name: saved[name] for name in given}, given, "agent."):
        raise InputError("This agent is not the run's:\n  " + "\n  ".join(changes) + "\nGive it the run's values.")


def check_resume(old: Mapping[str, Any], new: Mapping[str, Any], agent: Any) -> list[str]:
    """Refuses changes that the saved state cannot follow, and lists the other changes to what is learned."""
    old, fixed = with_defaults(old, agent), _fixed(agent)
    changes = differences(old["agent"], new["agent"], "agent.")
    changes += differences(old["reward_weights"], new["reward_weights"], "reward_weights")
    identity = ("agent_name", "custom_networks", "seed", "population", "opponents", "objective", "tuned")
    blocking = [line for key in identity for line in differences(old[key], new[key], f"{key}.")]
    if old["env_name"] and new["env_name"]:
        blocking += differences(old["env_name"], new["env_name"], "env_name")
    if not blocking:
        blocking += differences(old["spec"], new["spec"], "spec.") + differences(old["state"], new["state"], "state.")
        blocking += [change for change in changes if change.split(":")[0].removeprefix("agent.") in fixed]
    if blocking:
        related = changes if old["agent_name"] == new["agent_name"] else []
        lines = list(dict.fromkeys([*related, *blocking]))
        shown = "\n".join(f"  {line}" for line in [*lines[:12], *["..."] * (len(lines) > 12)])
        raise InputError(
            f"The run folder holds a run that this config cannot continue:\n{shown}\n"
            "Choose another workdir, or pass --overwrite to start again."
        )
    return changes


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """One line for each value that differs between two JSON values."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [line for key in {**old, **new} for line in differences(old.get(key), new.get(key), f"{path}{key}.")]
    return [] if old == new else [f"{path.rstrip('.')}: {json.dumps(old):.80} -> {json.dumps(new):.80}"]


def _fixed(agent: Any) -> list[str]:
    return [name for name, about in described_fields(agent).items() if about.fixed]


def _shape(dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{np.dtype(dtype)}{list(shape)}"


def _encode(specs: Tree) -> Any:
    if isinstance(specs, Mapping):
        return {"dict": [[key, _encode(value)] for key, value in specs.items()]}
    if isinstance(specs, tuple):
        return {"tuple": [_encode(value) for value in specs]}

    def bound(values: np.ndarray) -> list[float | str]:  # JSON has no infinity
        distinct = values.ravel() if len(np.unique(values)) > 1 else values.ravel()[:1]
        return [float(value) if np.isfinite(value) else str(value) for value in distinct]

    bounds = {"minimum": bound(specs.minimum), "maximum": bound(specs.maximum)}
    if specs.offset is not None:
        bounds["offset"] = bound(specs.offset)
    return {"shape": specs.shape, "dtype": specs.dtype.name, "discrete": specs.discrete, **bounds}


def _decode(encoded: Mapping[str, Any]) -> Tree:
    if "dict" in encoded:
        return {key: _decode(value) for key, value in encoded["dict"]}
    if "tuple" in encoded:
        return tuple(_decode(value) for value in encoded["tuple"])
    low, high = (np.resize([float(v) for v in encoded[name]], encoded["shape"]) for name in ("minimum", "maximum"))
    offset = np.resize(encoded["offset"], encoded["shape"]) if "offset" in encoded else None
    return ArraySpec(encoded["shape"], encoded["dtype"], low, high, encoded["discrete"], offset)
