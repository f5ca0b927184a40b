"""Linear policies and critics, whose losses a test can write out, for SAC, TD3 and D4PG."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from rltoolkit.agents import Context
from rltoolkit.networks import PolicyAndCritic
from rltoolkit.replay import Batch
from rltoolkit.specs import MID, ArraySpec, EnvironmentSpec, Step

N, A = 16, 2
KEY, LATE = jax.random.key(0), Context(np.float32(1e6), np.float32(0.5))
SPEC = EnvironmentSpec(ArraySpec((4,), np.float32), ArraySpec((A,), np.float32, -1, 1))


def policy(params, observation):
    return observation @ params["linear"]["w"]


def critic(params, observation, action):
    return jnp.concatenate([observation, action], axis=-1) @ params["linear"]["w"]


def problem(agent, policy_size=A, critic_size=1):
    """Networks, a state whose targets differ from the online networks, and a batch whose first step is terminal."""
    networks = PolicyAndCritic(
        lambda o: hk.Linear(policy_size, with_bias=False)(o),
        lambda o, a: hk.Linear(critic_size, with_bias=False)(jnp.concatenate([o, a], axis=-1)),
        (A,),
    )
    rng = np.random.default_rng(0)

    def random(*shape):
        return rng.normal(0, 0.6, shape).astype(np.float32)

    shapes = jax.eval_shape(lambda: agent.init(networks, SPEC, KEY))
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    learned = {name: value for name, value in state._asdict().items() if not name.endswith(("optimizer", "steps"))}
    state = state._replace(**jax.tree.map(lambda leaf: random(*leaf.shape), learned))
    discount = np.ones((2, N), np.float32)
    discount[1, 0] = 0
    step = Step(np.full((2, N), MID), random(2, N), discount, random(2, N, 4))
    batch = Batch(step, np.tanh(random(1, N, A)), (), (), np.ones((1, N), bool), 0, np.exp(random(N)))
    return networks, state, batch


def updater(agent, networks):
    return jax.jit(lambda state, batch: agent.update(networks, state, batch, KEY, LATE))


def gradient(optimizer):
    """After its first step, Adam's first moment is a tenth of the gradient."""
    return jax.tree.map(lambda moment: 10 * np.asarray(moment), optimizer.mu)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), actual, expected)


def mix(new, old, tau):
    return jax.tree.map(lambda a, b: tau * np.asarray(a) + (1 - tau) * b, new, old)
