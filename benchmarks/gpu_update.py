"""Makes one update on the CPU and on the default device, and prints how far they differ: `AGENT` or `AGENT:ENV`."""

import json
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

from rltoolkit import EnvironmentLoop, adders, agents, cli, environments, replay
from rltoolkit.agents import registry
from rltoolkit.core.actor import Actor
from rltoolkit.core.model import Model

WINDOWS = 16


def experience(model: Model, state, env: environments.BatchedEnvironment) -> replay.Batch:
    actor = Actor(model, np.zeros(1), seed=0, evaluation=False)
    actor.policy = model.agent.policy(state)
    table = replay.EmbeddedReplay(model.table, model.row_format.schema)
    loop = EnvironmentLoop(env, actor, adders.Adder(model.row_format, table.writer()))
    while table.size() < WINDOWS:
        loop.run(num_steps=200)
    return model.row_format.unpack(table.sample(WINDOWS))


def change(model: Model, state, batch: replay.Batch, device) -> np.ndarray:
    """What one update adds to the whole state. The key is threefry's, which is the same on every device."""
    inputs = jax.device_put((state, batch, jax.random.key(0), agents.Context(np.float32(0), np.float32(0))), device)
    updated = jax.jit(lambda *inputs: model.agent.update(model.networks, *inputs).state)(*inputs)
    pairs = zip(jax.tree.leaves(updated), jax.tree.leaves(state), strict=True)
    return np.concatenate([np.ravel(np.asarray(new, float) - old) for new, old in pairs if np.ndim(new) > 1])


def main(name: str, env_name: str = "") -> None:
    flags = cli.parse_flags(name, [f"--env_name={env_name}"] if env_name else [])
    env = environments.to_batched(environments.NamedEnvironment(flags.env_name)(seed=0), seed=0)
    model = Model(registry.agent_class(name)(**flags.hyperparameters), env.spec, None)
    state = jax.device_get(jax.jit(model.init)(jax.random.key(0)))
    batch = experience(model, state, env)
    expected, errors = change(model, state, batch, jax.devices("cpu")[0]), {}
    for precision in ("default", "float32"):
        with jax.default_matmul_precision(precision):
            difference = change(model, state, batch, jax.devices()[0]) - expected
        errors[precision] = float(np.linalg.norm(difference) / np.linalg.norm(expected))
    print(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1].split(":"))
