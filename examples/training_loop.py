"""A whole training loop on rltoolkit's core: DQN on CartPole, with no nodes, logs or checkpoints.

`experiments.run_experiment` is made of the same parts. Copy this file when you want a loop of your own.
"""

import functools

import gymnasium
import jax
import numpy as np

from rltoolkit import adders, agents, core, environments, replay, specs
from rltoolkit.agents import dqn

NUM_ENVS, NUM_ITERATIONS = 8, 1_000

# A model is an agent bound to an env. It knows the networks, the replay table and what each row holds.
env = environments.to_batched(gymnasium.make_vec("CartPole-v1", NUM_ENVS), seed=0)
agent = dqn.DQN(learning_rate=3e-3, n_step=5, target_update_period=25, epsilon_decay_steps=5_000)
model = core.Model(agent, env.spec)
table = replay.EmbeddedReplay(model.table, model.row_format.schema, seed=0)
adder = adders.Adder(model.row_format, table.writer(), NUM_ENVS, flush_every=8)

# Acting and learning are pure functions, so JAX can compile them.
act = jax.jit(functools.partial(core.act_step, model, evaluation=False))


@jax.jit
def learn(state, batch, key, context):
    key, update_key = jax.random.split(key)
    update = core.learn_step(model, state, batch, update_key, context)
    return core.where(core.is_finite(update), update.state, state), key


init_key, act_key, learn_key = jax.random.split(jax.random.key(0), 3)
state = jax.jit(model.init)(init_key)
memory = core.initial_memory(model, NUM_ENVS, act_key)
step = env.reset()
adder.add_first(step)
updates, running_returns, episode_returns = 0, np.zeros(NUM_ENVS), []

for iteration in range(1, NUM_ITERATIONS + 1):
    context = agents.Context(env_steps=iteration * NUM_ENVS, progress=iteration / NUM_ITERATIONS, updates=updates)

    # Act, and store what happened. The adder checks each timestep, and cuts the stream into the table's windows.
    choice, memory = act(agent.policy(state), memory, step, context)
    choice = jax.device_get(choice)
    step = env.step(choice.env_action)
    adder.add(choice.action, step, choice.extras, choice.carry)

    # Learn from one batch, once replay holds enough.
    if table.size() >= model.table.min_size:
        batch = model.row_format.unpack(table.sample(model.table.batch_size))
        state, learn_key = learn(state, batch, learn_key, context)
        updates += 1

    running_returns += step.reward
    ended = step.step_type == specs.LAST
    episode_returns += running_returns[ended].tolist()
    running_returns[ended] = 0
    if iteration % 200 == 0:
        print(f"{context.env_steps:6} steps, mean return of the last 20 episodes: {np.mean(episode_returns[-20:]):.0f}")

env.close()
