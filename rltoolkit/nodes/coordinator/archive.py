"""The coordinator's side of the run folder: it restores a run, and saves checkpoints and metrics."""

import concurrent.futures
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rltoolkit.errors import InputError, RunError
from rltoolkit.nodes.coordinator.history import History
from rltoolkit.nodes.messages import LearnerCounts, LearnerSnapshot
from rltoolkit.nodes.plan import Plan
from rltoolkit.population.selection import Decision
from rltoolkit.replay.rows import Chunk
from rltoolkit.run_folder import checkpoints, folders, launches, saved_replay
from rltoolkit.run_folder.checkpoints import BEST, EVERYTHING, LATEST, Arrays, Checkpoint
from rltoolkit.run_folder.counters import Counters
from rltoolkit.run_folder.records import differences
from rltoolkit.run_folder.writer import Writer
from rltoolkit.system import background, clock

_LOOK_EVERY = 0.5  # seconds between checks that the run folder is still there


class Archive:
    """Checkpoints are written in a thread of their own, so that nothing waits for the disk.

    A new run begins to write at once. A resumed one begins when its nodes have accepted the checkpoint and report
    their first work. One that overwrites another begins when it has saved a checkpoint with something learned in it.
    """

    def __init__(
        self, plan: Plan, logger_factories: Sequence[Callable[..., Any]], notify: Callable[[str], None]
    ) -> None:
        self._plan, self._notify = plan, notify
        self._writer = writer = Writer(plan.workdir, plan.record)
        self._needed = checkpoints.needed_to_resume(plan.saves_replay)
        self._restored = self._restore()
        self.counters = Counters.of(self._restored, plan.rules.players)
        self.is_fresh = self._restored is None
        writer.start_from(self.counters.actor_steps)
        self._restores_replay = self._restored is not None and self._can_restore_replay(self._restored)
        self._best_return = self._best_so_far()

        self._lock = threading.RLock()  # over the history, which the thread that saves may open
        self._saves: list[concurrent.futures.Future[None]] = []
        self._newest = self._restored.path if self._restored else None
        self._has_begun = self._closed = False
        self._moved_at = self._looked_at = 0.0  # when a save last got somewhere, and when the folder was last seen
        self._history = History(plan, writer, self.counters, logger_factories, notify)
        if self.is_fresh:
            self._begin()

    def _restore(self) -> Checkpoint | None:
        writer = self._writer
        if not (writer.owns_config or any(writer.series().whole(self._needed))):  # any damage is another run's
            return None
        restored = writer.series().newest(self._notify, self._needed)
        if restored:
            self._notify(f"Resuming from step {restored.counters['actor_steps']:,}.")
        elif folders.has_saved(writer.workdir, writer.record):
            raise folders.lost_checkpoints(writer.workdir)
        return restored

    def _can_restore_replay(self, checkpoint: Checkpoint) -> bool:
        if not (self._plan.saves_replay and saved_replay.part_name(0, None, 0) in checkpoint.checksums):
            return False
        for launch in launches.up_to(self._writer.record["launches"], self.counters.actor_steps)[-1:]:
            if sorted(launch["values"].get("reward_weights", ())) != sorted(self._plan.settings.reward_weights):
                self._notify("The saved replay has rewards under other reward_weights, so replay is refilled.")
                return False
        if changes := differences(checkpoint.counters["rows"], self._plan.record["rows"], "replay."):
            raise InputError(
                "The saved replay does not fit this config:\n  " + "\n  ".join(changes) + "\n"
                "With --checkpoint_replay=false the run resumes and refills replay."
            )
        return True

    def _best_so_far(self) -> float | None:
        best = next(self._writer.series(BEST).whole(EVERYTHING), None)
        return best.counters["eval_return_mean"] if best else None

    def restore_learner(self, player: int) -> LearnerSnapshot | None:
        if not self._restored:
            return None
        saved = Counters.of(self._restored).players[player]
        counts = LearnerCounts(saved.version, saved.learner_steps, saved.skipped_updates)
        return LearnerSnapshot(counts, self._restored.read(checkpoints.part_of(player, "learner")), {})

    def restore_replay(self, member: int, index: int, shard: int) -> Chunk | None:
        """One shard's share of a saved part."""
        part, shards = saved_replay.part_name(member, None, index), self._plan.replay_shards
        if not (self._restored and self._restores_replay and part in self._restored.checksums):
            return None
        return saved_replay.from_arrays(self._restored.read(part), self._plan.schema, shard, shards)

    def keep_probe(self, probe: dict[str, Any]) -> None:
        """The first outputs that a run records stay, so that small differences cannot add up over its launches."""
        with self._lock:
            self._writer.record["probe"] = probe | self._writer.record["probe"]
            if probe and self._has_begun:
                self._writer.write_record()

    def write_metrics(self, line: dict[str, Any] | None) -> None:
        with self._lock:
            if line:
                self._begin()
                self.counters.metrics_bytes = self._history.append(folders.METRICS, line)
                self._history.log(line)

    def write_decisions(self, decisions: list[Decision]) -> None:
        with self._lock:
            for decision in map(dataclasses.asdict, decisions):
                self.counters.population_bytes = self._history.append(folders.POPULATION, decision)

    def write_summary(self, summary: dict[str, Any]) -> None:
        """If the run folder has gone, raises the error that says where the run is now."""
        if summary["status"] == "finished":
            self._begin()
        self._writer.write_summary(summary)
        if (workdir := self._writer.workdir) != self._plan.workdir:
            saved = f"Its last state was saved in {workdir}. To go on, make that the workdir."
            if not self._newest:
                saved = f"It had no state to save. Its metrics are in {workdir}."
            message = f"The run folder {self._plan.workdir} has gone, so the run stopped. {saved}"
            if message not in (summary["error"] or ""):
                raise RunError(message)

    def leave_lost_folder(self, look_now: bool) -> bool:
        """If the run folder has just been deleted or moved, goes on in a new one. The run should then save and stop."""
        if not look_now and clock.now() - self._looked_at < _LOOK_EVERY:
            return False
        if not self._writer.has_gone():
            self._looked_at = clock.now()
            return False
        if not all(save.done() for save in self._saves):  # it fails at its next part
            return False
        with self._lock:
            self._writer.move_aside()
            self._saves.clear()
            self._has_begun, self._newest, self._best_return = False, None, None
            self._begin()
        return True

    def awaits_checkpoint(self) -> bool:
        """Whether a checkpoint is all that this run still needs to replace the folder's earlier run."""
        return self._writer.is_overwriting and self._is_worth_keeping(self.counters)

    def save(self, counters: Counters, players: list[LearnerSnapshot], replays: list[Iterator[Chunk]]) -> None:
        """Starts a checkpoint."""

        def parts() -> Iterator[tuple[str, Arrays]]:
            for player, snapshot in enumerate(players):
                yield checkpoints.part_of(player, "learner"), snapshot.state
                yield checkpoints.part_of(player, "policy"), snapshot.policy
            for member, replay in enumerate(replays):
                for index, chunk in enumerate(replay):
                    yield saved_replay.part_name(member, None, index), saved_replay.to_arrays(chunk)

        def save() -> None:
            self._begin()
            self._newest = writer.series().save(self._stored(counters), self._watched(parts()), writer.inventory)
            with self._lock:
                writer.launch["end_step"], writer.is_overwriting = counters.actor_steps, False
                writer.write_record()
                self._begin()
            keep = self._plan.settings.keep_checkpoints
            self._rotate(LATEST, keep, launches.kept_until(writer.record["launches"], keep))

        writer = self._writer
        if not writer.is_overwriting or self._is_worth_keeping(counters):
            self._submit(save)

    def amend(self, counters: Counters) -> None:
        """Gives the newest checkpoint these counters, which differ from its own only by an evaluation."""
        stored = self._stored(counters)

        def amend() -> None:
            if self._newest and self._writer.inventory.holds(self._newest):
                checkpoints.amend(self._newest, stored)

        self._submit(amend)

    def offer_best(self, line: dict[str, Any], policy: Arrays) -> None:
        """Keeps the policy if no evaluation has scored higher."""

        def save() -> None:
            self._writer.series(BEST).save(line, self._watched([("policy", policy)]), self._writer.inventory)
            self._rotate(BEST, keep=1)

        if self._best_return is None or line["eval_return_mean"] >= self._best_return:
            self._best_return = line["eval_return_mean"]
            self._submit(save)

    def is_saving(self) -> bool:
        """Raises the error of a save that failed."""
        while self._saves and self._saves[0].done():
            if self._saves[0].exception() and self._writer.has_gone():
                self._looked_at = -_LOOK_EVERY  # so that `leave_lost_folder` acts at its next call
                return True
            self._saves.pop(0).result()
        if self._saves and (waited := clock.now() - self._moved_at) > self._plan.settings.startup_timeout:
            self._saves.clear()
            raise RunError(
                f"Saving a checkpoint has made no progress for {waited:.0f} s. Check the disk, raise "
                "startup_timeout, or pass --checkpoint_replay=false. Earlier checkpoints are whole."
            )
        return bool(self._saves)

    def close(self) -> None:
        self._closed = True
        self._history.close()
        if self._writer.is_overwriting and not self._writer.has_gone():
            self._writer.inventory.remove_files_of({self._writer.run_id})  # a best policy, at most

    def _begin(self) -> None:
        with self._lock:
            if not (self._has_begun or self._writer.is_overwriting or self._closed or self._writer.has_gone()):
                self._writer.begin()
                self._history.open()
                self._has_begun = True

    def _is_worth_keeping(self, counters: Counters) -> bool:
        if any(player.learner_steps for player in counters.players):
            return True
        has_failed = any(player.skipped_updates for player in counters.players)
        return counters.actor_steps >= self._plan.settings.max_num_actor_steps and not has_failed

    def _stored(self, counters: Counters) -> dict[str, Any]:
        return counters.stored() | {"rows": self._plan.record["rows"]}

    def _rotate(self, kind: str, keep: int, kept_until: int = -1) -> None:
        """Removes the whole checkpoints beyond the newest `keep`. Damaged ones neither count nor go."""
        series = self._writer.series(kind)
        if len(series.folders()) > keep:
            for checkpoint in itertools.islice(self._watched(series.whole(self._needed)), keep, None):
                if checkpoint.counters["actor_steps"] > kept_until:
                    self._writer.inventory.remove(checkpoint.path)

    def _watched(self, work: Iterable[Any]) -> Iterator[Any]:
        """Notes each step of a save, and ends a save whose folder may be another run's by now."""
        for step in work:
            self._check()
            yield step
            self._moved_at = clock.now()
        self._check()

    def _check(self) -> None:
        if self._closed:
            raise RunError("The run ended before its checkpoint was whole.")
        self._writer.check()

    def _submit(self, job: Callable[[], None]) -> None:
        earlier, self._moved_at = list(self._saves), clock.now()

        def in_turn() -> None:
            concurrent.futures.wait(earlier)
            self._check()
            job()

        self._saves.append(background.start("checkpoint", in_turn))
