"""With nothing but its size given, a population must be able to tell its members apart."""

import json

import gymnasium
import pytest

from rltoolkit import RunError, experiments
from rltoolkit.agents import dqn, td3
from rltoolkit.environments import NamedEnvironment
from tests import toy
from tests.population import members

games = pytest.importorskip("tests.environments.games")


class Teamwork(games.HigherWins):
    """Both seats are paid the sum of their actions."""

    def step(self, actions):
        seen, _, *rest = super().step(actions)
        return seen, dict.fromkeys(actions, float(sum(actions.values()))), *rest


@pytest.mark.parametrize(("game", "num_envs"), [(games.HigherWins, 1), (games.HigherWins, 4), (Teamwork, 4)])
def test_the_better_of_two_members_wins_in_a_competitive_game_and_in_a_cooperative_one(tmp_path, game, num_envs):
    config = members.config(tmp_path, 800, lambda seed: game(), population=2, num_envs=num_envs)
    experiments.run_experiment(config)
    weak, strong = members.decisions(tmp_path)[2:4]
    assert weak["score"] < strong["score"]
    assert (weak["decision"], weak["donor"]) == ("copied", 1)


def test_members_meet_at_tic_tac_toe_and_exploration_is_left_alone(tmp_path):
    agent = dqn.DQN(hidden_sizes=(4,), min_replay_size=50, num_sgd_steps_per_step=1, samples_per_insert=4)
    factory = NamedEnvironment("pettingzoo/tictactoe-v3")
    experiments.run_experiment(toy.config(tmp_path, factory, 600, agent, population=2))
    assert any(line["score"] for line in members.decisions(tmp_path))
    assert set(members.decisions(tmp_path)[0]["hyperparameters"]) == {"learning_rate", "discount"}


def test_exploration_noise_is_tuned_only_when_it_is_named(tmp_path):
    agent = td3.TD3(hidden_sizes=(), min_replay_size=10, batch_size=4, samples_per_insert=1, num_sgd_steps_per_step=1)
    for tune in (None, ["sigma"]):
        workdir = tmp_path / str(tune)
        factory = lambda seed: gymnasium.make("Pendulum-v1", max_episode_steps=5)  # noqa: E731
        experiments.run_experiment(toy.config(workdir, factory, 40, agent, population=2, tune=tune, eval_episodes=0))
        assert ("sigma" in json.loads((workdir / "config.json").read_text())["tuned"]) == bool(tune)


def test_a_population_that_cannot_be_ranked_fails(tmp_path):
    with pytest.raises(RunError, match="No member finished an episode"):
        experiments.run_experiment(members.config(tmp_path, 500, lambda seed: members.Auction(-1), eval_max_steps=9))
