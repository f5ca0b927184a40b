import dm_env
import gymnasium
import numpy as np
import pytest

from rltoolkit import EnvironmentLoop, InputError, TimestepError
from rltoolkit.environment_loop import Episode
from rltoolkit.environments import to_batched
from rltoolkit.replay import Transitions
from tests.scripted import Counter, CounterActor, DmCounter, Recorder, assert_same


def choose(observation):
    return int(10 * observation[1] + observation[2])


@pytest.mark.parametrize("env_class", [Counter, DmCounter])
def test_the_loop_stores_what_a_loop_by_hand_does(env_class):
    spec = to_batched(env_class()).spec
    by_hand, env = Recorder(spec, Transitions(2)), DmCounter(3)
    for _ in range(2):
        timestep = env.reset()
        by_hand.adder.add_first(timestep)
        while not timestep.last():
            action = choose(timestep.observation)
            timestep = env.step(action)
            by_hand.adder.add(action, timestep)

    looped = Recorder(spec, Transitions(2), flush_every=100)
    episodes = EnvironmentLoop(env_class(3), choose, looped.adder).run(num_episodes=2)
    assert episodes == [Episode(0, 7.0, 3)] * 2
    batch = looped.drain()
    assert batch.action[0].tolist() == [0, 1, 2, 10, 11, 12]
    assert_same(batch, by_hand.drain())


def test_a_gymnasium_env_can_feed_an_adder_by_hand():
    env = gymnasium.make("CartPole-v1", max_episode_steps=3)
    recorder = Recorder(to_batched(env).spec, Transitions())
    observations = [env.reset(seed=0)[0]]
    recorder.adder.add_first(dm_env.restart(observations[0]))
    for _ in range(3):
        observation, reward, _, truncated, _ = env.step(1)
        observations.append(observation)
        recorder.adder.add(1, (dm_env.truncation if truncated else dm_env.transition)(reward, observation))
    batch = recorder.drain()
    np.testing.assert_array_equal(batch.step.observation, [observations[:-1], observations[1:]])
    assert batch.step.discount[1].tolist() == [1, 1, 1]


def test_a_policy_is_reset_at_each_start_and_never_sees_a_final_observation():
    calls = []

    class Policy:
        def reset(self):
            calls.append("reset")

        def __call__(self, observation):
            calls.append(int(observation[2]))
            return 0

    EnvironmentLoop(Counter(2), Policy()).run(num_episodes=2)
    assert calls == ["reset", 0, 1, "reset", 0, 1]


def test_runs_carry_on_and_count_no_resets():
    env = Counter(3)
    loop = EnvironmentLoop(env, choose, seed=5)
    assert loop.run(num_steps=2) == []
    assert loop.run(num_steps=5) == [Episode(0, 7.0, 3)] * 2
    assert loop.run(num_steps=100, num_episodes=1) == [Episode(0, 7.0, 3)]
    assert loop.steps == 9
    assert env.seeds == [5, None, None]


def test_an_env_that_something_else_resets_is_caught_at_that_step():
    class Restarts(DmCounter):
        def step(self, action):
            return self.reset() if self.inner.t == 1 else super().step(action)

    recorder = Recorder(to_batched(Restarts()).spec, Transitions())
    with pytest.raises(TimestepError, match="slot 0 gave a FIRST timestep in mid-episode"):
        EnvironmentLoop(Restarts(), choose, recorder.adder).run(num_steps=5)
    assert recorder.replay.size() == 1


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="num_steps or num_episodes"):
        EnvironmentLoop(Counter(), choose).run()
    with pytest.raises(InputError, match="drives one env, but there are 2"):
        EnvironmentLoop(gymnasium.vector.SyncVectorEnv([Counter] * 2), choose)
    with pytest.raises(InputError, match="Expected a Gymnasium env"):
        EnvironmentLoop("CartPole-v1", CounterActor())
    with pytest.raises(TimestepError, match=r"The action has shape \(2,\)"):
        EnvironmentLoop(Counter(), lambda observation: [0, 1]).run(num_steps=1)
