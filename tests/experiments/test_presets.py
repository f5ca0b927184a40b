"""One set of defaults, for Python and the command alike."""

import dataclasses

import gymnasium
import pytest

from rltoolkit import experiments
from tests import toy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wide(toy.Tally):
    default_num_envs = 4


def vector_of_one(seed):
    return gymnasium.vector.SyncVectorEnv([toy.Env])


@pytest.mark.parametrize(
    ("settings", "used", "recorded"), [({}, 4, 4), ({"num_envs": 2}, 2, 2), ({"factory": vector_of_one}, 1, None)]
)
def test_an_agent_gets_the_envs_that_it_wants_unless_the_user_or_the_factory_decides(
    tmp_path, settings, used, recorded
):
    result = experiments.run_experiment(toy.config(tmp_path, steps=120, agent=Wide(), eval_episodes=0, **settings))
    assert (result.summary["num_envs"], toy.record(tmp_path)["num_envs"]) == (used, recorded)


@pytest.mark.parametrize("then", [1, 2])
def test_a_resumed_run_keeps_its_envs_when_the_default_has_changed(tmp_path, monkeypatch, then):
    with monkeypatch.context() as patch:
        patch.setattr(Wide, "default_num_envs", then)
        experiments.run_experiment(toy.config(tmp_path, steps=120, agent=Wide(), eval_episodes=0))
    result = experiments.run_experiment(toy.config(tmp_path, steps=240, agent=Wide(), eval_episodes=0))
    assert (result.resumed_from_step, result.summary["num_envs"]) == (120, then)
