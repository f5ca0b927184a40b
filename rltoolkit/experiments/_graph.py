"""The experiment's graph, which every launcher runs.

actor × N ──rows──▶ replay ──batches──▶ learner ──policy──▶ actors, evaluator
    └─────────── turns and reports ───────────▶ coordinator
"""

import os

from rltoolkit.experiments._actor_node import ActorNode
from rltoolkit.experiments._config import ExperimentConfig
from rltoolkit.experiments._coordinator import Coordinator
from rltoolkit.experiments._evaluator_node import EvaluatorNode
from rltoolkit.experiments._learner_node import LearnerNode
from rltoolkit.experiments._plan import Plan
from rltoolkit.experiments._replay_node import ReplayNode
from rltoolkit.experiments._resources import usable_cores
from rltoolkit.launch._graph import Graph, Handle, NodeSpec


def make_graph(config: ExperimentConfig, plan: Plan, coordinator_takes_lock: bool = False) -> Graph:
    coordinator, replay, learner = Handle("coordinator"), Handle("replay"), Handle("learner")
    modest = {**_threads(1), "JAX_PLATFORMS": "cpu"}  # only the learner takes an accelerator
    spare_cores = max(2, usable_cores() - plan.num_actors)

    def node(name: str, constructor: type, *arguments: object) -> NodeSpec:
        group = name.partition("_")[0]
        environment = _threads(spare_cores) if group == "learner" else modest
        return NodeSpec(name, group, constructor, arguments, group in ("actor", "evaluator"), environment)

    nodes = [
        node("coordinator", Coordinator, plan, learner, replay, coordinator_takes_lock),
        node("replay", ReplayNode, plan, coordinator),
        node("learner", LearnerNode, config, plan, coordinator, replay),
        *[node(f"actor_{i}", ActorNode, config, plan, i, coordinator, learner, replay) for i in range(plan.num_actors)],
    ]
    if config.eval_episodes:
        nodes.append(node("evaluator", EvaluatorNode, config, plan, coordinator, learner))
    return Graph("rltoolkit", tuple(nodes), config._limits(plan.num_slots + plan.num_envs))


def _threads(count: int) -> dict[str, str]:
    """Sizes XLA's thread pool, unless the user has."""
    return {"PJRT_NPROC": os.environ.get("PJRT_NPROC", str(count))}
