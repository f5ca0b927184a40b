import csv
import json
import signal
import subprocess
import sys

import pytest

from rltoolkit import InputError, experiments
from rltoolkit.experiments.sweeps import search
from tests import commands, toy

TINY = ["dqn", *commands.TINY, "--workdir=sweep"]


def test_a_random_search_stays_in_range_and_can_be_extended():
    space = {"rate": search.Range(1e-5, 1e-1, True), "n": search.Range(1, 3, False), "head": ["a", "b"]}
    space["discount"] = search.Range(0.999, 0.9999, False)
    points = search.draws(space, 400, seed=0)
    assert points[:5] == search.draws(space, 5, seed=0) != search.draws(space, 5, seed=1)
    assert 160 < sum(point["rate"] < 1e-3 for point in points) < 240
    assert all(1e-5 <= point["rate"] <= 1e-1 and 0.999 <= point["discount"] <= 0.9999 for point in points)
    assert len({point["discount"] for point in points}) > 100
    assert {(point["n"], point["head"]) for point in points} == {(n, head) for n in (1, 2, 3) for head in "ab"}
    assert len(search.draws({"head": ["a", "b"]}, 10, seed=0)) == 2


def test_the_table_ranks_the_mean_over_seeds(command, tmp_path):
    for n_step, seed, score in [(1, 0, 10), (1, 1, 12), (3, 0, 9), (3, 1, 30), (5, 0, 15)]:
        folder = tmp_path / f"sweep/n_step={n_step}/seed_{seed}"
        folder.mkdir(parents=True)
        summary = {"status": "finished", "actor_steps": 60, "eval_return_mean": score}
        (folder / "summary.json").write_text(json.dumps(summary))
    words = ["sweep", *TINY, "--vary.agent.n_step=7,1,3", "--vary.agent.n_step=5", "--seeds=0,1", "--dry_run"]
    code, shown = command(*words)
    assert (code, shown.count("-m rltoolkit train dqn")) == (0, 3)
    assert "1 3 19.5 ± 133.4 2/2 2 1 11.0 ± 12.7 2/2 7 - 0/2 a seed has no result 5 15.0 1/2 a seed has" in shown
    assert "19.5" not in command(*words, "--overwrite")[1]
    assert command("sweep", *TINY, "--vary.num_actors=2,4")[0] == 2
    assert "of which 0 have finished" in command(*words, "--num_steps=61")[1]
    assert command(*words, "--slurm", "--sbatch.partition=cpu")[0] == 0
    script = (tmp_path / "sweep/job.sbatch").read_text()
    assert all(part in script for part in ("--array=0-2", "--partition=cpu", "n_step=5/seed_1"))


def test_from_python_a_sweep_trains_and_the_same_call_finds_it_finished(command):
    flags = {"num_steps": 64, "eval_episodes": 1, "loggers": [], "agent.hidden_sizes": [4], "agent.unroll_length": 2}
    first = experiments.sweep("ppo", {"agent.num_epochs": [1]}, flags=flags, seeds=range(3, 4))
    ((row,),) = first.rankings
    summary = toy.summary("runs/sweep_ppo_CartPole-v1/num_epochs=1/seed_3")
    assert (row.point, row.score.mean) == ({"agent.num_epochs": 1}, summary["eval_return_mean"])
    assert (summary["num_envs"], first.unfinished, first.csv.name) == (16, [], "results.csv")
    again = experiments.sweep("ppo", {"agent.num_epochs": [1, 2]}, flags=flags, seeds=[3], dry_run=True)
    assert [trial.point for trial in again.unfinished] == [{"agent.num_epochs": 2}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {"agent.n_step": 3}}, "give a list of values or a Range"),
        ({"vary": {"agent.n_step": [1.5]}}, "must be a whole number"),
        ({"vary": {"agent.n_step": experiments.Range(3, 1)}, "trials": 2}, "from a lower number to a higher"),
        ({"vary": {}, "flags": {"num_step": 5}}, "Did you mean 'num_steps'"),
        ({"vary": {}, "seeds": 3}, "must be a list"),
    ],
)
def test_bad_arguments_start_nothing(arguments, message, command, tmp_path):
    with pytest.raises(InputError, match=message):
        experiments.sweep("dqn", **arguments)
    assert not list(tmp_path.iterdir())


def test_an_interrupted_sweep_saves_and_resumes_and_reports_the_run_that_fails(command, tmp_path, monkeypatch):
    _, options = toy.script(
        tmp_path,
        """
import pathlib, time, gymnasium
from tests import commands, toy
def pause():
    pathlib.Path("paused").touch()
    time.sleep(0.5)
gymnasium.register("Slow-v0", lambda: toy.Env(on_step=toy.once("once", 1100, pause)))
""",
        name="mine.py",
    )
    words = [
        "sweep",
        *TINY,
        "--num_steps=3000",
        "--agent.min_replay_size=2500",
        "--vary.env_name=mine:Slow-v0,Nothing-v0",
    ]
    sweep = [sys.executable, "-m", "rltoolkit", *words, "--jobs=1"]
    with subprocess.Popen(sweep, stdout=subprocess.DEVNULL, **options) as process:
        toy.wait_until((tmp_path / "paused").exists)
        process.send_signal(signal.SIGINT)
    (run,) = (tmp_path / "sweep").glob("*/seed_0")
    assert (process.returncode, toy.summary(run)["status"]) == (130, "interrupted")
    assert len(list((tmp_path / "sweep").iterdir())) == 1

    monkeypatch.setenv("PYTHONPATH", options["env"]["PYTHONPATH"])
    code, shown = command(*words, "--jobs=2")
    assert code == 1
    assert "There is no env named 'Nothing-v0'" in shown
    assert 0 < toy.summary(run)["resumed_from_step"] < 3000
    rows = list(csv.reader((tmp_path / "sweep/results.csv").read_text().splitlines()))
    assert rows[1:] == [["mine:Slow-v0", "10.0", "", "1"], ["Nothing-v0", "", "", "0"]]
    assert "of which 1 have finished" in command(*words, "--dry_run")[1]
    code, shown = command(*words, "--agent.discount=0.5")
    assert code == 2
    assert "agent.discount: 0.99 -> 0.5" in shown
    assert [command(*words, "--dry_run", f"--num_steps={steps}")[0] for steps in (2000, 4000)] == [2, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary.agent.lerning_rate=1,2", "Did you mean 'agent.learning_rate'"),
        ("--vary.agent.discount=0.9,2", "--vary.agent.discount must be at most 1"),
        ("--vary.agent.discount=0.9..0.99", "--trials=20"),
        ("--vary.agent.discount=log:0..1 --trials=2", "above 0"),
        ("--vary.agent.discount=0..1 --vary.agent.discount=1 --trials=2", "only once"),
        ("--vary.seed=1,2", "Use --seeds"),
        ("--vary", "Expected --vary.FLAG=VALUES"),
        ("--sbatch.time=9", "Add --slurm"),
        ("--seeds=", "at least one seed"),
    ],
)
def test_bad_input_starts_nothing(flags, message, command, tmp_path):
    code, shown = command("sweep", *TINY, *flags.split())
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert message in shown
