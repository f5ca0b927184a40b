"""Makes the envs of an actor or the evaluator."""

import time

from rltoolkit.environments import BatchedEnvironment, factories
from rltoolkit.errors import InputError
from rltoolkit.nodes.plan import Plan
from rltoolkit.settings import UserCode

SLICE_SECONDS = 0.2  # a node steps its envs for this long at a time, so that a slow env does not look like a hang


def make(code: UserCode, plan: Plan, env_seeds: list[int], first_index: int, evaluation: bool) -> BatchedEnvironment:
    """One env for each seed, as a batch. With `env_start_interval`, the run's envs start in order of `env_index`."""
    interval = plan.settings.env_start_interval
    if plan.distributed:  # all nodes start at once
        time.sleep(interval * first_index)
    elif first_index:  # the node before this one has just made its last env
        time.sleep(interval)
    env = factories.make_batch(code.environment_factory, env_seeds, first_index, evaluation, interval, plan.spec)
    has_planned_size = evaluation or env.num_envs == plan.num_envs * plan.seats
    if (env.spec, env.seats) != (plan.spec, plan.seats) or not has_planned_size:
        env.close()
        raise InputError(
            f"The factory made {env.num_envs // env.seats} envs of {env.spec} from env_index {first_index}, but "
            f"the run was planned for {plan.num_envs} of {plan.spec}. "
            "Make it give the same spaces and sizes on every call."
        )
    return env
