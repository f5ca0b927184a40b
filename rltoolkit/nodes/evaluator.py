"""The evaluator node: scores the policy on envs of its own, without exploring and without writing to replay."""

from typing import Any

import jax
import numpy as np

from rltoolkit.core.actor import Actor
from rltoolkit.core.model import Model
from rltoolkit.core.named_arrays import named_arrays
from rltoolkit.core.xla import settings
from rltoolkit.experiments.config import ExperimentConfig
from rltoolkit.launch.graph import Status, Waiting
from rltoolkit.nodes.actor import SLICE_SECONDS, make_environment
from rltoolkit.nodes.evaluation import Evaluation, better_mode, in_mode, modes
from rltoolkit.nodes.follower import Follower
from rltoolkit.nodes.messages import EvaluatorReport, Turn
from rltoolkit.nodes.plan import Plan
from rltoolkit.seeding import seeds


class EvaluatorNode:
    """A stochastic policy plays each evaluation twice: greedily, and by sampling."""

    @settings.for_run()
    def __init__(self, config: ExperimentConfig, plan: Plan, coordinator: Any, learner: Any) -> None:
        self._config, self._coordinator = config, coordinator
        num_envs = min(plan.num_envs, config.eval_episodes)
        actor_seed, *env_seeds = seeds(config.seed, "evaluator", coordinator.join("evaluator"), 1 + num_envs)
        self._env = make_environment(config, plan, env_seeds, plan.total_envs, evaluation=True)
        self._env.reset()  # a slow first reset is start-up, not a hang
        self._actors: dict[str | None, Actor] = {}
        for mode in modes(config.agent):
            model = Model(in_mode(config.agent, mode), plan.spec, config.network_factory, plan.rules.tuned)
            self._actors[mode] = Actor(model, np.zeros(self._env.num_envs), actor_seed, evaluation=True)
        self._follower = Follower("evaluator", model, self._actors[mode], learner)
        self._turn: Turn | None = None
        self._evaluations: dict[str | None, Evaluation] = {}

    def step(self) -> Status | Waiting:
        if self._turn is None:
            answer = self._coordinator.evaluator_turn(None)
            if not isinstance(answer, Turn):
                return answer
            self._turn = answer
            self._start(answer)
        if not all(evaluation.advance(SLICE_SECONDS) for evaluation in self._evaluations.values()):
            return Status.DONE if self._coordinator.is_ending() else Status.WORKING
        scores = {mode: evaluation.score() for mode, evaluation in self._evaluations.items()}
        policy = jax.device_get(named_arrays(self._follower.actor.policy))
        self._coordinator.evaluator_turn(EvaluatorReport(self._turn, scores, better_mode(scores), policy))
        self._turn = None
        return Status.WORKED

    def close(self) -> None:
        self._env.close()

    def _start(self, turn: Turn) -> None:
        """One policy is fetched, so that every mode plays the same version."""
        self._follower.follow(turn.member, turn)
        config = self._config
        for mode, actor in self._actors.items():
            actor.policy = self._follower.actor.policy
            actor.set_progress(turn.env_steps, turn.progress)
            self._evaluations[mode] = Evaluation(self._env, actor, config.eval_episodes, config.eval_max_steps)
