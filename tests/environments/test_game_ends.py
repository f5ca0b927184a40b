"""Every seat of a game hears of its end and gets its reward, or the game is refused."""

import json

import numpy as np
import pytest

from rltoolkit import InputError, experiments
from rltoolkit.agents.ppo import PPO
from rltoolkit.environments import to_batched
from rltoolkit.specs import FIRST, IDLE, LAST, MID
from tests import toy

games = pytest.importorskip("tests.environments.games")


def play(game, count):
    env = to_batched(game)
    return [env.reset(), *[env.step(np.zeros(2, int)) for _ in range(count)]]


def test_a_seat_that_never_moved_gets_its_reward_before_the_next_game():
    steps = play(games.Fold(), 3)
    assert [step.step_type.tolist() for step in steps] == [[FIRST, IDLE], [LAST, FIRST], [IDLE, LAST], [FIRST, IDLE]]
    assert [step.reward.tolist() for step in steps] == [[0, 0], [-1, 0], [0, 1], [0, 0]]
    assert steps[2].discount[1] == 0


def test_a_zero_sum_game_with_a_fold_scores_zero(tmp_path):
    agent = PPO(hidden_sizes=(4,), unroll_length=6, num_minibatches=1, num_epochs=1)
    summary = experiments.run_experiment(
        toy.config(tmp_path, lambda seed: games.Fold(), 200, agent, num_envs=1), quiet=True
    ).summary
    assert (summary["eval_return_mean"], summary["skipped_updates"]) == (0, 0)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    logged = [line["episode_return"] for line in lines if line.get("episode_return") is not None]
    assert abs(logged[-1]) < 0.1


def test_a_fold_counts_as_a_game_that_one_member_lost(tmp_path):
    config = toy.config(tmp_path, lambda seed: games.Fold(), 400, population=2, opponents="members", num_envs=2)
    experiments.run_experiment(config, quiet=True)
    lines = map(json.loads, (tmp_path / "population.jsonl").read_text().splitlines())
    ratings = [line["score"] for line in lines if line["score"] is not None]
    assert min(ratings, default=0) < 0 < max(ratings, default=0)


def test_a_game_resets_although_its_dead_stay_listed():
    steps = play(games.Lingering(), 4)
    assert np.array([step.step_type for step in steps]).T.tolist() == [
        [FIRST, LAST, IDLE, IDLE, FIRST],
        [FIRST, MID, MID, LAST, FIRST],
    ]


def test_a_dead_agent_that_plays_on_is_refused():
    with pytest.raises(InputError, match=r"ended the episode of 'a', but then let it play on.*Remove an agent"):
        play(games.Lingering(repeats_flag=False), 4)


def test_a_reward_for_an_agent_that_has_left_is_refused():
    with pytest.raises(InputError, match=r"paid 1.0 to 'a', which is not playing"):
        play(games.Lingering(pays_the_dead=True), 4)


def test_a_turn_based_game_that_drops_its_agents_without_their_rewards_is_refused():
    class Abrupt(games.Fold):
        def step(self, action):
            super().step(action)
            self.agents = []

    with pytest.raises(InputError, match="without giving 'folder' its last reward"):
        play(Abrupt(), 3)
