"""The functions behind the commands, as Python calls them."""

import dataclasses
import json
import os
import pathlib

import pytest

from rltoolkit import InputError, analysis, experiments
from tests import toy
from tests.analysis.runs import FIXTURE

pytestmark = pytest.mark.usefixtures("command")


def test_evaluate_gives_what_the_command_prints(command):
    result = analysis.evaluate(FIXTURE, episodes=3, seed=1)
    printed = json.loads(command("evaluate", FIXTURE, "--episodes=3", "--seed=1", "--json")[1])
    assert printed == dataclasses.asdict(result) | {"interval_95": list(result.interval_95)}


def test_a_film_leaves_the_environment_variables_as_they_were():
    os.environ["SDL_VIDEODRIVER"] = "dummy"  # `command` puts it back
    os.environ.pop("SDL_AUDIODRIVER", None)
    film = analysis.film(FIXTURE, pathlib.Path("a.gif"), max_steps=2)
    assert (film.frames, film.episode_return, film.path.exists()) == (3, 2, True)
    assert (os.environ["SDL_VIDEODRIVER"], os.environ.get("SDL_AUDIODRIVER")) == ("dummy", None)


def test_plot_takes_one_run_and_one_panel():
    result = analysis.plot(FIXTURE, show="learner/loss")
    assert (result.path.name, result.path.exists(), result.runs) == ("run.png", True, [FIXTURE])


def test_the_graph_of_a_preset():
    assert "actor × 3" in analysis.describe_graph(experiments.preset("dqn", "CartPole-v1"), 3, launcher="processes")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analysis.evaluate(FIXTURE, episodes=0), "episodes must be at least 1"),
        (lambda: analysis.evaluate(FIXTURE, num_envs=1.5), "num_envs must be a whole number"),
        (lambda: analysis.film(FIXTURE, "a.gif", max_steps=0), "max_steps must be at least 1"),
        (lambda: analysis.export(FIXTURE, pathlib.Path("a.pt")), "End its name in .onnx"),
        (lambda: analysis.plot(FIXTURE, band="rnage"), "Did you mean 'range'"),
        (lambda: analysis.plot([]), "at least one run folder"),
        (lambda: analysis.check_env(toy.Env()), "a function that makes a new env"),
    ],
)
def test_bad_arguments_write_nothing(call, message):
    with pytest.raises(InputError, match=message):
        call()
    assert not os.listdir()
