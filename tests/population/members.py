"""An agent whose score is a hyperparameter, and whose state tells where it came from."""

import dataclasses
import json

import gymnasium
import jax
import jax.numpy as jnp

from rltoolkit.agents import Update, param
from rltoolkit.run_folder import checkpoints
from tests import toy

TRACES = []


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bidder(toy.Tally):
    """Always plays `bid`. It records the least and the most that it finds itself to have bid in its batches."""

    bid: float = param(0.0, "", low=0, high=99, tune=(0, 99))

    def init(self, networks, spec, key):
        return {"origin": jax.random.uniform(key), "least": 99, "most": 0, "strays": 0, "reward": 0.0}

    def act(self, networks, policy, carry, step, key, context, *, evaluation):
        TRACES.append("act")
        return jnp.full(step.reward.shape, self.bid).astype(jnp.int32), carry, ()

    def update(self, networks, state, batch, key, context):
        TRACES.append("update")
        strays = batch.mask & (batch.action != jnp.asarray(self.bid).astype(jnp.int32))
        seen = {
            "least": jnp.minimum(state["least"], jnp.where(batch.mask, batch.action, 99).min()),
            "most": jnp.maximum(state["most"], jnp.where(batch.mask, batch.action, 0).max()),
            "strays": state["strays"] + strays.sum(),
            "reward": jnp.where(batch.mask, batch.step.reward[1:], 0).sum() / jnp.maximum(batch.mask.sum(), 1),
        }
        return Update({**state, **seen}, {})


class Auction(toy.Env):
    """Pays the action less 200, so every return is negative. Its info holds the opposite."""

    action_space = gymnasium.spaces.Discrete(100)

    def __init__(self, length=3):
        super().__init__(length)

    def step(self, action):
        observation, _, ended, truncated, _ = super().step(action)
        return observation, action - 200.0, ended, truncated, {"thrift": -action, "bonus": 2.0}


def config(workdir, steps=2400, factory=lambda seed: Auction(), **settings):
    settings = {"agent": Bidder(max_lag=0), "population": 4, "num_envs": 4, "population_period": 400, **settings}
    return toy.config(workdir, factory, steps, **settings)


def decisions(workdir):
    return [json.loads(line) for line in (workdir / "population.jsonl").read_text().splitlines()]


def state(workdir, member):
    arrays = toy.saved(workdir).read(checkpoints.part_of(member, "learner"))
    return {name.removeprefix("state/").removeprefix("agent/"): array for name, array in arrays.items()}
