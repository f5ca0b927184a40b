"""`rltoolkit slurm`, against a real Slurm on an isolated machine."""

import os
import pathlib

import pytest

from benchmarks import cluster_slurm
from rltoolkit import InputError, cli
from rltoolkit.experiments.sweeps import sbatch
from tests import toy
from tests.launch.ray.isolation import isolated_test

needs_slurm = pytest.mark.skipif(not cluster_slurm.is_available(), reason="needs root, and Slurm and munge installed")

TRAIN = """
import os
from rltoolkit import experiments
from tests import toy
from_the_start = "SLURM_RESTART_COUNT" not in os.environ
config = toy.config("run", lambda seed: toy.Env(pause=0.005 * from_the_start), 5000, eval_episodes=0, replay="embedded")
experiments.run_distributed(config, 1, ray_address="auto")
"""
TASK = """
import os, resource, sys, time
print(*sys.argv[1:], "files", *resource.getrlimit(resource.RLIMIT_NOFILE), flush=True)
time.sleep(600 * (sys.argv[1] != "it's quick" and "SLURM_RESTART_COUNT" not in os.environ))
"""


def test_a_dry_run_writes_the_job(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cli.main(["slurm", "ppo", "--num_actors=30", "--sbatch.nodes=4", "--sbatch.gpus_per_node=1", "--dry_run"])
    assert "Wrote runs/ppo_CartPole-v1_0/slurm/job.sbatch" in capsys.readouterr().out
    lines = (tmp_path / "runs/ppo_CartPole-v1_0/slurm/job.sbatch").read_text().splitlines()
    assert {"#SBATCH --nodes=4", "#SBATCH --gpus-per-node=1", "#SBATCH --requeue", "#SBATCH --exclusive"} <= set(lines)
    assert "#SBATCH --nodes=1" not in lines
    assert lines[-1].endswith("rltoolkit train ppo --run_distributed --ray_address=auto --num_actors=30")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name an agent or a script"),
        (["dqn", "--num_step=5"], "Did you mean '--num_steps'"),
        (["dqn", "--launcher=launchpad"], "a Ray cluster of its own"),
        (["dqn", "--sbatch.time=5\nreboot", "--dry_run"], "is not a long option of sbatch"),
        (["absent.py"], "There is no script absent.py"),
        (["dqn"], "There is no sbatch on the PATH"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit) as exit_:
        cli.main(["slurm", *arguments])
    assert (exit_.value.code, os.listdir()) == (2, [])
    assert message in capsys.readouterr().err


@needs_slurm
@isolated_test
def test_a_preempted_job_is_requeued_and_finishes_from_its_checkpoint(tmp_path):
    cluster_slurm.start(tmp_path / "slurm")
    toy.script(tmp_path, TRAIN, "train.py")
    result = cluster_slurm.preempt(["train.py"], tmp_path / "run", after_steps=1)
    assert (result["job_state"], result["requeues"], result["first_status"]) == ("COMPLETED", 1, "interrupted"), result
    assert (result["status"], result["actor_steps"]) == ("finished", 5000), result
    assert result["resumed_from_step"] == result["preempted_at_step"] > 0


@needs_slurm
@isolated_test
def test_a_task_of_an_array_requeues_itself_on_the_warning_but_not_when_cancelled(tmp_path):
    cluster_slurm.start(tmp_path / "slurm")
    task, _ = toy.script(tmp_path, TASK)
    commands = [[*task, "it's quick"], [*task, "cancelled"], [*task, "warned"]]
    with pytest.raises(InputError, match=r"(?s)Slurm refused.*partition"):
        sbatch.submit_array(commands, tmp_path / "a sweep", ["--partition=absent"])
    job = sbatch.submit_array(commands, tmp_path / "a sweep").id
    logs = [pathlib.Path("a sweep", f"slurm-{job}_{index}.log") for index in range(3)]
    cluster_slurm.wait_until(lambda: all(log.exists() and "files" in log.read_text() for log in logs))

    def states():
        return [cluster_slurm.field(f"{job}_{index}", "JobState") for index in range(3)]

    cluster_slurm.slurm(f"scancel {job}_1")
    cluster_slurm.slurm(f"scancel --batch --signal=TERM {job}_2")  # as Slurm does before the time limit
    cluster_slurm.wait_until(lambda: states() == ["COMPLETED", "CANCELLED", "PENDING"], 30)
    cluster_slurm.release(f"{job}_2")
    cluster_slurm.wait_until(lambda: states() == ["COMPLETED", "CANCELLED", "COMPLETED"], 60)
    assert logs[2].read_text().count("warned") == 2
    soft, hard = logs[0].read_text().removeprefix("it's quick files").split()
    assert soft == hard
