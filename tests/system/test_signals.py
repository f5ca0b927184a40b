"""Signals that arrive while compiled code runs."""

import subprocess

from tests import toy

STORM = """
import signal
from rltoolkit import environments, experiments
from rltoolkit.agents import dqn
from tests import toy

def factory(seed):
    env = environments.NamedEnvironment("Pong")(seed)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    return env

signal.signal(signal.SIGALRM, lambda number, frame: None)
agent = dqn.DQN(hidden_sizes=(512,), batch_size=32, samples_per_insert=8, num_sgd_steps_per_step=1, min_replay_size=32)
experiments.run_experiment(toy.config("run", factory, 200, agent, eval_episodes=0, checkpoint_replay=False))
signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_a_signal_during_an_update_does_not_crash_the_run(tmp_path):
    """In a process of its own, because pytest's faulthandler gives signals another stack too."""
    command, options = toy.script(tmp_path, STORM)
    assert subprocess.run(command, cwd=tmp_path, **options).returncode == 0
    summary = toy.summary(tmp_path / "run")
    assert (summary["status"], summary["skipped_updates"]) == ("finished", 0)
