import gymnasium
import numpy as np
import pytest

from rltoolkit import analysis
from tests import toy


class Unseeded(toy.Env):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class Reusing(toy.Env):
    buffer = None

    def step(self, action):
        observation, *rest = super().step(action)
        self.buffer = observation if self.buffer is None else self.buffer
        self.buffer[:] = observation
        return self.buffer, *rest


class GlobalGenerator(toy.Env):
    generator = None

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            GlobalGenerator.generator = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return self.generator.random(2, np.float32), *super().step(action)[1:]


def with_spaces(**spaces):
    return lambda seed: type("Env", (toy.Env,), spaces)()


SHARED = toy.Env()


@pytest.mark.parametrize(
    ("factory", "status", "subject", "text"),
    [
        (lambda seed: gymnasium.Wrapper(SHARED), "FAULT", "instances", "the same env twice"),
        (with_spaces(observation_space=gymnasium.spaces.Text(3)), "FAULT", "spaces", "no fixed numeric shape"),
        (with_spaces(observation_space=gymnasium.spaces.Box(0, 1, (3,))), "FAULT", "timesteps", "shape (2,)"),
        (with_spaces(observation_space=gymnasium.spaces.Box(0, 0.5, (2,))), "FAULT", "bounds", "outside its space"),
        (lambda seed: toy.Env(reward=lambda steps: np.nan), "FAULT", "timesteps", "reward"),
        (lambda seed: Unseeded(), "FAULT", "seeding", "parted at a reset"),
        (lambda seed: GlobalGenerator(), "FAULT", "isolation", "share something"),
        (lambda seed: Reusing(), "note", "buffers", "rewrites an observation"),
        (lambda seed: toy.Env(length=-1), "note", "episodes", "add a time limit"),
    ],
)
def test_each_fault_is_found_and_nothing_else(factory, status, subject, text):
    (finding,) = [each for each in analysis.check_env(factory, num_steps=30) if each.status != "ok"]
    assert (finding.status, finding.subject) == (status, subject)
    assert text in finding.text


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("Pendulum-v1", "gymnasium"),
        ("Taxi-v4", "gymnasium"),
        ("bsuite/catch/0", "bsuite"),
        ("pettingzoo/tictactoe-v3", "pettingzoo"),
    ],
)
def test_sound_envs_pass(name, package):
    pytest.importorskip(package)
    findings = analysis.check_env(name, num_steps=40)
    assert [finding for finding in findings if finding.status == "FAULT"] == []
    assert findings[-1].subject == "isolation"


def test_the_exit_code_tells_a_fault_from_bad_input(command, tmp_path):
    (tmp_path / "unseeded.py").write_text(
        "import random\nfrom tests import toy\nmake = lambda seed: toy.Env(reward=lambda steps: random.random())"
    )
    assert command("check-env", "CartPole-v1")[0] == 0
    assert command("check-env", "--environment_factory=unseeded:make")[0] == 1
    code, shown = command("check-env", "CartPol-v1")
    assert code == 2
    assert "Did you mean 'CartPole-v1'" in shown
