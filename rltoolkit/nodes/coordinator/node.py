"""The coordinator node: paces the others, ends the run, and owns the run folder."""

import copy
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rltoolkit.errors import RunError
from rltoolkit.launch.graph import Status, Waiting
from rltoolkit.monitoring.display import Progress
from rltoolkit.nodes.coordinator import health
from rltoolkit.nodes.coordinator.archive import Archive
from rltoolkit.nodes.coordinator.ledger import Ledger
from rltoolkit.nodes.messages import ActorReport, EvaluatorReport, LearnerReport, LearnerSnapshot, Turn
from rltoolkit.nodes.plan import LOCAL, Plan
from rltoolkit.nodes.turns import Turns
from rltoolkit.population.selection import Decision, Selection
from rltoolkit.replay.rows import Chunk

Answer = Turn | Waiting | Status


class Coordinator:
    """Every other node asks it for a turn, and reports on the last turn in the same call.

    A run trains to the step limit, lets the learner pay off its debt, saves a checkpoint, evaluates the final
    policy and writes its summary. `stop` skips to the checkpoint, and leaves out the evaluation.
    """

    def __init__(
        self, plan: Plan, logger_factories: Sequence[Callable[..., Any]], learners: list[Any], shards: list[Any]
    ) -> None:
        self._plan, self._settings, self._learners, self._shards = plan, plan.settings, learners, shards
        self._lock = threading.Condition()  # notified when there may be a turn for a learner
        self._notices = list(plan.notices)
        self._archive = Archive(plan, logger_factories, self._notices.append)
        self._counters = self._archive.counters
        self._ledger, self._turns = Ledger(plan, self._counters), Turns(plan)
        self._selection = Selection(plan, self._counters, self._notices.append)
        if self._archive.is_fresh:
            self._record_decisions(self._selection.start())

        self._joined: set[str] = set()
        self._shard_sizes: dict[int, list[int]] = {}
        self._first_learner: str | None = None
        # An actor that died in its turn may have left windows that it never reported. They would keep the learner
        # that far behind for ever, so the queue is emptied as soon as no node is using it.
        self._queue_is_miscounted = False
        self._selecting = False
        self._final_evaluation: Turn | None = None  # set once the last checkpoint is whole
        self._ending: tuple[str, str | None] | None = None  # status and error
        self._save_at_end, self._closed = True, False
        self._saved_at, self._saved = time.monotonic(), self._position()

    # Called by the other nodes as they start.

    def join(self, name: str) -> int:
        """Returns how often the node has started before, from which it derives fresh seeds."""
        self.leave(name)
        with self._lock:
            self._joined.add(name)
            self._counters.starts[name] = self._counters.starts.get(name, 0) + 1
            return self._counters.starts[name] - 1

    def meet_learners(self, own_address: str | None) -> str | None:
        """The first learner leaves its address here, and the others ask for it."""
        self._first_learner = own_address or self._first_learner
        return self._first_learner

    def keep_probe(self, probe: dict[str, Any]) -> None:
        self._archive.keep_probe(probe)

    def restore_learner(self, player: int) -> LearnerSnapshot | dict[str, float]:
        """A player's saved state, or in a new run its first hyperparameters."""
        return self._archive.restore_learner(player) or self._counters.players[player].values

    def restore_replay(self, member: int, index: int, shard: int) -> Chunk | None:
        return self._archive.restore_replay(member, index, shard)

    def replay_is_ready(self, shard: int, sizes: list[int]) -> None:
        with self._lock:
            self._shard_sizes[shard] = sizes
            if len(self._shard_sizes) == len(self._shards):
                for member, pacing in enumerate(self._turns.pacing):
                    size = sum(each[member] for each in self._shard_sizes.values())
                    pacing.resume(size, self._counters.players[member].debt)
                self._joined.add("replay")

    # Called by the other nodes as they work.

    def actor_turn(self, name: str, report: ActorReport | None) -> Answer:
        with self._lock:
            budgets = self._turns.budgets
            budgets.pop(name, None)
            if self._ending:
                return Status.DONE
            if report:
                self._record_acting(report)
            remaining = self._settings.max_num_actor_steps - self._counters.actor_steps
            if remaining <= 0:
                return Status.DONE
            if not self._has_started():
                return Waiting("the learner to start")
            if pause := self._pause():
                return pause
            # An unroll that is cut short must be the run's last, or a later policy would finish it.
            least = self._plan.turn_steps if self._plan.table.is_queue and budgets else 1
            if remaining - sum(budgets.values()) < least:
                return Waiting("the other actors to take the last steps")
            if not self._turns.can_act():
                return Waiting("the learner to sample from replay", pause=0.025)
            self._ledger.start_clock()
            budgets[name] = min(self._plan.turn_steps, remaining - sum(budgets.values()))
            return self._ledger.turn(budget=budgets[name])

    def learner_turn(self, learner: int, report: LearnerReport | None) -> Answer:
        """From another thread or process the call waits a little for a turn, which costs less than asking often."""
        with self._lock:
            if report:
                if learner == 0 and not self._ending:
                    self._ledger.add_learning(report, self._turns.share_of_debt(report.member))
                self._turns.finish_lesson(learner)
                self._lock.notify_all()
                if not all(report.applied) and not self._ending:
                    health.check_updates(self._counters.players[: self._plan.rules.members])
            patience = 0 if report or self._plan.launcher == LOCAL else 0.2
            if answer := self._lock.wait_for(lambda: self._lesson_for(learner), patience):
                return answer
            return Waiting("the other learners" if self._turns.lesson else "the actors to insert into replay", pause=0)

    def evaluator_turn(self, report: EvaluatorReport | None) -> Answer:
        with self._lock:
            if report and not self._ending:
                self._record_evaluation(report)
            if self._ending:
                return Status.DONE
            counters, every = self._counters, self._settings.eval_every
            if self._final_evaluation:
                return self._final_evaluation
            if counters.actor_steps >= self._settings.max_num_actor_steps:
                return Waiting("the last checkpoint", pause=0.005)
            if every and counters.actor_steps // every > counters.evaluated_at // every:
                return self._ledger.turn(member=counters.best_member)
            return Waiting("the next evaluation", pause=0.1)

    def is_ending(self) -> bool:
        return self._ending is not None

    # Called by the launcher.

    def leave(self, name: str) -> None:
        """The node has gone, so any steps that it was granted are for the others to take."""
        with self._lock:
            if self._turns.budgets.pop(name, None) and self._plan.table.is_queue:
                self._queue_is_miscounted = True

    def stop(self, status: str, error: str | None = None, save: bool = True) -> None:
        with self._lock:
            if not self._ending or (status == "failed" and self._ending[0] != "failed"):
                self._ending = status, error
            self._save_at_end &= save

    def progress(self) -> Progress:
        with self._lock:
            phase = "saving" if self._ending else "evaluating" if self._final_evaluation else "training"
            return self._ledger.progress(self._turns.replay_size(), phase, tuple(self._notices))

    def step(self) -> Status | Waiting:
        if self._archive.leave_lost_folder(look_now=self._ending is not None):
            self._saved = ()  # the checkpoints went with the folder
            self.stop("interrupted")
        if self._ending:
            return self._finish(*self._ending)
        with self._lock:
            trained, resting = self._has_trained(), not self._turns.lesson
            self._selecting = resting and (self._selection.is_due or (trained and not self._selection.is_current))
        if self._selecting:
            return self._select(final=trained)
        if trained:
            return self._end_training()
        if self._queue_is_miscounted and not (self._turns.budgets or self._turns.lesson):
            self._shards[0].clear()
            with self._lock:
                for pacing in self._turns.pacing:
                    pacing.resume(0, 0)
                self._queue_is_miscounted = False
        if self._archive.is_saving():
            # However slow the disk is, half a period passes between one save's end and the next one's start.
            self._saved_at = max(self._saved_at, time.monotonic() - self._settings.checkpoint_every / 2)
        elif self._archive.awaits_checkpoint() or time.monotonic() - self._saved_at >= self._settings.checkpoint_every:
            self._save()
        return Waiting("the step limit")

    def close(self) -> None:
        self._closed = True
        self._archive.close()

    def _lesson_for(self, learner: int) -> Turn | Status | None:
        turns = self._turns
        if not (turns.lesson or self._ending or self._pause()) and (member := turns.neediest_member()) is not None:
            turns.lesson = self._ledger.turn(member=member, learning=True)
        return turns.lesson_for(learner) or (Status.DONE if self._ending else None)

    def _pause(self) -> Waiting | None:
        """Why no new turn may start."""
        if self._queue_is_miscounted:
            return Waiting("the queue to be emptied", pause=0.005)
        return Waiting("the population's selection", 0.005) if self._selecting or self._selection.is_due else None

    def _select(self, final: bool) -> Status:
        """Runs between updates, and in the thread that starts checkpoints, so that none holds half a selection."""
        with self._lock:
            decisions, copies = self._selection.select(final)
            self._record_decisions(decisions)
        for order in copies:
            version, *_ = [learner.copy(order) for learner in self._learners]
            with self._lock:
                self._selection.copied(order.player, version)
        with self._lock:
            self._selecting = False
            self._lock.notify_all()
        return Status.WORKED

    def _end_training(self) -> Status | Waiting:
        """Saves the work before the final evaluation, which may be long, and refuses to score a run that failed."""
        if self._final_evaluation:
            return Waiting("the final evaluation")
        with self._lock:
            self._archive.write_metrics(self._ledger.take_line(self._turns.replay_size(), final=True))
        if self._archive.is_saving() or self._save():
            time.sleep(0.002)
            return Status.WORKED
        with self._lock:
            health.check_result(self._plan, self._counters, self._ledger.stale_fraction)
            if self._settings.eval_episodes:
                self._final_evaluation = self._ledger.turn(member=self._counters.best_member)
            else:
                self.stop("finished")
        return Status.WORKED

    def _finish(self, status: str, error: str | None) -> Status | Waiting:
        try:
            if self._save_at_end and self._archive.is_saving():
                time.sleep(0.002)
                return Status.WORKED
            with self._lock:
                self._archive.write_metrics(self._ledger.take_line(self._turns.replay_size(), final=True))
            if self._save_at_end and self._save():
                return Status.WORKED
            self._archive.write_summary(self._ledger.summary(status, error))
            self._notices += self._ledger.remarks() if status == "finished" else []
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
            if self._saved == self._position() or self._selecting or not self._has_started():
                return False
            for member, pacing in zip(self._counters.players, self._turns.pacing, strict=False):
                member.debt = pacing.debt
            self._saved, counters, final = self._position(), copy.deepcopy(self._counters), self._ending is not None
        snapshots = [self._learners[0].snapshot(player) for player in range(self._plan.rules.players)]
        # Once the run is ending the learner's reports no longer count, and the summary must match the checkpoint.
        for each in (counters, self._counters) if final else (counters,):
            for player, snapshot in zip(each.players, snapshots, strict=True):
                player.version, player.learner_steps, player.skipped_updates = snapshot.counts
        if final:
            self._saved = self._position()
        self._archive.save(counters, snapshots, [self._pull_replay(m) for m in range(self._plan.rules.members)])
        return True

    def _pull_replay(self, member: int) -> Iterator[Chunk]:
        for shard in self._shards if self._plan.saves_replay else ():
            shard.start_export(member)
            while (chunk := shard.next_export()) is not Status.DONE:
                if isinstance(chunk, Chunk):
                    yield chunk
                elif self._closed:
                    raise RunError("The run ended before its checkpoint was whole.")

    def _record_acting(self, report: ActorReport) -> None:
        self._ledger.add_acting(report)
        for pacing, inserted in zip(self._turns.pacing, report.inserted, strict=True):
            pacing.inserted += inserted
        self._selection.add(report)
        self._lock.notify_all()
        self._archive.write_metrics(self._ledger.take_line(self._turns.replay_size()))
        if self._counters.unseen_terms:
            health.check_reward_terms(self._plan, self._counters, self._ledger.new_steps)

    def _record_decisions(self, decisions: list[Decision]) -> None:
        if self._plan.rules.members > 1:
            self._archive.write_decisions(decisions)
            self._ledger.add_decisions(decisions)

    def _record_evaluation(self, report: EvaluatorReport) -> None:
        line = self._ledger.add_evaluation(report)
        self._archive.write_metrics(line)
        self._archive.offer_best(line | {"eval_mode": report.mode}, report.policy)
        if line["eval_cut_off"]:
            self._notices.append(f"{line['eval_cut_off']} evaluation episodes were cut off at eval_max_steps.")
        if report.turn == self._final_evaluation:
            self._archive.amend(copy.deepcopy(self._counters))  # the last checkpoint knows nothing of this evaluation
            self._ending = "finished", None

    def _has_trained(self) -> bool:
        turns = self._turns
        acted = self._counters.actor_steps >= self._settings.max_num_actor_steps and not turns.budgets
        return acted and not turns.lesson and turns.neediest_member() is None and self._has_started()

    def _has_started(self) -> bool:
        return {"learner", "replay"} <= self._joined

    def _position(self) -> tuple[int, ...]:
        counters = self._counters
        return counters.actor_steps, counters.selections, *[player.version for player in counters.players]
