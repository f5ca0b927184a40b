"""The coordinator node: paces the others, ends the run, and owns the run folder."""

import contextlib
import copy
import threading
import time
from collections.abc import Iterator
from typing import Any

from rltoolkit._errors import RunError
from rltoolkit.experiments import _run_folder
from rltoolkit.experiments._archive import Archive
from rltoolkit.experiments._ledger import Ledger
from rltoolkit.experiments._messages import ActorReport, EvaluatorReport, LearnerReport, LearnerSnapshot, Turn
from rltoolkit.experiments._plan import Plan
from rltoolkit.launch._graph import Status, Waiting
from rltoolkit.monitoring._display import Progress
from rltoolkit.replay._rows import Chunk

Answer = Turn | Waiting | Status


class Coordinator:
    """Every other node asks it for a turn, and reports on the last turn in the same call.

    A run trains to the step limit, lets the learner pay off its debt, evaluates the final policy, saves a
    checkpoint and writes its summary. `stop` skips to the checkpoint.
    """

    def __init__(self, plan: Plan, learner: Any, replay: Any, takes_lock: bool) -> None:
        self._plan, self._settings, self._learner, self._replay = plan, plan.settings, learner, replay
        self._lock = threading.Lock()
        self._notices = list(plan.notices)
        self._resources = contextlib.ExitStack()
        if takes_lock:
            self._resources.enter_context(_run_folder.lock(plan.workdir))
        self._archive = self._resources.enter_context(contextlib.closing(Archive(plan, self._notices.append)))
        self._ledger = Ledger(plan, self._archive.counters)
        self._counters, self._pacing = self._ledger.counters, plan.pacing()

        self._joined: set[str] = set()
        self._budgets: dict[str, int] = {}  # of the actors that are taking a turn
        self._learning = False
        # An actor that died in its turn may have left windows that it never reported. They would keep the learner
        # that far behind for ever, so the queue is emptied as soon as no node is using it.
        self._queue_is_miscounted = False
        self._final_evaluation: Turn | None = None
        self._ending: tuple[str, str | None] | None = None  # status and error
        self._save_at_end, self._closed = True, False
        self._saved_at, self._saved = time.monotonic(), self._position()

    # Called by the other nodes as they start.

    def join(self, name: str) -> int:
        """Returns how often the node has started before, from which it derives fresh seeds."""
        with self._lock:
            self._joined.add(name)
            if self._budgets.pop(name, None) and self._plan.table.is_queue:
                self._queue_is_miscounted = True
            self._counters.incarnations[name] = self._counters.incarnations.get(name, 0) + 1
            return self._counters.incarnations[name] - 1

    def restore_learner(self) -> LearnerSnapshot | None:
        return self._archive.restore_learner()

    def restore_replay(self, index: int) -> Chunk | None:
        return self._archive.restore_replay(index)

    def replay_is_ready(self, size: int) -> None:
        with self._lock:
            self._pacing.resume(size, self._counters.debt)
            self._joined.add("replay")

    # Called by the other nodes as they work.

    def actor_turn(self, name: str, report: ActorReport | None) -> Answer:
        with self._lock:
            self._budgets.pop(name, None)
            if self._ending:
                return Status.DONE
            if report:
                self._ledger.add_acting(report)
                self._pacing.inserted += report.inserted
                self._archive.write_metrics(self._ledger.take_line(self._replay_size()))
            remaining = self._settings.max_num_actor_steps - self._counters.actor_steps
            if remaining <= 0:
                return Status.DONE
            if "learner" not in self._joined:
                return Waiting("the learner to start")
            if self._queue_is_miscounted:
                return Waiting("the queue to be emptied", pause=0.005)
            # An unroll that is cut short must be the run's last, or a later policy would finish it.
            least = self._plan.turn_steps if self._plan.table.is_queue and self._budgets else 1
            if remaining - sum(self._budgets.values()) < least:
                return Waiting("the other actors to take the last steps")
            if not self._pacing.can_act(len(self._budgets) * self._plan.turn_windows):
                return Waiting("the learner to sample from replay", pause=0.005)
            self._ledger.start_clock()
            self._budgets[name] = min(self._plan.turn_steps, remaining - sum(self._budgets.values()))
            return self._turn(self._budgets[name])

    def learner_turn(self, report: LearnerReport | None) -> Answer:
        with self._lock:
            if report and not self._ending:
                self._ledger.add_learning(report)
                self._pacing.sampled += self._plan.learner_windows
            self._learning = self._pacing.can_learn() and not (self._ending or self._queue_is_miscounted)
            if self._learning:
                return self._turn()
            return Status.DONE if self._ending else Waiting("the actors to insert into replay", pause=0.005)

    def evaluator_turn(self, report: EvaluatorReport | None) -> Answer:
        with self._lock:
            if report and not self._ending:
                self._record_evaluation(report)
            if self._ending:
                return Status.DONE
            every = self._settings.eval_every
            if self._has_trained():
                self._final_evaluation = self._turn()
                return self._final_evaluation
            due = every and self._counters.actor_steps // every > self._counters.evaluated_at // every
            if due and self._counters.actor_steps < self._settings.max_num_actor_steps:
                return self._turn()
            return Waiting("the next evaluation", pause=0.1)

    def is_ending(self) -> bool:
        return self._ending is not None

    # Called by the launcher.

    def stop(self, status: str, error: str | None = None, save: bool = True) -> None:
        with self._lock:
            if not self._ending or (status == "failed" and self._ending[0] != "failed"):
                self._ending = status, error
            self._save_at_end &= save

    def progress(self) -> Progress:
        with self._lock:
            return Progress(
                steps=self._counters.actor_steps,
                total_steps=self._settings.max_num_actor_steps,
                episode_return=self._ledger.recent_return,
                eval_return=self._ledger.evaluation.get("eval_return_mean"),
                replay_fill=None if self._plan.table.is_queue else self._replay_size() / self._plan.table.capacity,
                policy_lag=self._ledger.policy_lag,
                phase="saving" if self._ending else "evaluating" if self._final_evaluation else "training",
                notices=tuple(self._notices),
            )

    def step(self) -> Status | Waiting:
        if not self._settings.eval_episodes and self._has_trained():
            self.stop("finished")
        if self._ending:
            return self._finish(*self._ending)
        if self._queue_is_miscounted and not (self._budgets or self._learning):
            self._replay.clear()
            with self._lock:
                self._pacing.resume(0, 0)
                self._queue_is_miscounted = False
        if self._archive.is_saving():
            # However slow the disk is, half a period passes between one save's end and the next one's start.
            self._saved_at = max(self._saved_at, time.monotonic() - self._settings.checkpoint_every / 2)
        elif time.monotonic() - self._saved_at >= self._settings.checkpoint_every:
            self._save()
        return Waiting("the step limit")

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def _finish(self, status: str, error: str | None) -> Status | Waiting:
        try:
            if self._save_at_end and self._archive.is_saving():
                time.sleep(0.002)
                return Status.WORKED
            with self._lock:
                self._archive.write_metrics(self._ledger.take_line(self._replay_size(), final=True))
            if self._save_at_end and self._save():
                return Status.WORKED
            self._archive.write_summary(self._ledger.summary(status, error))
        except RunError as problem:
            if status != "failed":
                raise
            self._notices.append(str(problem))  # the first error is the one to report
            if self._save_at_end:
                self._save_at_end = False
                return Status.WORKED
        return Status.DONE

    def _save(self) -> bool:
        """Starts a checkpoint, if there is anything new to save."""
        with self._lock:
            self._saved_at = time.monotonic()
            if self._saved == self._position() or not {"learner", "replay"} <= self._joined:
                return False
            self._saved, self._counters.debt = self._position(), self._pacing.debt
            counters, final = copy.deepcopy(self._counters), self._ending is not None
        snapshot = self._learner.snapshot()
        if final:  # the learner's reports no longer count, and the summary must match the checkpoint
            self._counters.version, self._counters.learner_steps, self._counters.skipped_updates = snapshot.counts
            self._saved = self._position()
        self._archive.save(counters, snapshot, self._pull_replay())
        return True

    def _pull_replay(self) -> Iterator[Chunk]:
        if self._plan.saves_replay:
            self._replay.start_export()
            while (chunk := self._replay.next_export()) is not Status.DONE:
                if isinstance(chunk, Chunk):
                    yield chunk
                elif self._closed:
                    raise RunError("The run ended before its checkpoint was whole.")

    def _record_evaluation(self, report: EvaluatorReport) -> None:
        line = self._ledger.add_evaluation(report)
        self._archive.write_metrics(line)
        self._archive.offer_best(line, report.policy)
        if report.cut_off:
            self._notices.append(f"{report.cut_off} evaluation episodes were cut off at eval_max_steps.")
        if report.turn == self._final_evaluation:
            self._ending = "finished", None
            if self._ledger.stale_fraction > 0.1:
                stale = self._ledger.stale_fraction
                self._notices.append(f"{stale:.0%} of the steps were too stale to learn from. Raise max_lag.")
            if not self._counters.learner_steps:
                self._notices.append(
                    "The run ended before the first update. Raise num_steps, or lower min_replay_size."
                )

    def _has_trained(self) -> bool:
        acted = self._counters.actor_steps >= self._settings.max_num_actor_steps and not self._budgets
        return acted and not self._learning and not self._pacing.can_learn() and "replay" in self._joined

    def _position(self) -> tuple[int, int]:
        return self._counters.actor_steps, self._counters.version

    def _replay_size(self) -> int:
        table = self._plan.table
        return int(self._pacing.debt) if table.is_queue else min(self._pacing.inserted, table.capacity)

    def _turn(self, budget: int = 0) -> Turn:
        counters = self._counters
        progress = min(1.0, counters.actor_steps / self._settings.max_num_actor_steps)
        return Turn(counters.actor_steps, progress, counters.version, counters.max_priority, budget)
