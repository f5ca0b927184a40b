"""Run folders that a release has stored. They must open in every later one, so the fixtures are never rewritten."""

import dataclasses
import json
import pathlib
import shutil

import numpy as np
import pytest

import rltoolkit
from rltoolkit import InputError, cli
from rltoolkit.agents import dqn
from rltoolkit.experiments import _record, _run_folder
from tests import toy

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "run_format_1"


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 3}')
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        rltoolkit.load_policy(tmp_path)


def test_a_run_folder_of_format_1_gives_its_policy_and_resumes(tmp_path):
    """The fixture was written on Python 3.10 over Reverb."""
    workdir = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    expected = json.loads((FIXTURE / "expected.json").read_text())
    policy = rltoolkit.load_policy(workdir)
    assert [policy(np.array(observation)) for observation in expected["observations"]] == expected["actions"]
    assert len(set(expected["actions"])) == 2
    assert rltoolkit.load_policy(workdir, checkpoint="best")(np.zeros(4)) in (0, 1)

    windows = len(toy.saved_replay(workdir)["windows"])
    cli.main(["train", "dqn", *expected["flags"], f"--workdir={workdir}", "--num_steps=1500"])
    summary = toy.summary(workdir)
    assert summary["resumed_from_step"] == expected["actor_steps"]
    assert summary["learner_steps"] > expected["learner_steps"]
    assert len(toy.saved_replay(workdir)["windows"]) > windows + 400


@pytest.mark.newest
def test_a_population_of_format_1_gives_each_policy_and_resumes(tmp_path):
    workdir = shutil.copytree(FIXTURE / "population", tmp_path / "run")
    expected = json.loads((FIXTURE / "population.json").read_text())
    for member, actions in zip((0, 1, None), expected["actions"], strict=True):
        policy = rltoolkit.load_policy(workdir, member=member)
        np.testing.assert_allclose([policy(np.array(each)) for each in expected["observations"]], actions, atol=1e-4)
    decisions = (workdir / "population.jsonl").read_text()
    cli.main(["train", f"--config={workdir / 'config.json'}", f"--workdir={workdir}", "--num_steps=2000"])
    assert toy.summary(workdir)["resumed_from_step"] == expected["actor_steps"]
    assert (workdir / "population.jsonl").read_text().removeprefix(decisions).startswith('{"period": 4')


@pytest.mark.newest
@pytest.mark.parametrize("name", ["rainbow", "qr_dqn", "r2d2", "impala_on_frames", "sac", "td3", "d4pg"])
def test_each_policy_of_format_1_acts_as_it_did(name):
    policy, expected = rltoolkit.load_policy(FIXTURE / name), json.loads((FIXTURE / "actions.json").read_text())[name]
    np.testing.assert_allclose([policy(each) for each in probes(policy.spec.observations)], expected, atol=1e-4)
    assert len(np.unique(expected)) > 1


def probes(spec):
    waves = np.sin(np.arange(1, 25)[:, None] * np.arange(1, spec.size + 1)).reshape(-1, *spec.shape)
    return (127 + 127 * waves if spec.dtype == np.uint8 else 3 * waves).astype(spec.dtype)


def test_an_agent_that_would_read_the_policy_differently_is_refused():
    agent = dqn.DQN(**_run_folder.read_record(FIXTURE / "run")["agent"])
    assert rltoolkit.load_policy(FIXTURE / "run", agent=dataclasses.replace(agent, discount=0.5))(np.zeros(4)) in (0, 1)
    with pytest.raises(InputError, match=r"agent\.scale_observations: false -> true"):
        rltoolkit.load_policy(FIXTURE / "run", agent=dataclasses.replace(agent, scale_observations=True))


def test_a_resume_notices_other_networks_and_rewards_and_gives_newer_settings_their_defaults():
    old, new = (_run_folder.read_record(FIXTURE / "run") for _ in range(2))
    del old["opponents"], old["agent"]["scale_observations"]
    assert _record.check_resume(old, new, dqn.DQN()) == []
    assert _record.check_resume(old, new | {"reward_weights": ["a:1"]}, dqn.DQN()) == ['reward_weights: [] -> ["a:1"]']
    with pytest.raises(InputError, match="custom_networks: true -> false"):
        _record.check_resume(old | {"custom_networks": True}, new, dqn.DQN())
