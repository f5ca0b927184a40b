"""The run's counts and statistics, and the records that are made from them."""

import collections
import dataclasses
import statistics
import time
from typing import Any

from rltoolkit.experiments import _files
from rltoolkit.experiments._checkpoints import Checkpoint
from rltoolkit.experiments._messages import ActorReport, EvaluatorReport, LearnerReport
from rltoolkit.experiments._plan import Plan
from rltoolkit.monitoring import _timing


@dataclasses.dataclass
class Counters:
    """What carries over to a resumed run. A checkpoint's manifest stores these by name."""

    actor_steps: int = 0
    episodes: int = 0
    version: int = 0
    learner_steps: int = 0
    skipped_updates: int = 0
    policy_lag_max: int = 0
    max_priority: float = 1.0
    seconds: float = 0.0  # of training, over all launches
    debt: float = 0.0
    evaluated_at: int = 0
    metrics_bytes: int = 0
    recent_returns: list[float] = dataclasses.field(default_factory=list)
    incarnations: dict[str, int] = dataclasses.field(default_factory=dict)  # times that each node has started

    @classmethod
    def of(cls, checkpoint: Checkpoint | None) -> "Counters":
        saved = checkpoint.counters if checkpoint else {}
        return cls(**{field.name: saved[field.name] for field in dataclasses.fields(cls) if field.name in saved})


class Ledger:
    """Adds up reports. Lines of metrics fall due by env steps, so one seed always gives the same lines."""

    def __init__(self, plan: Plan, counters: Counters) -> None:
        self.counters = counters
        self.policy_lag = 0
        self.evaluation: dict[str, Any] = {}
        self._eval_returns: list[float] = []
        self._batches, self._stale = 0, 0.0
        self._plan = plan
        self._resumed_from, self._earlier_seconds = counters.actor_steps, counters.seconds
        self._started: float | None = None
        self._period = min(20_000, max(100, plan.settings.max_num_actor_steps // 200))
        self._line_steps, self._line_seconds = counters.actor_steps, counters.seconds
        self._since_line: dict[str, list[float]] = collections.defaultdict(list)
        self._spent: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def start_clock(self) -> None:
        self._started = self._started or time.monotonic()

    def add_acting(self, report: ActorReport) -> None:
        counters = self.counters
        counters.actor_steps += report.steps
        counters.episodes += len(report.returns)
        counters.recent_returns = (counters.recent_returns + report.returns)[-100:]
        self._since_line["episode_return"] += report.returns
        self._since_line["episode_length"] += report.lengths
        if not self._plan.table.is_queue:  # replay is meant to be old; what counts is how old it is on arrival
            self._add_lag(counters.version - report.version)
        self._add_time("actor", report.seconds)

    def add_learning(self, report: LearnerReport) -> None:
        counters = self.counters
        counters.version, counters.learner_steps, counters.skipped_updates = report.counts
        counters.max_priority = max(counters.max_priority, report.max_priority)
        for name, value in report.metrics.items():
            self._since_line[f"learner/{name}"].append(value)
        if self._plan.table.is_queue:
            self._add_lag(report.lag)
            self._batches += 1
            self._stale += report.metrics.get("stale_fraction", 0)
        self._add_time("learner", report.seconds)

    def add_evaluation(self, report: EvaluatorReport) -> dict[str, Any]:
        """Returns its line of metrics."""
        self.evaluation = {
            "eval_return_mean": statistics.fmean(report.returns),
            "eval_return_std": statistics.pstdev(report.returns),
            "eval_length_mean": statistics.fmean(report.lengths),
            "eval_episodes": len(report.returns),
        }
        self.counters.evaluated_at, self._eval_returns = report.turn.env_steps, report.returns
        return {"actor_steps": report.turn.env_steps, "seconds": self.counters.seconds, **self.evaluation}

    def take_line(self, replay_size: int, final: bool = False) -> dict[str, Any] | None:
        """The means since the last line, if another line is due."""
        counters = self.counters
        due = counters.actor_steps // self._period > self._line_steps // self._period
        if not (due or (final and self._since_line)):
            return None
        seconds = counters.seconds - self._line_seconds
        line = {
            "actor_steps": counters.actor_steps,
            "learner_steps": counters.learner_steps,
            "episodes": counters.episodes,
            "seconds": counters.seconds,
            "replay_size": replay_size,
            **{name: statistics.fmean(values) for name, values in sorted(self._since_line.items()) if values},
        }
        if counters.actor_steps > self._line_steps:
            line["steps_per_second"] = (counters.actor_steps - self._line_steps) / seconds
        self._line_steps, self._line_seconds = counters.actor_steps, counters.seconds
        self._since_line.clear()
        return line

    @property
    def recent_return(self) -> float | None:
        """The mean of the last 100 training episodes."""
        return statistics.fmean(self.counters.recent_returns) if self.counters.recent_returns else None

    @property
    def stale_fraction(self) -> float:
        """The share of a queue's steps that came too late to be learned from."""
        return self._stale / max(1, self._batches)

    def summary(self, status: str, error: str | None) -> dict[str, Any]:
        counters, plan = self.counters, self._plan
        seconds = counters.seconds - self._earlier_seconds
        shares = _timing.shares(self._spent, {"actor": plan.num_actors, "learner": 1}, seconds)
        return {
            "format_version": _files.FORMAT_VERSION,
            "status": status,
            "error": error,
            "actor_steps": counters.actor_steps,
            "learner_steps": counters.learner_steps,
            "skipped_updates": counters.skipped_updates,
            "episodes": counters.episodes,
            "seconds": counters.seconds,
            "steps_per_second": (counters.actor_steps - self._resumed_from) / seconds if seconds else 0.0,
            "train_return_mean": self.recent_return,
            "eval_return_mean": None,
            **(
                {**self.evaluation, "eval_returns": self._eval_returns} if status == "finished" else {}
            ),  # only then is it the final policy's
            "policy_lag_max": counters.policy_lag_max,
            "stale_fraction": self.stale_fraction,
            "actor_restarts": 0,  # a supervisor fills in these two
            "graph_restarts": 0,
            "resumed_from_step": self._resumed_from,
            "launcher": plan.launcher,
            "replay": plan.replay,
            "num_actors": plan.num_actors,
            "num_envs": plan.num_envs,
            "time_shares": shares,
            "bottleneck": _timing.bottleneck(shares),
        }

    def _add_lag(self, lag: int) -> None:
        self.policy_lag = max(lag, 0)  # a policy is published just before it is reported
        self.counters.policy_lag_max = max(self.counters.policy_lag_max, lag)
        self._since_line["policy_lag"].append(self.policy_lag)

    def _add_time(self, role: str, seconds: dict[str, float]) -> None:
        self._spent[role].update(seconds)
        if self._started:
            self.counters.seconds = self._earlier_seconds + time.monotonic() - self._started
