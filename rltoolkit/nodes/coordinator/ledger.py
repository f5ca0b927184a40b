"""The run's counts and statistics, and the records that are made from them."""

import collections
import statistics
import time
from typing import Any

from rltoolkit.monitoring import timing
from rltoolkit.monitoring.display import Progress, Ruling
from rltoolkit.nodes.messages import ActorReport, EvaluatorReport, LearnerReport, PlayerNews, Turn
from rltoolkit.nodes.plan import Plan
from rltoolkit.population.rules import reward_weights
from rltoolkit.population.selection import Decision
from rltoolkit.run_folder import files
from rltoolkit.run_folder.counters import Counters


class Ledger:
    """Adds up reports. Lines of metrics fall due by env steps, so one seed always gives the same lines."""

    def __init__(self, plan: Plan, counters: Counters) -> None:
        self.counters = counters
        self.policy_lag = 0
        self.evaluation: dict[str, Any] = {}
        self._batches, self._stale = 0, 0.0
        self._plan, self._members = plan, counters.players[: plan.rules.members]
        self._unseen_terms: set[str] | None = None  # by every actor that has reported
        self._rulings: collections.deque[Ruling] = collections.deque(maxlen=20 * plan.rules.members)
        self._resumed_from, self._earlier_seconds = counters.actor_steps, counters.seconds
        self._started: float | None = None
        self._period = min(20_000, max(100, plan.settings.max_num_actor_steps // 200))
        self._line_steps, self._line_seconds = counters.actor_steps, counters.seconds
        self._since_line: dict[str, list[float]] = collections.defaultdict(list)
        self._spent: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def start_clock(self) -> None:
        self._started = self._started or time.monotonic()

    def add_acting(self, report: ActorReport) -> None:
        counters, earlier = self.counters, self._unseen_terms
        counters.actor_steps += report.steps
        for member in self._members:
            member.steps_behind += report.steps
        if earlier is None or earlier:
            self._unseen_terms = report.unseen_terms if earlier is None else report.unseen_terms & earlier
            counters.unseen_terms = sorted(self._unseen_terms)
        counters.episodes += len(report.episodes)
        returns = [episode.episode_return for episode in report.episodes]
        counters.recent_returns = (counters.recent_returns + returns)[-100:]
        self._since_line["episode_return"] += returns
        self._since_line["episode_length"] += [episode.length for episode in report.episodes]
        for episode in report.episodes:
            for name, value in episode.scalars.items():
                self._since_line[name].append(value)
            if len(self._members) > 1:
                self._since_line[f"member_{episode.player}/episode_return"].append(episode.episode_return)
        if not self._plan.table.is_queue:  # replay is meant to be old; what counts is how old it is on arrival
            self._add_lag(max(own.version - used for own, used in zip(self._members, report.versions, strict=True)))
        self._add_time("actor", report.seconds)

    def add_learning(self, report: LearnerReport, share_of_debt: float) -> None:
        """An update that pays a share of the learner's debt catches up on the same share of the steps."""
        member = self._members[report.member]
        member.steps_behind *= 1 - share_of_debt
        member.version, member.learner_steps, member.skipped_updates = report.counts
        member.count_updates(report.applied)
        member.max_priority = max(member.max_priority, report.max_priority)
        for name, value in report.metrics.items():
            self._since_line[f"learner/{name}"].append(value)
        if self._plan.table.is_queue:
            self._add_lag(report.lag)
            self._batches += 1
            self._stale += report.metrics.get("stale_fraction", 0)
        self._add_time("learner", report.seconds)

    def add_evaluation(self, report: EvaluatorReport) -> dict[str, Any]:
        """Returns its line of metrics."""
        score = report.scores[report.mode]
        numbers = {
            "eval_return_mean": statistics.fmean(score.returns),
            "eval_return_std": statistics.pstdev(score.returns),
            "eval_length_mean": statistics.fmean(score.lengths),
            "eval_episodes": len(score.returns),
            "eval_cut_off": score.cut_off,
        }
        self.evaluation = {"eval_returns": score.returns}
        if report.mode:
            numbers |= {f"eval_{mode}_return_mean": statistics.fmean(s.returns) for mode, s in report.scores.items()}
            self.evaluation["eval_mode"] = report.mode
        self.evaluation |= numbers
        self.counters.evaluated_at, self.counters.eval_mode = report.turn.actor_steps, report.mode
        line = {"actor_steps": report.turn.actor_steps, "seconds": self.counters.seconds, **numbers}
        return line | ({"eval_member": report.turn.member} if len(self._members) > 1 else {})

    def add_decisions(self, decisions: list[Decision]) -> None:
        for each in decisions:
            action = each.decision if each.donor is None else f"copied {each.donor}"
            self._rulings.append(Ruling(each.period, each.member, each.score, action, each.hyperparameters))

    def turn(self, budget: int = 0, member: int = 0, learning: bool = False) -> Turn:
        steps, players = self.counters.actor_steps, self.counters.players
        if learning:
            steps -= round(players[member].steps_behind)
        news = [PlayerNews(each.version, each.max_priority, reward_weights(each.values)) for each in players]
        progress = min(1.0, steps / self._plan.settings.max_num_actor_steps)
        return Turn(steps, progress, news, len(self._members), budget, member)

    def progress(self, replay_size: int, phase: str, notices: tuple[str, ...]) -> Progress:
        return Progress(
            steps=self.counters.actor_steps,
            total_steps=self._plan.settings.max_num_actor_steps,
            episode_return=self.recent_return,
            eval_return=self.evaluation.get("eval_return_mean"),
            replay_fill=None if self._plan.table.is_queue else replay_size / self._plan.table.capacity,
            policy_lag=self.policy_lag,
            phase=phase,
            notices=notices,
            rulings=tuple(self._rulings),
        )

    def remarks(self) -> list[str]:
        """How a finished run could have used its steps better. Its results hold."""
        found = []
        if skipped := sum(member.skipped_updates for member in self._members):
            found.append(f"{skipped:,} updates were skipped because their loss or gradient was not finite.")
        if self.stale_fraction > 0.1:
            found.append(f"{self.stale_fraction:.0%} of the steps were too stale to learn from. Raise max_lag.")
        if len(self._members) > 1 and self._plan.rules.fraction and not self.counters.copies:
            found.append("No member ever copied another, so this was a random search. population.jsonl says why.")
        return found

    def take_line(self, replay_size: int, final: bool = False) -> dict[str, Any] | None:
        """The means since the last line, if another line is due."""
        counters = self.counters
        due = counters.actor_steps // self._period > self._line_steps // self._period
        if not (due or (final and self._since_line)):
            return None
        seconds = counters.seconds - self._line_seconds
        line = {
            "actor_steps": counters.actor_steps,
            "learner_steps": self.learner_steps,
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
    def new_steps(self) -> int:
        """Env steps since this launch."""
        return self.counters.actor_steps - self._resumed_from

    @property
    def learner_steps(self) -> int:
        return sum(member.learner_steps for member in self._members)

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
        shares = timing.shares(self._spent, {"actor": plan.num_actors, "learner": 1}, seconds)
        return {
            "format_version": files.FORMAT_VERSION,
            "status": status,
            "error": error,
            "actor_steps": counters.actor_steps,
            "learner_steps": self.learner_steps,
            "skipped_updates": sum(member.skipped_updates for member in self._members),
            "episodes": counters.episodes,
            "seconds": counters.seconds,
            "steps_per_second": self.new_steps / seconds if seconds else 0.0,
            "train_return_mean": self.recent_return,
            "eval_return_mean": None,
            "eval_returns": None,
            **(self.evaluation if status == "finished" else {}),
            "population": plan.rules.members,
            "best_member": counters.best_member,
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
            "bottleneck": timing.bottleneck(shares),
        }

    def _add_lag(self, lag: int) -> None:
        self.policy_lag = max(lag, 0)  # a policy is published just before it is reported
        self.counters.policy_lag_max = max(self.counters.policy_lag_max, lag)
        self._since_line["policy_lag"].append(self.policy_lag)

    def _add_time(self, role: str, seconds: dict[str, float]) -> None:
        self._spent[role].update(seconds)
        if self._started:
            self.counters.seconds = self._earlier_seconds + time.monotonic() - self._started
