import gymnasium
import pytest

import rltoolkit
from rltoolkit import experiments
from rltoolkit.agents import dqn
from rltoolkit.environments import to_batched


class StrictTaxi(gymnasium.Wrapper):
    def __init__(self, seed):
        super().__init__(gymnasium.make("Taxi-v4", max_episode_steps=20))

    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action], "a masked action was taken"
        return super().step(action)


def test_a_mask_in_info_holds_in_training_evaluation_and_the_loaded_policy(tmp_path):
    config = experiments.ExperimentConfig(
        agent=dqn.DQN(hidden_sizes=(8,), min_replay_size=100),
        environment_factory=StrictTaxi,
        max_num_actor_steps=300,
        workdir=str(tmp_path),
    )
    experiments.run_experiment(config, quiet=True)
    policy, env = rltoolkit.load_policy(tmp_path), StrictTaxi(0)
    for seed in range(20):
        observation, info = env.reset(seed=seed)
        assert info["action_mask"][policy(observation, action_mask=info["action_mask"])]
    (episode,) = rltoolkit.EnvironmentLoop(to_batched(env, 0, find_mask=True), policy).run(num_episodes=1)
    assert episode.episode_return == -20  # an illegal pickup or drop-off would cost 10
    with pytest.raises(rltoolkit.InputError, match=r"action_mask=info\["):
        policy(observation)
