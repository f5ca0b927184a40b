import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rltoolkit import experiments
from rltoolkit.agents import dqn, ppo
from rltoolkit.environments import NamedEnvironment
from rltoolkit.population import standings
from rltoolkit.population.ranges import Range, mutate, spread
from rltoolkit.population.standings import Standing
from rltoolkit.run_folder.folders import read_lines
from tests import toy
from tests.population import members

games = pytest.importorskip("tests.environments.games")


def duel(workdir, **settings):
    return members.config(workdir, factory=lambda seed: games.HigherWins(), **settings)


@pytest.mark.parametrize("num_envs", [1, 4])
def test_members_that_meet_in_games_are_ranked_by_their_results(tmp_path, num_envs):
    config = duel(tmp_path, steps=1200, opponents="members", num_envs=num_envs, population_period=600)
    experiments.run_experiment(config)
    first, ranked = members.decisions(tmp_path)[:4], members.decisions(tmp_path)[4:8]
    bids, ratings = [line["hyperparameters"]["bid"] for line in first], [line["score"] for line in ranked]
    assert np.argsort(ratings).tolist() == np.argsort(bids).tolist()
    assert ranked[0]["decision"] == "copied"
    assert [members.state(tmp_path, member)["strays"] for member in range(4)] == [0] * 4


def test_past_versions_are_frozen_copies_of_the_best_member(tmp_path):
    experiments.run_experiment(duel(tmp_path, steps=1200, opponents="past", population=2, population_fraction=0))
    players = toy.saved(tmp_path).counters["players"]
    assert [player["learner_steps"] > 0 for player in players] == [True] * 2 + [False] * 4
    origins = [members.state(tmp_path, player)["origin"] for player in range(6)]
    assert [origin == origins[1] for origin in origins] == [False, True, True, True, True, False]


def test_seats_that_share_a_policy_all_reach_replay_and_a_game_is_one_evaluation_episode(tmp_path):
    config = toy.config(tmp_path, lambda seed: games.Relay(), 180, members.Bidder(bid=1), num_envs=2)
    result = experiments.run_experiment(config)
    assert len(toy.saved_replay(tmp_path)["windows"]) == result.actor_steps == 180
    assert result.summary["eval_returns"] == [pytest.approx((104 + 32 + 93) / 3)] * 2


@pytest.mark.parametrize(
    "agent", [ppo.PPO(hidden_sizes=(8,), unroll_length=8, num_epochs=1), dqn.DQN(hidden_sizes=(8,))]
)
def test_no_move_is_illegal_in_a_turn_based_game_with_masks(tmp_path, agent):
    def legal(episode):
        masks = episode.observations["action_mask"]
        return {"legal": masks[np.arange(len(episode.actions)), episode.actions].min()}

    factory = NamedEnvironment("pettingzoo/tictactoe-v3")
    result = experiments.run_experiment(
        toy.config(tmp_path, factory, 1500, agent, num_envs=4, episode_observers=[legal])
    )
    lines = read_lines(tmp_path)
    assert {line["episode/legal"] for line in lines if "episode/legal" in line} == {1}
    assert (result.learner_steps > 0, result.summary["skipped_updates"]) == (True, 0)


def test_ratings_follow_the_odds():
    weak, strong = standings.from_matches([[0, 1000], [3000, 0]])
    assert strong.score - weak.score == pytest.approx(400 * math.log10(3), abs=1)
    assert weak.is_clearly_below(strong, 2)
    weak, strong, absent = standings.from_matches([[0, 4, 0], [6, 0, 0], [0, 0, 0]])
    assert (weak.is_clearly_below(strong, 2), absent) == (False, None)


@pytest.mark.parametrize("offset", [-1000, 0, 1000])
def test_a_gap_is_real_only_beyond_the_noise_whatever_the_sign(offset):
    noise = np.tile([-10.0, 10.0], 8) + offset
    low, near, far, none = standings.from_episodes([list(noise), list(noise + 5), list(noise + 9), []])
    assert (low.is_clearly_below(near, 2), low.is_clearly_below(far, 2), none) == (False, True, None)
    assert not Standing(offset, 0).is_clearly_below(Standing(offset, 0), 2)


@pytest.mark.parametrize("episodes", [1, 2, 10, 100])
def test_equal_members_seldom_seem_to_differ(episodes):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        ranked = sorted(standings.from_episodes(rng.normal(size=(8, episodes)).tolist()), key=lambda each: each.score)
        alarms += ranked[0].is_clearly_below(ranked[-1], 8)
    assert alarms <= 20 if episodes == 2 else alarms <= 8


def test_a_population_that_only_plays_itself_at_a_zero_sum_game_is_told_the_fix(tmp_path, capsys):
    experiments.run_experiment(duel(tmp_path, steps=600, opponents="self"))
    assert capsys.readouterr().err.count("leave opponents and objective unset") == 1


@given(st.floats(-10, 10), st.floats(1e-3, 1e3), st.floats(-1e4, 1e4), st.integers(0, 99))
def test_a_mutation_changes_the_value_and_stays_in_the_range(low, width, value, seed):
    ranges = {"x": Range(low, low + width)}
    mutated = mutate({"x": value}, ranges, np.random.default_rng(seed))["x"]
    assert low <= mutated <= low + width
    assert mutated != value


def test_members_are_spread_over_every_part_of_a_range():
    values = spread({"rate": Range(1e-5, 1e-1)}, 4, np.random.default_rng(0))
    assert sorted(math.floor(math.log10(each["rate"])) for each in values) == [-5, -4, -3, -2]
