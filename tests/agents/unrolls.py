"""Runs the real actor, adder and replay by hand, to get the batches that an on-policy learner would."""

import functools

import gymnasium
import jax
import numpy as np

from rltoolkit import environments
from rltoolkit.adders import Adder
from rltoolkit.agents import Context
from rltoolkit.core.actor import Actor
from rltoolkit.core.model import Model
from rltoolkit.core.xla import keys
from rltoolkit.environment_loop import EnvironmentLoop
from rltoolkit.replay import EmbeddedReplay

KEY, START = jax.random.key(0), Context(np.float32(0), np.float32(0))


class Counter(gymnasium.Env):
    """Shows `offset` plus the step count, and pays the step count. Every action must lie in its space."""

    def __init__(self, length, offset=0, action_space=None, terminated=False, truncated=True):
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = action_space or gymnasium.spaces.Discrete(3)
        self.length, self.offset, self.ending = length, offset, (terminated, truncated)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([self.offset]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count += 1
        ending = self.ending if self.count == self.length else (False, False)
        return np.float32([self.offset + self.count]), float(self.count), *ending, {}


def counters(*lengths, mode="NextStep", **options):
    factories = [functools.partial(Counter, length, **options) for length in lengths]
    return gymnasium.vector.SyncVectorEnv(factories, autoreset_mode=mode)


def random_state(model, seed=0):
    """A state with large weights, so that the policy is far from uniform and depends on its memory."""
    rng = np.random.default_rng(seed)
    shapes = model.policy_shapes.params
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)

    def init(params):
        state = model.init(keys.wrap_key(keys.key_data(0)))
        return state._replace(policy=state.policy._replace(params=params))

    return jax.device_get(jax.jit(init)(params))


def collect(agent, env, num_batches=1, network_factory=None):
    """The model, a state, and the batches that its frozen policy makes."""
    env = environments.to_batched(env, seed=0)
    model = Model(agent, env.spec, network_factory)
    state = random_state(model)
    actor = Actor(model, np.zeros(env.num_envs), seed=0, evaluation=False)
    actor.policy = agent.policy(state)
    replay = EmbeddedReplay(model.table, model.row_format.schema)
    loop = EnvironmentLoop(env, actor, Adder(model.row_format, replay.writer(), env.num_envs))
    while replay.size() < num_batches * env.num_envs:
        loop.step()
    return model, state, [model.row_format.unpack(replay.sample(env.num_envs)) for _ in range(num_batches)]


def loss_and_gradients(agent, model, state, batch):
    """The value and the metrics of the agent's loss, and its gradients."""

    def loss(params):
        return agent.loss(params, model.networks, state, batch, KEY, START)[:2]

    return jax.jit(jax.value_and_grad(loss, has_aux=True))(state.policy.params)


def updater(agent, model):
    """`update(state, batch, context=START)`, compiled."""

    def update(state, batch, context=START):
        return agent.update(model.networks, state, batch, keys.wrap_key(keys.key_data(0)), context)

    return jax.jit(update)
