"""Runs are pooled and ranked only if they are known to be alike."""

import csv
import dataclasses
import pathlib
import shutil

import pytest
from matplotlib.figure import Figure

from rltoolkit import cli, experiments
from tests import toy
from tests.analysis.runs import logged
from tests.commands import TINY, edit, record

SWEEP = ["sweep", "dqn", *TINY, "--workdir=sweep"]


@pytest.fixture
def legend(command, monkeypatch):
    """Plots runs, and returns the label of each curve."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.append(figure) or path.touch())

    def plot(*folders):
        assert command("plot", *folders)[0] == 0
        return sorted(line.get_label() for line in figures[-1].axes[0].lines)

    return plot


@pytest.mark.parametrize(
    "settings", [[{"env_name": None}] * 2, [{"custom_networks": True}] * 2, [{"eval_max_steps": 5}, {}]]
)
def test_format_1_runs_are_not_pooled_unless_their_records_show_them_alike(settings, legend, tmp_path):
    for seed, own in enumerate(settings):
        logged(tmp_path / f"runs/{seed}", [{"actor_steps": 1, "episode_return": 1}], seed=seed, **own)
    assert len(legend("runs")) == 2


def test_runs_from_python_are_pooled_only_if_their_factories_are_the_same(legend):
    def factory(length):
        return lambda seed: toy.Env(length=length)

    for seed, length in enumerate([5, 5, 10]):
        experiments.run_experiment(toy.config(f"runs/{seed}", factory(length), 100, seed=seed, loggers=()))
    assert len(legend("runs/1", "runs/2")) == 2
    assert len(legend("runs/0", "runs/1")) == 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    cli.main(["train", "dqn", *TINY, f"--workdir={folder}", "--quiet"])
    return folder


@pytest.fixture
def finish(trained, command):
    """Puts a finished run where the sweep would, as if it had trained with a value of `max_restarts` or `env_name`."""

    def finish(flag, value, seed, score):
        folder = shutil.copytree(trained, f"sweep/{flag}={value}/seed_{seed}")
        edit(f"{folder}/config.json", seed=seed, **{flag: value})
        edit(f"{folder}/summary.json", eval_return_mean=score)
        return folder

    return finish


def results(name="results.csv"):
    return list(csv.reader(pathlib.Path("sweep", name).read_text().splitlines()))[1:]


def test_a_point_with_a_crashed_seed_is_not_ranked(finish, command):
    for value, seed, score in [(1, 0, 10), (1, 1, 10), (2, 0, 500), (2, 1, None)]:
        crashed = finish("max_restarts", value, seed, score)
    edit(f"{crashed}/summary.json", status="failed")
    shown = command(*SWEEP, "--vary.max_restarts=1,2", "--seeds=0,1", "--dry_run")[1]
    assert "-- 1 1 10.0 ± 0.0 2/2 2 500.0 1/2 a seed has no result ± is the 95% confidence interval" in shown


def test_a_run_that_was_extended_is_not_ranked(finish, command):
    finish("max_restarts", 1, 0, 10)
    extended = "sweep/max_restarts=2/seed_0"
    for steps in (40, 60):
        assert (
            command("train", "dqn", *TINY, f"--workdir={extended}", "--max_restarts=2", f"--num_steps={steps}")[0] == 0
        )
    edit(f"{extended}/summary.json", eval_return_mean=500)
    assert "-- 1 1 10.0 1/1 2 500.0 1/1 extended or changed" in command(*SWEEP, "--vary.max_restarts=1,2")[1]
    assert results() == [["1", "10.0", "", "1"], ["2", "", "", "1"]]


def test_each_env_has_a_ranking_of_its_own(finish, command):
    finish("env_name", "CartPole-v1", 0, 10)
    other = "sweep/env_name=Blackjack-v1/seed_0"
    command("train", "dqn", *TINY, "--env_name=Blackjack-v1", f"--workdir={other}")
    edit(f"{other}/summary.json", eval_return_mean=20)
    shown = command(*SWEEP, "--vary.env_name=CartPole-v1,Blackjack-v1")[1]
    assert "-- 1 CartPole-v1 10.0 1/1 rank" in shown
    assert "-- 1 Blackjack-v1 20.0 1/1" in shown


def test_flags_left_out_of_a_sweep_keep_its_values_in_new_runs_too(finish, command):
    old = finish("max_restarts", 1, 0, 10)
    code, shown = command("sweep", "dqn", "--workdir=sweep", "--vary.max_restarts=1,2")
    assert (code, "of which 1 have finished" in shown) == (0, True)
    for field in dataclasses.fields(experiments.ExperimentConfig):
        if field.name != "max_restarts":
            assert record("sweep/max_restarts=2/seed_0").get(field.name) == record(old).get(field.name)


def test_a_sweeps_results_replace_only_its_own_unedited_ones(finish, command):
    for value in (1, 2):
        finish("max_restarts", value, 0, value)
    finish("env_name", "CartPole", 0, 20)
    for values in ("1", "1,2"):
        command(*SWEEP, f"--vary.max_restarts={values}")
    assert "Wrote sweep/results_2.csv" in command(*SWEEP, "--vary.env_name=CartPole")[1]
    assert [row[0] for row in results()] == ["2", "1"]
    pathlib.Path("sweep/results.csv").write_text("my notes")
    command(*SWEEP, "--vary.max_restarts=1,2")
    assert (pathlib.Path("sweep/results.csv").read_text(), len(results("results_3.csv"))) == ("my notes", 2)
