"""Plays a saved policy."""

import contextlib

import tree

from rltoolkit.environments import BatchedEnvironment, factories, fitting
from rltoolkit.errors import InputError
from rltoolkit.experiments import Policy
from rltoolkit.nodes.evaluation import Evaluation
from rltoolkit.seeding import seeds
from rltoolkit.specs import EnvironmentSpec, Tree


def make_envs(factory: factories.Factory, count: int, seed: int) -> contextlib.closing[BatchedEnvironment]:
    """Their seeds are none that training, or its evaluations, used."""
    return contextlib.closing(factories.make_batch(factory, seeds(seed, "evaluate", 0, count), evaluation=True))


def play(policy: Policy, env: BatchedEnvironment, episodes: int, max_steps: int, seed: int) -> Evaluation:
    env = fitting.fit(env, policy.spec, any_bounds=True)
    _check_fit(policy.spec, env.spec)
    evaluation = Evaluation(env, policy._batched(env.num_envs, seed), episodes, max_steps)
    evaluation.advance()
    return evaluation


def _check_fit(trained: EnvironmentSpec, given: EnvironmentSpec) -> None:
    """Other bounds on the observations are allowed, so that a policy can be tried on a variant of its task."""

    def layout(spec: EnvironmentSpec) -> Tree:
        return tree.map_structure(lambda leaf: f"{leaf.dtype}{leaf.shape}", spec.observations), spec.actions

    if layout(trained) != layout(given):
        raise InputError(
            f"The policy observes {trained.observations} and chooses {trained.actions}, but this env gives "
            f"{given.observations} and takes {given.actions}. Name the env that it was trained on."
        )
