"""Everything that is checked before launch. It ends in a `Plan`."""

import dataclasses
import math
import pathlib
import time
from collections.abc import Mapping
from typing import Any

from rltoolkit.agents import Agent, registry
from rltoolkit.core.model import Model
from rltoolkit.environments import factories
from rltoolkit.errors import InputError
from rltoolkit.experiments import launchers, resources
from rltoolkit.experiments.config import ExperimentConfig
from rltoolkit.launch.watchdog import Watchdog
from rltoolkit.monitoring import loggers
from rltoolkit.nodes.plan import LOCAL, Plan, limits
from rltoolkit.population.rules import read
from rltoolkit.replay import Episodes, Prioritized, Queue, Unrolls
from rltoolkit.run_folder import records
from rltoolkit.seeding import seeds
from rltoolkit.specs import EnvironmentSpec


def make_plan(
    config: ExperimentConfig,
    launcher: str,
    num_actors: int = 1,
    on_cluster: bool = False,
    resumed: Mapping[str, Any] | None = None,
) -> Plan:
    """Touches no file. `resumed` is the record of the run to resume, whose spec and number of envs are kept."""
    if not isinstance(config, ExperimentConfig):
        raise InputError(f"Expected an ExperimentConfig, but got {config!r:.80}.")
    if type(num_actors) is not int or num_actors < 1:
        raise InputError(f"num_actors must be a whole number of at least 1, but it is {num_actors!r}.")
    replay = launchers.choose_replay(config, launcher, on_cluster)
    loggers.check(config.loggers)
    stored_spec = records.environment_spec(resumed) if resumed else None
    default = (resumed["num_envs"] or 1) if resumed else default_num_envs(config.agent, num_actors)
    with Watchdog(limits(config, num_envs=3)) as watchdog:
        watchdog.starting("The first env")
        spec, num_envs, seats, footprint = _probe(config, num_actors, default, stored_spec)
    if num_envs == default > 1:  # so that the record holds it, whatever the default is later
        config = dataclasses.replace(config, num_envs=num_envs)
    rules, distributed = read(config, config.agent, seats), launcher != LOCAL
    if rules.objective.startswith("episode/") and not config.episode_observers:
        raise InputError(f"The objective {rules.objective} must come from an observer. Add one to episode_observers.")
    num_slots = num_actors * rules.lanes(0, num_envs, seats)
    model = Model(config.agent, spec, config.network_factory, rules.tuned, num_slots)
    plan = Plan(
        settings=config._settings(),
        workdir=_workdir(config),
        launcher=launcher,
        replay=replay,
        num_actors=num_actors,
        num_envs=num_envs,
        seats=seats,
        rules=rules,
        spec=spec,
        table=model.table,
        schema=model.row_format.schema,
        record=records.describe(config._settings(), config._code(), model, {n: rules.values[n] for n in rules.ranges}),
        replay_shards=config.replay_shards if distributed else 1,
        num_learners=config.num_learners if distributed else 1,
        inference_node=config.inference_node and distributed,
        on_cluster=on_cluster,
    )
    _check_sizes(plan)
    _check_nodes(plan)
    resources.check(plan, footprint)
    _check_length(plan, config.agent)
    # A queue may pack as many unrolls together as divide both every write and every draw.
    group = math.gcd(plan.lanes(), plan.learner_windows // plan.num_learners)
    return dataclasses.replace(plan, schema=plan.schema._replace(group=group))


def default_num_envs(agent: Agent, num_actors: int) -> int:
    """The envs in each actor of a new run that leaves `num_envs` unset. Two actors share the envs of one."""
    wanted = getattr(agent, "default_num_envs", 1)
    return wanted if num_actors == 1 else math.ceil(wanted / 2)


def _workdir(config: ExperimentConfig) -> pathlib.Path:
    name = registry.name_of(config.agent).rpartition(":")[2]
    fresh = f"runs/{name}_{time.strftime('%Y%m%d_%H%M%S')}_{time.time_ns() % 10**6:06d}"
    return pathlib.Path(config.workdir or fresh).expanduser().absolute()


def _probe(
    config: ExperimentConfig, num_actors: int, default_size: int, stored_spec: EnvironmentSpec | None
) -> tuple[EnvironmentSpec, int, int, resources.Footprint]:
    """The envs' spec, their number in each actor, the seats of each, and what each costs."""
    factory, before = config.environment_factory, resources.current_footprint()
    unused_index = (num_actors + 1) * (config.num_envs or default_size)
    probe_seeds = seeds(config.seed, "probe", 0, 2)
    with factories.probe(factory, probe_seeds, unused_index, config.env_start_interval, stored_spec) as probed:
        env, has_fixed_size = probed
        spec, size, seats = env.spec, env.num_envs // env.seats, env.seats
        costs = zip(before, resources.current_footprint(), strict=True)
        footprint = resources.Footprint(*[max(0, math.ceil((new - old) / (2 * size))) for old, new in costs])
    time.sleep(config.env_start_interval)
    if not has_fixed_size:
        return spec, config.num_envs or (default_size if size == 1 else size), seats, footprint
    if config.num_envs not in (None, size):
        raise InputError(
            f"num_envs is {config.num_envs}, but the factory makes a vector env of {size}. "
            "Leave num_envs unset, or let the factory take a `num_envs` parameter."
        )
    return spec, size, seats, footprint


def _check_sizes(plan: Plan) -> None:
    table = plan.table
    if isinstance(table.sampler, Queue):
        if not isinstance(table.windows, Unrolls):
            raise InputError("An agent that learns from a Queue must cut its windows as Unrolls.")
        # What one batch leaves of an actor's unrolls waits for later batches.
        lag = math.ceil(plan.lanes() / plan.batch_size) if plan.batch_size % plan.lanes() else 0
        if lag > table.sampler.max_lag:
            raise InputError(
                f"With batches of {plan.batch_size} unrolls from actors of {plan.lanes()} envs, steps would be up to "
                f"{lag} updates old, and max_lag is {table.sampler.max_lag}. "
                f"Make batch_size a multiple of {plan.lanes()}."
            )
    elif plan.batch_size > table.capacity:
        raise InputError(
            f"A batch of {plan.batch_size:,} is larger than replay, which holds {table.capacity:,}. "
            "Lower batch_size or raise max_replay_size."
        )


def _check_length(plan: Plan, agent: Agent) -> None:
    """Refuses a run that would end before every member has made an update."""
    table, steps = plan.table, plan.settings.max_num_actor_steps
    actors = min(plan.num_actors, math.ceil(steps / plan.turn_steps))  # those that get a turn
    windows = table.min_size + math.ceil(plan.learner_windows / table.samples_per_insert)
    if table.is_queue:  # all of an actor's unrolls end together
        windows = math.ceil(windows / plan.lanes()) * plan.lanes()
    elif plan.replay == "reverb":  # each actor holds windows back until they fill an item
        from rltoolkit.replay.reverb.native import Layout  # which needs Reverb's protobuf

        per_item = Layout(table, plan.schema).per_item
        windows = math.ceil(windows / per_item) * per_item + (actors - 1) * (per_item - 1)
    stride = 1 if isinstance(table.windows, Episodes) else table.windows.stride  # an episode may be short
    unfinished = actors * plan.lanes() * (table.windows.length - table.windows.stride)  # steps in open windows
    needed = plan.rules.members * (windows * stride + unfinished)
    if steps < needed:
        causes = ["unroll_length", "batch_size"] if table.is_queue else ["min_replay_size"]
        own = [name for name in causes if hasattr(agent, name)]
        raise InputError(
            f"A run of {steps:,} steps would end before its first update, which needs {needed:,}. Raise num_steps "
            "(max_num_actor_steps in Python)" + (f", or lower the agent's {own[0]}." if own else ".")
        )


def _check_nodes(plan: Plan) -> None:
    table = plan.table
    if plan.replay_shards > 1 and table.is_queue:
        raise InputError("An on-policy agent's queue holds a few batches in order, so leave replay_shards at 1.")
    if plan.replay_shards > plan.num_actors:
        raise InputError(
            f"Each actor writes to one shard, so {plan.replay_shards} replay_shards need at least as many actors, "
            f"but num_actors is {plan.num_actors}."
        )
    if plan.batch_size % plan.num_learners:
        raise InputError(
            f"A batch of {plan.batch_size} does not divide among {plan.num_learners} learners. "
            "Make batch_size a multiple of num_learners."
        )
    if plan.inference_node and isinstance(table.sampler, Prioritized) and table.sampler.from_actor:
        raise InputError("Actors that compute priorities need the model, so leave inference_node off.")
