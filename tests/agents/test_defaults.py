"""The defaults that let an agent learn a task that it was not tuned for."""

import dataclasses
import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from rltoolkit import agents, environments, networks
from rltoolkit.adders import Adder
from rltoolkit.agents import Context, dqn, ppo, sac
from rltoolkit.core.actor import Actor
from rltoolkit.core.model import Model, blank_step
from rltoolkit.core.xla import keys
from rltoolkit.environment_loop import EnvironmentLoop
from rltoolkit.replay import Batch, EmbeddedReplay
from rltoolkit.specs import FIRST, MID, ArraySpec, EnvironmentSpec, Step
from tests import tasks
from tests.agents.unrolls import KEY, START, collect, counters, loss_and_gradients

CHOICE, PUSH = ArraySpec((), np.int32, 0, 2, discrete=True), ArraySpec((2,), np.float32, -1, 1)
TINY, HUGE = 2.0**-20, 2.0**30  # about 1e-6 and 1e9. Powers of two add no rounding of their own


class Noise(gymnasium.Env):
    """Random observations and rewards, in episodes of 7 steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, continuous):
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.np_random.normal(size=3).astype(np.float32), {}

    def step(self, action):
        self.count += 1
        return self.np_random.normal(size=3).astype(np.float32), self.np_random.normal(), self.count == 7, False, {}


@functools.cache
def learning(name):
    """A function from factors on the rewards and the observations to the values and actions after a few updates."""
    env = functools.partial(Noise, continuous=name in ("sac", "td3", "d4pg"))
    env = environments.to_batched(gymnasium.vector.SyncVectorEnv([env] * 8), seed=0)
    small = {"unroll_length": 2, "n_step": 1, "num_simulations": 0} if name == "muzero" else {}
    model = Model(tasks.default_agent(name, hidden_sizes=(8,), **small), env.spec, None)
    agent, key = model.agent, keys.wrap_key(keys.key_data(0))
    first = jax.jit(model.init)(key)
    actor = Actor(model, np.zeros(8), seed=0, evaluation=False)
    actor.policy = agent.policy(first)
    replay = EmbeddedReplay(model.table, model.row_format.schema)
    loop = EnvironmentLoop(env, actor, Adder(model.row_format, replay.writer(), 8))
    while replay.size() < 8:
        loop.step()
    batch = model.row_format.unpack(replay.sample(8))
    seen = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)

    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def learn(state, reward_factor, observation_factor):
        step = batch.step._replace(
            reward=batch.step.reward * reward_factor, observation=batch.step.observation * observation_factor
        )
        scaled = jax.tree.map(jnp.asarray, batch._replace(step=step))
        state = jax.lax.fori_loop(
            0, 4, lambda _, old: agent.update(model.networks, old, scaled, key, START).state, state
        )
        step = blank_step(model.spec, 16)._replace(observation=seen * observation_factor)
        carry = agent.initial_carry(model.networks, 16)
        action = agent.act(model.networks, agent.policy(state), carry, step, key, START, evaluation=True)[0]
        return state, agent.values(model.networks, state, carry, step) / reward_factor, action

    return learn, first


@pytest.mark.parametrize("name", sorted(set(tasks.ONLINE_AGENTS) - {"mpo"}))  # MPO's own tests cover this
def test_the_units_of_rewards_change_nothing_that_is_learned(name):
    learn, first = learning(name)
    _, values, actions = learn(first, 1.0, 1.0)
    assert np.std(values) > 0
    for factor in (TINY, HUGE):
        _, found_values, found_actions = learn(first, factor, 1.0)
        np.testing.assert_allclose(found_values, values, atol=0.01 * np.abs(values).max())
        np.testing.assert_allclose(found_actions, actions, atol=1e-3)


@pytest.mark.parametrize("name", ["dqn", "sac", "td3", "d4pg", "muzero"])
def test_the_units_of_observations_change_nothing_after_the_first_update(name):
    learn, first = learning(name)

    def with_the_moments_of(trained):
        def choose(path, old, new):
            return new if "standardize" in jax.tree_util.keystr(path) else old

        moments = jax.tree_util.tree_map_with_path(choose, first, trained)
        if name in ("dqn", "d4pg"):  # their targets have not been copied yet
            online, target = ("params", "target_params") if name == "dqn" else ("critic", "target_critic")
            moments = moments._replace(**{target: getattr(moments, online)})
        return moments._replace(target_policy=moments.policy) if name == "d4pg" else moments

    def results(factor):
        return learn(with_the_moments_of(learn(first, 1.0, factor)[0]), 1.0, factor)[1:]

    for factor in (TINY, HUGE):
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), results(factor), results(1.0))


def test_rainbows_range_fits_a_large_reward_that_comes_after_many_small_ones():
    learn, state = learning("rainbow")

    def highest_return(state):
        return float(tasks.default_agent("rainbow").atoms(state.params)[-1] * agents.reward_scale(state.params))

    at_once = highest_return(learn(state, 1e3, 1.0)[0])
    for factor in [1.0] * 100 + [1e3] * 100:
        state = learn(state, factor, 1.0)[0]
    assert highest_return(state) == pytest.approx(at_once, rel=0.01)


def test_muzeros_range_follows_returns_far_above_any_reward():
    learn, first = learning("muzero")
    params = learn(first, HUGE, 1.0)[0].params
    agent, returns = tasks.default_agent("muzero"), np.float32([-100, 0.5, 100]) * HUGE
    back = agent.to_number(params, jnp.log(agent.to_atoms(params, returns) + 1e-30))
    np.testing.assert_allclose(back, returns, rtol=1e-3)


@pytest.mark.parametrize(
    ("rewards", "limit", "expected"),
    [([0, 0, 0, 0], None, 1), ([0, 0, 0, 5], None, 5), ([1, -7, 0, 0], None, 5), ([9, -3, 0, 0], 2, 2)],
)
def test_the_typical_reward_leaves_out_zeros_and_padding(rewards, limit, expected):
    params = agents.with_reward_scale({})
    for reward in rewards:
        step = Step(None, np.float32([[0, 0], [reward, 1e6]]), np.ones((2, 2), np.float32), None)
        params = agents.update_reward_scale(params, Batch(step, (), (), (), np.array([[True, False]]), 0, 1), limit)
    assert agents.reward_scale(params) == pytest.approx(expected)
    assert agents.reward_scale({}) == 1


def test_correlated_noise_is_standard_normal_from_the_first_step_and_drifts():
    def draw(slow, inputs):
        key, step_type = inputs
        step = Step(jnp.full(len(slow), step_type), None, None, None)
        return agents.correlated_noise(slow.shape, key, slow, step, 0.5)[::-1]

    step_types = np.int8([FIRST, *[MID] * 10, FIRST])
    noise = jax.lax.scan(draw, jnp.zeros((50_000, 1)), (jax.random.split(KEY, 12), step_types))[1][..., 0]
    np.testing.assert_allclose(noise.std(axis=1), 1, atol=0.02)
    np.testing.assert_allclose(np.corrcoef(noise)[0, [1, 10, 11]], [0.45, 0.5 * 0.9**10, 0], atol=0.02)


def drift(agent, context, evaluation):
    """The correlation between one action and the next."""
    spec = EnvironmentSpec(ArraySpec((1,), np.float32), PUSH)
    nets, step = agent.networks(spec), blank_step(spec, 20_000)

    @jax.jit
    def two_actions():
        policy = agent.policy(agent.init(nets, spec, KEY))
        act = functools.partial(agent.act, nets, policy, context=context, evaluation=evaluation)
        first, carry, _ = act(agent.initial_carry(nets, 20_000), step, jax.random.key(1))
        return first[:, 0], act(carry, step._replace(step_type=step.step_type + MID), jax.random.key(2))[0][:, 0]

    return np.corrcoef(*two_actions())[0, 1]


@pytest.mark.parametrize("cls", [ppo.PPO, sac.SAC])
def test_actions_drift_in_training_only(cls):
    agent = cls(hidden_sizes=(), slow_noise=0.5, greedy_evaluation=False)
    found = [drift(agent, Context(2e3, 0.0), evaluation) for evaluation in (False, True)]
    assert found == pytest.approx([0.44, 0], abs=0.04)


@pytest.mark.parametrize(("steps", "progress", "expected"), [(25e3, 0.5, 0.36), (50e3, 0.5, 0), (1e6, 0.025, 0.36)])
def test_ppos_drift_fades_out_over_50_000_steps_or_a_twentieth_of_the_run(steps, progress, expected):
    assert drift(ppo.PPO(hidden_sizes=()), Context(steps, progress), False) == pytest.approx(expected, abs=0.04)


def test_ppo_pulls_back_a_mean_past_its_bounds_and_widens_noise_below_a_sinking_floor():
    agent = ppo.PPO(hidden_sizes=(4,), unroll_length=6)
    model, state, (batch,) = collect(agent, counters(99, 99, action_space=spaces.Box(0, 10, (2,))))
    params = state.policy.params
    params["policy"] = {"w": 0 * params["policy"]["w"], "b": np.float32([3, 0.5])}  # the bounds count as -1 and 1
    params["log_std"] = {"b": np.log(np.float32([0.12, 0.6]))}
    _, pulled = loss_and_gradients(agent, model, state, batch)
    _, free = loss_and_gradients(dataclasses.replace(agent, stiffness_cost=0), model, state, batch)
    extra = [pulled[name]["b"] - free[name]["b"] for name in ("policy", "log_std")]
    np.testing.assert_allclose(extra, [[0.1 * 2 * 2, 0], [-0.1, 0]], atol=1e-4)

    metrics = jax.jit(lambda context: agent.loss(params, model.networks, state, batch, KEY, context).metrics)
    moments = [(0.0, 0.0), (1e3, 0.5), (1e6, 0.0), (1e3, 1.0), (5e6, 0.1)]
    found = [metrics(Context(*moment))["stiffness"] for moment in moments]
    assert found == pytest.approx(2**2 + np.log([4, 2, 2, 1, 1]))


def test_heavy_tailed_repeats_keep_the_share_of_random_steps_at_epsilon():
    q, zeros = jnp.tile(jnp.arange(200.0), (1_000, 1)), jnp.zeros(1_000, jnp.int32)

    def step(repeated, key):
        return agents.epsilon_z_greedy(q, None, 0.2, key, repeated, 100, heavy_tailed=True)[::-1]

    actions = np.asarray(jax.lax.scan(step, agents.RepeatedAction(zeros, zeros), jax.random.split(KEY, 400))[1])
    is_random = actions[100:] != 199
    assert is_random.mean() == pytest.approx(0.2, abs=0.015)
    assert (is_random[50:] & (actions[150:] == actions[100:-50])).mean() > 0.003  # some last for 50 steps


def test_epsilon_falls_over_a_tenth_of_any_run():
    found = [float(dqn.DQN().epsilon(Context(1e3, progress))) for progress in (0, 0.05, 0.1, 1)]
    assert found == pytest.approx([1, 0.525, 0.05, 0.05], abs=1e-3)
    assert dqn.DQN().epsilon(Context(1e6, 0.0)) == pytest.approx(0.05)  # in a run that is meant to be stopped


@pytest.mark.parametrize(
    ("observations", "sizes", "samples_per_insert"),
    [
        (ArraySpec((6,), np.float32), (64, 64), 32),
        ({"a": ArraySpec((6,), np.float32), "b": CHOICE}, (128, 128), 32),
        (ArraySpec((48,), np.float32), (128, 128), 32),
        (ArraySpec((7, 7), np.float32), (256, 256), 32),
        (ArraySpec((10, 10, 7), np.bool_), (128,), 8),
        (ArraySpec((3, 64, 64), np.uint8), (512,), 8),
    ],
)
def test_the_values_that_follow_the_spec_never_change_because_stored_runs_depend_on_them(
    observations, sizes, samples_per_insert
):
    spec = EnvironmentSpec(observations, CHOICE)
    assert (networks.sizes_for(spec), dqn.DQN().replay(spec).samples_per_insert) == (sizes, samples_per_insert)
    assert networks.sizes_for(spec, ()) == ()
