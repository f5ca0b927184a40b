import pathlib
import subprocess
import sys

import pytest

from rltoolkit.agents import _registry
from rltoolkit.cli import _flags, _main, _outline, _train


def test_no_help_loads_a_slow_library():
    scripts = sorted(map(str, (pathlib.Path(__file__).parents[2] / "examples" / "baselines").glob("*.py")))
    commands = [[], *[[name] for name in _main._COMMANDS], *[[name, "ppo"] for name in ("train", "sweep", "graph")]]
    program = f"""
import contextlib, runpy, sys
from rltoolkit import cli
for words in {commands}:
    with contextlib.suppress(SystemExit):
        cli.main([*words, "--help"])
sys.argv[1:] = ["--help"]
for script in {scripts}:
    with contextlib.suppress(SystemExit):
        runpy.run_path(script, run_name="__main__")
assert not {{"jax", "matplotlib", "onnx", "ray", "scipy"}} & set(sys.modules)
"""
    shown = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert shown.count("usage: rltoolkit") == len(commands) + len(scripts)


@pytest.mark.parametrize("name", _registry.AGENTS)
def test_the_help_of_an_agents_outline_is_that_of_the_agent(name):
    outline, agent = _outline.agent_fields(name), _registry.agent_class(name)
    assert outline is not agent
    assert _flags.describe(_train.known_flags(outline), {}) == _flags.describe(_train.known_flags(agent), {})
