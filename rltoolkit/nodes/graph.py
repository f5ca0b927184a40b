"""The experiment's graph, which every launcher runs.

actor × N ──rows──▶ replay ──batches──▶ learner ──policy──▶ actors, evaluator
    └─────────── turns and reports ───────────▶ coordinator
"""

import dataclasses
import os

from rltoolkit.experiments.config import ExperimentConfig
from rltoolkit.experiments.resources import replay_bytes
from rltoolkit.launch.graph import Graph, Handle, Needs, NodeSpec
from rltoolkit.nodes.actor import ActorNode
from rltoolkit.nodes.coordinator.node import Coordinator
from rltoolkit.nodes.evaluator import EvaluatorNode
from rltoolkit.nodes.inference import InferenceNode
from rltoolkit.nodes.learner import LearnerNode
from rltoolkit.nodes.plan import Plan, limits
from rltoolkit.nodes.replay import ReplayNode
from rltoolkit.system.machine import shared_gpu, usable_cores


def make_graph(config: ExperimentConfig, plan: Plan) -> Graph:
    coordinator = Handle("coordinator")
    shards, learners = _handles("replay", plan.replay_shards), _handles("learner", plan.num_learners)
    policies = Handle("inference") if plan.inference_node else learners[0]

    def node(name: str, constructor: type, *arguments: object) -> NodeSpec:
        group = name.partition("_")[0]
        replaceable = group in ("actor", "evaluator")
        return NodeSpec(
            name, group, constructor, arguments, replaceable, _environment(group, plan), _needs(group, plan)
        )

    nodes = [node("coordinator", Coordinator, plan, config.logger_factories, learners, shards)]
    config = dataclasses.replace(config, logger_factories=())  # they may hold a token, which no other node needs
    nodes += [node(each.name, ReplayNode, plan, i, coordinator) for i, each in enumerate(shards)]
    nodes += [node(each.name, LearnerNode, config, plan, i, coordinator, shards) for i, each in enumerate(learners)]
    if plan.inference_node:
        nodes.append(node("inference", InferenceNode, config, plan, coordinator, learners[0]))
    for i in range(plan.num_actors):
        nodes.append(node(f"actor_{i}", ActorNode, config, plan, i, coordinator, policies, shards[i % len(shards)]))
    if config.eval_episodes:
        nodes.append(node("evaluator", EvaluatorNode, config, plan, coordinator, learners[0]))
    return Graph("rltoolkit", tuple(nodes), limits(config, plan.total_envs + plan.num_envs))


def _handles(group: str, count: int) -> list[Handle]:
    return [Handle(f"{group}_{index}" if index else group) for index in range(count)]


def _environment(group: str, plan: Plan) -> dict[str, str]:
    """Only learners and the inference node take an accelerator."""
    if group not in ("learner", "inference"):
        return {**_threads(1), "JAX_PLATFORMS": "cpu"}
    if not plan.on_cluster:
        return _threads(max(2, usable_cores() - plan.num_actors)) | shared_gpu()
    # The hosts' cores are not known here. Several learners that reserve no GPU might all find the same one.
    unreserved = plan.num_learners > 1 and not plan.settings.accelerators_per_learner
    return {"JAX_PLATFORMS": "cpu"} if unreserved else shared_gpu()


def _needs(group: str, plan: Plan) -> Needs:
    settings = plan.settings
    if group == "replay" and not plan.table.is_queue:
        reached = min(
            plan.table.capacity * plan.rules.members, settings.max_num_actor_steps // plan.table.windows.stride
        )
        return Needs(memory=replay_bytes(plan, reached // plan.replay_shards))
    return {
        "coordinator": Needs(beside_launcher=True),
        "learner": Needs(cpus=1, accelerators=settings.accelerators_per_learner),
        "inference": Needs(cpus=1, accelerators=min(1, settings.accelerators_per_learner)),
        "actor": Needs(cpus=settings.cpus_per_actor),
    }.get(group, Needs())


def _threads(count: int) -> dict[str, str]:
    """Sizes XLA's thread pool, unless the user has."""
    return {"PJRT_NPROC": os.environ.get("PJRT_NPROC", str(count))}
