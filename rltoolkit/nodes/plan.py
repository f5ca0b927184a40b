"""What the launcher works out from a config, and every node is given. It holds no user code."""

import dataclasses
import math
import pathlib
from typing import Any

from rltoolkit.launch.graph import Limits
from rltoolkit.population.rules import Rules
from rltoolkit.replay import Queue, Table
from rltoolkit.replay.pacing import Pacing
from rltoolkit.replay.rows import Schema
from rltoolkit.settings import Settings
from rltoolkit.specs import EnvironmentSpec

LOCAL = "local"  # the launcher of a single-process run


def limits(settings: Settings, num_envs: int) -> Limits:
    """How patient supervision is, in a run that makes this many envs."""
    startup_timeout = settings.startup_timeout + settings.env_start_interval * num_envs
    # A fault may take a timeout, or a checkpoint period, to show. Restarts must not expire faster than that.
    slowest_fault = max(settings.stall_timeout, startup_timeout, settings.checkpoint_every)
    restart_window = max(3600, 2 * (settings.max_restarts + 1) * slowest_fault)
    return Limits(settings.stall_timeout, startup_timeout, settings.max_restarts, restart_window)


@dataclasses.dataclass(frozen=True)
class Plan:
    settings: Settings
    workdir: pathlib.Path
    launcher: str
    replay: str
    num_actors: int
    num_envs: int  # in each actor
    seats: int  # slots in each env
    rules: Rules
    spec: EnvironmentSpec
    table: Table
    schema: Schema
    record: dict[str, Any]  # the contents of config.json
    replay_shards: int = 1
    num_learners: int = 1
    inference_node: bool = False
    on_cluster: bool = False
    notices: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        task = f"{self.record['agent_name'].removeprefix('custom:')} on {self.record['env_name'] or 'your env'}"
        nodes = "one process" if self.launcher == LOCAL else f"{self.launcher}, actors {self.num_actors}"
        nodes += f", members {self.rules.members}" * (self.rules.members > 1)
        return f"{task} ({nodes}, envs {self.total_envs}, {self.replay} replay) in {self.workdir}"

    @property
    def total_envs(self) -> int:
        return self.num_actors * self.num_envs

    def lanes(self, player: int = 0) -> int:
        """The size of the batch that a player acts on, in each actor."""
        return self.rules.lanes(player, self.num_envs, self.seats)

    @property
    def num_slots(self) -> int:
        """A member's lanes in all actors."""
        return self.num_actors * self.lanes()

    @property
    def batch_size(self) -> int:
        return self.table.batch_size or self.num_slots

    @property
    def learner_windows(self) -> int:
        """Windows that one learner step samples."""
        return self.batch_size * self.table.updates_per_step

    @property
    def turn_steps(self) -> int:
        """Env steps that an actor takes between reports: enough for a learner step, and to dwarf the report."""
        if self.table.is_queue:
            return self.num_envs * self.seats * self.table.windows.length
        for_learner = self.learner_windows / self.table.samples_per_insert * self.table.windows.stride
        least = 64 if self.launcher == LOCAL else max(256, 8 * self.lanes())
        return self.rules.members * max(least, self.lanes(), min(1024, math.ceil(for_learner)))

    @property
    def turn_windows(self) -> int:
        """About how many windows a turn makes for each member."""
        if self.table.is_queue:
            return self.lanes()
        return math.ceil(self.turn_steps / self.table.windows.stride / self.rules.members)

    @property
    def steps_to_refill(self) -> int:
        """The fewest env steps with which a resumed run can make an update. A queue starts empty."""
        if not self.table.is_queue:
            return 1
        unrolls = math.ceil(self.learner_windows / self.lanes()) * self.lanes()  # an actor's unrolls end together
        return self.rules.members * unrolls * self.table.windows.length

    @property
    def saves_replay(self) -> bool:
        """A queue's contents would be stale after a restart."""
        return self.settings.checkpoint_replay and not self.table.is_queue

    def pacing(self) -> Pacing:
        """In one process the sides alternate. Otherwise the slack lets every actor work while the learner does."""
        table, slack = self.table, float(self.learner_windows)
        if self.launcher != LOCAL and isinstance(table.sampler, Queue):
            slack += min(table.sampler.max_lag * slack, max(slack, self.num_slots))
        elif self.launcher != LOCAL:
            slack += slack + table.samples_per_insert * self.turn_windows * (self.num_actors + 1)
        return Pacing(table.samples_per_insert, table.min_size, self.learner_windows, slack)
