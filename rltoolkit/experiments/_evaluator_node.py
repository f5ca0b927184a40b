"""The evaluator node: scores the policy on envs of its own, without exploring and without writing to replay."""

from typing import Any

import jax
import numpy as np

from rltoolkit.agents import _jax
from rltoolkit.agents._actor import Actor
from rltoolkit.agents._model import Model
from rltoolkit.experiments._actor_node import SLICE_SECONDS, make_environment
from rltoolkit.experiments._config import ExperimentConfig
from rltoolkit.experiments._evaluation import Evaluation
from rltoolkit.experiments._follower import Follower
from rltoolkit.experiments._messages import EvaluatorReport, Turn
from rltoolkit.experiments._plan import Plan, seeds
from rltoolkit.launch._graph import Status, Waiting


class EvaluatorNode:
    def __init__(self, config: ExperimentConfig, plan: Plan, coordinator: Any, learner: Any) -> None:
        self._config, self._coordinator = config, coordinator
        num_envs = min(plan.num_envs, config.eval_episodes)
        actor_seed, *env_seeds = seeds(config.seed, "evaluator", coordinator.join("evaluator"), 1 + num_envs)
        model = Model(config.agent, plan.spec, config.network_factory, plan.rules.tuned)
        self._env = make_environment(config, plan, env_seeds, plan.total_envs, evaluation=True)
        self._env.reset()  # a slow first reset is start-up, not a hang
        self._actor = Actor(model, np.zeros(self._env.num_envs), actor_seed, evaluation=True)
        self._follower = Follower("evaluator", model, self._actor, learner)
        self._task: tuple[Turn, Evaluation] | None = None

    def step(self) -> Status | Waiting:
        if self._task is None:
            turn = self._coordinator.evaluator_turn(None)
            if not isinstance(turn, Turn):
                return turn
            self._follower.follow(turn.member, turn)
            config = self._config
            self._task = turn, Evaluation(self._env, self._actor, config.eval_episodes, config.eval_max_steps)
        turn, evaluation = self._task
        if not evaluation.advance(SLICE_SECONDS):
            return Status.DONE if self._coordinator.is_ending() else Status.WORKING
        _, returns, lengths = map(list, zip(*evaluation.episodes, strict=True))
        policy = jax.device_get(_jax.named_arrays(self._actor.policy))
        self._coordinator.evaluator_turn(EvaluatorReport(turn, returns, lengths, evaluation.cut_off, policy))
        self._task = None
        return Status.WORKED

    def close(self) -> None:
        self._env.close()
