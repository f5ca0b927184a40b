"""A run keeps the spec that it stored, although a new run on the same env would choose another."""

import json

import gymnasium
import numpy as np
import pytest

import rltoolkit
from rltoolkit import experiments
from rltoolkit.environments import NamedEnvironment
from tests import toy


def train(workdir, factory, steps):
    return experiments.run_experiment(toy.config(workdir, factory, steps, eval_max_steps=10), quiet=True).summary


def test_a_run_that_began_without_action_masks_resumes(tmp_path):
    class Masked(toy.Env):
        def action_masks(self):
            return [True, True]

    train(tmp_path, lambda seed: toy.Env(), 64)
    assert train(tmp_path, lambda seed: Masked(), 128)["resumed_from_step"] == 64


def test_a_run_that_saw_only_dooms_frames_resumes_and_loads(tmp_path):
    pytest.importorskip("vizdoom")
    doom = NamedEnvironment("doom_health_gathering")

    def frames_only(seed):
        env = doom(seed)
        space = env.observation_space["observation"]
        return gymnasium.wrappers.TransformObservation(env, lambda seen: seen["observation"], space)

    train(tmp_path, frames_only, 64)
    assert train(tmp_path, doom, 128)["resumed_from_step"] == 64
    seen = {"doom_variables": np.zeros(1), "observation": np.zeros((72, 128, 3), np.uint8)}
    assert rltoolkit.load_policy(tmp_path, agent=toy.Tally())(seen) in (0, 1)


def test_a_run_that_took_1e10_for_an_action_bound_keeps_that_scale(tmp_path):
    actions = set()

    class Unlimited(toy.Env):
        action_space = gymnasium.spaces.Box(-1e10, 1e10, (), np.float64)

        def step(self, action):
            actions.add(float(action))
            return super().step(action)

    train(tmp_path, lambda seed: Unlimited(), 64)
    assert actions == {0, 1}
    record = json.loads((tmp_path / "config.json").read_text())
    record["spec"]["actions"] |= {"minimum": [-1e10], "maximum": [1e10]}  # as format 1 has it
    (tmp_path / "config.json").write_text(json.dumps(record))
    actions.clear()
    train(tmp_path, lambda seed: Unlimited(), 128)
    assert actions == {0, 1e10}
