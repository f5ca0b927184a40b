"""Runs command lines in the test's own process."""

import json
import os
import pathlib
import sys

import pytest

from rltoolkit import cli, experiments

# A DQN that compiles and trains in a moment. These are all the flags that it needs.
TINY = ["--num_steps=60", "--num_envs=1", "--eval_episodes=2", "--agent.hidden_sizes=4", "--agent.min_replay_size=8"]
TINY += ["--agent.batch_size=4", "--agent.num_sgd_steps_per_step=1", "--agent.samples_per_insert=1", "--loggers="]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder. Returns its exit code and all that it printed, on one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = dict(os.environ)

    def run(*words):
        try:
            cli.main([str(word) for word in words])
            code = 0
        except SystemExit as exit_:
            code = exit_.code
        return code, " ".join("".join(capsys.readouterr()).split())

    yield run
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def launches(monkeypatch):
    """Trains nothing, and lists the arguments of each call that would have."""
    calls = []
    monkeypatch.setattr(experiments, "run_experiment", lambda config, **rest: calls.append({"config": config, **rest}))
    monkeypatch.setattr(
        experiments,
        "run_distributed",
        lambda config, num_actors, **rest: calls.append({"config": config, "num_actors": num_actors, **rest}),
    )
    return calls


def record(folder):
    return json.loads(pathlib.Path(folder, "config.json").read_text())


def edit(path, **changes):
    """Changes entries of a JSON file."""
    path = pathlib.Path(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
