"""Pins every public name, parameter, flag and stored array. Run this file to add new ones to public_interface.txt."""

import dataclasses
import functools
import importlib
import inspect
import pathlib
import zlib

from rltoolkit._fields import described_fields
from rltoolkit.agents import _jax, _registry
from rltoolkit.agents._model import Model
from rltoolkit.cli import _main, _train
from rltoolkit.environments import NamedEnvironment, to_batched

ROOT = pathlib.Path(__file__).parents[1]
PINS = ROOT / "tests" / "public_interface.txt"
ONLY_RETURNED = ("Flags", "Policy", "Result")  # their constructors are private


def public_modules():
    for path in sorted((ROOT / "rltoolkit").rglob("*.py")):
        parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
        if not any(part.startswith("_") for part in parts):
            yield importlib.import_module(".".join(parts))


def flags():
    """By command. Those of `train` are also the baseline scripts'."""
    found = {}
    for command, (name, _) in _main._COMMANDS.items():
        module = importlib.import_module(f"rltoolkit.cli.{name}")
        own = [
            cls for cls in vars(module).values() if dataclasses.is_dataclass(cls) and cls.__module__ == module.__name__
        ]
        found[command] = {flag for cls in own for flag in described_fields(cls)}
    found["slurm"] |= {"dry_run", "sbatch.OPTION"}  # these have no declaration; tests/cli holds them
    found["sweep"] |= {"vary.FLAG", "sbatch.OPTION"}
    for agent in _registry.AGENTS:
        known = _train.known_flags(_registry.agent_class(agent))
        found["train"] |= {flag for flag in known if not flag.startswith("agent.")}
        found[f"train {agent}"] = {flag for flag in known if flag.startswith("agent.")}
    return found


def parameters(name, function):
    """One line for each, so that adding one removes no line. A parameter that is required is in the first line."""
    try:
        listed = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "_cls")]
    except ValueError:  # an exception class
        return [name]
    listed = [each for each in listed if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    lines = [f"{name}({', '.join(each.name for each in listed if each.default is each.empty)})"]
    for place, each in enumerate(listed):
        default = "" if each.default is each.empty else f" = {getattr(each.default, '__name__', repr(each.default))}"
        lines.append(f"{name} takes {each.name}{default}" + f", in place {place}" * (each.kind != each.KEYWORD_ONLY))
    return lines


def stored_arrays():
    """What each agent's checkpoint holds on its default env. A change here needs a migration."""
    for name in _registry.AGENTS:
        preset = _registry.preset(name, [])
        spec = to_batched(NamedEnvironment(preset["env_name"])(0)).spec
        state = Model(_registry.agent_class(name)(**preset["agent"]), spec, None).state_shapes
        arrays = sorted(f"{path} {leaf.dtype}{leaf.shape}" for path, leaf in _jax.named_arrays(state).items())
        yield f"a checkpoint of {name} holds {len(arrays)} arrays, with the CRC {zlib.crc32(str(arrays).encode()):08x}"


@functools.cache
def interface():
    lines = [f"rltoolkit {command}" for command in flags()]
    lines += [f"rltoolkit {command} --{flag}" for command, names in flags().items() for flag in names]
    lines += stored_arrays()
    for module in public_modules():
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not callable(value):
                lines.append(f"{path} = {value!r}")
            elif not inspect.isclass(value):
                lines += parameters(path, value)
            else:
                constructor = value.__init__ if dataclasses.is_dataclass(value) else value
                lines += [path] if name in ONLY_RETURNED else parameters(path, constructor)
                fields = dataclasses.fields(value) if name in ONLY_RETURNED and dataclasses.is_dataclass(value) else ()
                lines += [f"{path}.{field.name}" for field in fields if field.name[0] != "_"]
                for member, attribute in vars(value).items():
                    if inspect.isfunction(attribute) and (member == "__call__" or member[0] != "_"):
                        lines += parameters(f"{path}.{member}", attribute)
                    elif isinstance(attribute, property) and member[0] != "_":
                        lines.append(f"{path}.{member}")
    return set(lines)


def test_nothing_that_was_offered_has_changed_or_gone():
    assert sorted(set(PINS.read_text().splitlines()) - interface()) == []


def test_all_that_is_offered_is_pinned():
    assert sorted(interface() - set(PINS.read_text().splitlines())) == [], f"If it is meant, run {__file__}"


if __name__ == "__main__":
    PINS.write_text("".join(f"{line}\n" for line in sorted(interface() | set(PINS.read_text().splitlines()))))
