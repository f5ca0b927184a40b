import gymnasium
import numpy as np
import pytest

import rltoolkit
from rltoolkit import experiments
from rltoolkit.agents import dqn, impala
from rltoolkit.environments import to_batched
from tests import toy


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


class Picky(toy.Env):
    """Allows only the last category of each action, and says so in a tuple, as Gymnasium's spaces take a mask."""

    def __init__(self, sizes, in_info):
        super().__init__()
        self.action_space, self.in_info = gymnasium.spaces.MultiDiscrete(sizes), in_info
        self.mask = tuple(np.eye(size, dtype=np.int8)[-1] for size in sizes)
        if not in_info:
            parts = gymnasium.spaces.Tuple([gymnasium.spaces.MultiBinary(size) for size in sizes])
            self.observation_space = gymnasium.spaces.Dict(seen=self.observation_space, action_mask=parts)

    def show(self, seen):
        return (seen, {"action_mask": self.mask}) if self.in_info else ({"seen": seen, "action_mask": self.mask}, {})

    def reset(self, **options):
        return self.show(super().reset(**options)[0])

    def step(self, action):
        assert (action == self.action_space.nvec - 1).all(), "a masked action was taken"
        seen, *outcome, _ = super().step(action)
        observation, info = self.show(seen)
        return observation, *outcome, info


@pytest.mark.parametrize(
    ("agent", "factory"),
    [
        (
            dqn.DQN(hidden_sizes=(4,), min_replay_size=8, batch_size=4, samples_per_insert=1, num_sgd_steps_per_step=1),
            lambda seed: Picky([3], in_info=False),
        ),
        (impala.IMPALA(hidden_sizes=(4,)), lambda seed: Picky([3, 2], in_info=True)),
        (impala.IMPALA(hidden_sizes=(4,)), lambda seed: gymnasium.vector.SyncVectorEnv([lambda: Picky([3, 2], True)])),
    ],
)
def test_a_mask_in_several_parts_holds(tmp_path, agent, factory):
    assert experiments.run_experiment(toy.config(tmp_path, factory, 30, agent, num_envs=1)).actor_steps == 30


def test_a_mask_of_the_wrong_size_is_refused(tmp_path):
    def factory(seed):
        env = Picky([3], in_info=False)
        env.action_space = gymnasium.spaces.Discrete(4)
        return env

    with pytest.raises(rltoolkit.InputError, match=r"shapes \[\(3,\)\]. Give it one entry for each of 4 actions"):
        experiments.run_experiment(toy.config(tmp_path, factory, 30, dqn.DQN()))
