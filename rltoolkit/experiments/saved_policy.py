"""Loads a saved policy. Nothing in a run folder is ever run as code."""

import os
import pathlib
import warnings
from typing import Any, Literal

import numpy as np
import tree

from rltoolkit import population
from rltoolkit.agents import Agent, registry
from rltoolkit.core.actor import Actor
from rltoolkit.core.model import Model, NetworkFactory
from rltoolkit.core.named_arrays import from_named_arrays, named_arrays
from rltoolkit.core.xla import settings
from rltoolkit.environments import fitting, masks
from rltoolkit.errors import InputError
from rltoolkit.experiments import config
from rltoolkit.nodes import evaluation
from rltoolkit.run_folder import checkpoints, folders, network_probe, records
from rltoolkit.specs import FIRST, MID, Array, EnvironmentSpec, Step, Tree


class Policy:
    """Acts in one env as the evaluator does: `policy(observation) -> action`, in the env's own spaces."""

    def __init__(self, model: Model, parameters: Tree, progress: tuple[int, float, int], seed: int) -> None:
        """`progress` holds the env steps, the share of the run, and the updates at which it was saved."""
        self._model, self._parameters, self._progress = model, parameters, progress
        self._actor = self._batched(1, seed)
        self._step_type = FIRST

    @property
    def spec(self) -> EnvironmentSpec:
        """The spec of the env that it was trained on."""
        return self._model.env_spec

    def __call__(self, observation: Tree, action_mask: Array | None = None, *, reward: float = 0.0) -> Tree:
        """`action_mask` is for an env that gives its mask in `info`. No built-in agent reads the last `reward`."""
        if action_mask is not None:
            observation = masks.with_mask(observation, masks.joined(action_mask))
        masks.check_presence(self.spec, observation)
        single = fitting.observe(self.spec, observation)
        batch = tree.map_structure(lambda leaf: leaf[None], single)
        step = Step(np.array([self._step_type], np.int8), np.full(1, reward, np.float32), np.ones(1, np.float32), batch)
        self._step_type = MID
        return tree.map_structure(lambda leaf: leaf[0], self._actor.decide(step).env_action)

    def reset(self) -> None:
        """Forgets the episode so far. Call it whenever the env is reset."""
        self._step_type = FIRST

    def _batched(self, num_envs: int, seed: int) -> Actor:
        actor = Actor(self._model, np.zeros(num_envs), seed, evaluation=True)
        actor.policy = self._parameters
        actor.set_progress(*self._progress)
        return actor


@settings.for_run()
def load_policy(
    workdir: str | os.PathLike[str],
    *,
    checkpoint: Literal["last", "best"] = "last",
    member: int | None = None,
    agent: Agent | None = None,
    network_factory: NetworkFactory | None = None,
    seed: int = 0,
) -> Policy:
    """The policy of a run.

    Args:
        workdir: The run folder.
        checkpoint: The latest policy, or the one that scored highest in an evaluation.
        member: Which member of a population, counting from 0. None: the one that ranked first.
        agent: The run's agent, if it is not a built-in one.
        network_factory: The run's network factory, if it had one.
        seed: For the random numbers of a policy that samples its actions.
    """
    if not isinstance(workdir, str | os.PathLike):
        raise InputError(f"workdir must be the path of a run folder, but it is {workdir!r:.80}.")
    if agent is not None:
        config.check_agent(agent)
    config.check_network_factory(network_factory)
    folder = pathlib.Path(workdir).expanduser()
    record = folders.read_record(folder)
    saved = _find_checkpoint(folder, record, checkpoint)
    if record["custom_networks"] and network_factory is None:
        raise InputError(
            f"The run in {folder} has networks of its own, and a run folder holds no code. "
            "Pass the same function: load_policy(workdir, network_factory=...)."
        )
    members = record["population"]
    if member is not None:
        _check_member(folder, member, members, checkpoint)
    if checkpoint == "last":
        member = saved.counters["best_member"] if member is None else member
        updates = saved.counters["players"][member]["learner_steps"]
    else:  # it holds one policy, whose updates the first release did not store
        member, updates = 0, saved.counters.get("learner_steps", 0)

    agent = records.as_recorded(agent or _rebuild_agent(record), record["agent"])
    records.check_agent(record, agent)
    agent = evaluation.in_mode(agent, saved.counters.get("eval_mode"))  # greedy or sampled, as it was evaluated
    tuned = population.agent_hyperparameters(record["tuned"])
    model = Model(agent, records.environment_spec(record), network_factory, tuned)
    parameters = _fit_parameters(model, saved.read(checkpoints.part_of(member, "policy")))
    network_probe.check(agent, model.env_spec, network_factory, record)
    steps = saved.counters["actor_steps"]
    return Policy(model, parameters, (steps // members, min(1.0, steps / record["max_num_actor_steps"]), updates), seed)


def _find_checkpoint(folder: pathlib.Path, record: dict[str, Any], which: str) -> checkpoints.Checkpoint:
    if which not in ("last", "best"):
        raise InputError(f"checkpoint must be 'last' or 'best', but it is {which!r}.")
    kind = checkpoints.BEST if which == "best" else checkpoints.LATEST
    if saved := checkpoints.Series(folder, record["run_id"], kind).newest(warnings.warn, checkpoints.POLICIES):
        return saved
    if which == "best":
        reason = "no evaluation has finished"
    elif folders.has_saved(folder, record):
        reason = f"its checkpoints are not in {folder / checkpoints.FOLDER}"
    else:
        reason = "it has saved no checkpoint yet"
    raise InputError(f"The run in {folder} has no {which} policy: {reason}.")


def _check_member(folder: pathlib.Path, member: int, members: int, which: str) -> None:
    is_member = not isinstance(member, bool | float) and member in range(members)
    if not is_member or (which == "best" and members > 1):
        raise InputError(
            f"The run in {folder} has no {which} policy of member {member!r}. Its members are 0 to {members - 1}, "
            "and only the last checkpoint holds them all."
        )


def _fit_parameters(model: Model, arrays: dict[str, np.ndarray]) -> Tree:
    """The saved arrays as the model's policy."""
    saved = {name: list(array.shape) for name, array in arrays.items()}
    needed = {name: list(leaf.shape) for name, leaf in named_arrays(model.policy_shapes).items()}
    if mismatches := records.differences(saved, needed):
        raise InputError("These networks do not fit the saved policy:\n  " + "\n  ".join(mismatches[:12]))
    return from_named_arrays(model.policy_shapes, arrays)


def _rebuild_agent(record: dict[str, Any]) -> Agent:
    if record["agent_name"].startswith("custom:"):
        raise InputError(
            f"The run's agent, {record['agent_name'].removeprefix('custom:')}, is not built in, and a run folder "
            "holds no code. Pass the same agent: load_policy(workdir, agent=...)."
        )
    return registry.agent_class(record["agent_name"])(**record["agent"])
