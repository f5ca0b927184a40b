import pathlib
import subprocess
import sys

import pytest

from rltoolkit.agents import registry
from rltoolkit.cli import dispatch, flag_parser
from rltoolkit.cli.commands import train
from rltoolkit.cli.outline import agent_fields


def test_no_help_loads_a_slow_library():
    scripts = sorted(map(str, (pathlib.Path(__file__).parents[2] / "examples" / "baselines").glob("*.py")))
    commands = [[], *[[name] for name in dispatch._COMMANDS], *[[name, "ppo"] for name in ("train", "sweep", "graph")]]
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


@pytest.mark.parametrize("name", registry.AGENTS)
def test_the_help_of_an_agents_outline_is_that_of_the_agent(name):
    outline, agent = agent_fields(name), registry.agent_class(name)
    assert outline is not agent
    assert flag_parser.describe(train.known_flags(outline), {}) == flag_parser.describe(train.known_flags(agent), {})
