"""The coordinator's side of the run folder: it restores a run, and saves checkpoints and metrics."""

import concurrent.futures
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rltoolkit import _background
from rltoolkit._errors import InputError, RunError
from rltoolkit.experiments import _checkpoints, _files, _run_folder
from rltoolkit.experiments._checkpoints import BEST, LATEST, Arrays
from rltoolkit.experiments._counters import Counters
from rltoolkit.experiments._messages import LearnerCounts, LearnerSnapshot
from rltoolkit.experiments._plan import Plan
from rltoolkit.experiments._population._selection import Decision
from rltoolkit.experiments._record import differences
from rltoolkit.monitoring._loggers import Loggers
from rltoolkit.monitoring._writers import JsonLines
from rltoolkit.replay._rows import Chunk, compact


class Archive:
    """Checkpoints are written in a thread of their own, so that nothing waits for the disk."""

    def __init__(
        self, plan: Plan, logger_factories: Sequence[Callable[..., Any]], notify: Callable[[str], None]
    ) -> None:
        self._plan, workdir = plan, plan.workdir
        self._restored = _checkpoints.newest(workdir, notify)
        self.counters = Counters.of(self._restored, plan.rules.players)
        self.is_fresh = self._restored is None
        if self._restored:
            self._check_replay_fits(self._restored)
            notify(f"Resuming from step {self.counters.actor_steps:,}.")
        best = _checkpoints.folders(workdir, BEST) and self._read_best(notify)
        self._best_return = best.counters["eval_return_mean"] if best else None

        (workdir / _run_folder.SUMMARY).unlink(missing_ok=True)  # it no longer tells how the run ended
        _files.write_json(workdir / _run_folder.CONFIG, plan.record)
        # Lines after the checkpoint describe steps that will be taken again.
        self._logs = {_run_folder.METRICS: self._open_log(_run_folder.METRICS, self.counters.metrics_bytes)}
        if plan.rules.members > 1:
            self._logs[_run_folder.POPULATION] = self._open_log(_run_folder.POPULATION, self.counters.population_bytes)
        kept = functools.partial(_run_folder.read_lines, workdir)
        self._loggers = Loggers(workdir, plan.record, plan.settings.loggers, logger_factories, kept, notify)
        self._saves: list[concurrent.futures.Future[None]] = []
        self._closed = False
        self._moved_at = 0.0  # when a save last got somewhere

    def _open_log(self, name: str, keep_bytes: int) -> JsonLines:
        with _files.explained(self._plan.workdir / name):
            return JsonLines(self._plan.workdir / name, keep_bytes)

    def _check_replay_fits(self, checkpoint: _checkpoints.Checkpoint) -> None:
        has_replay = self._plan.saves_replay and _checkpoints.replay_part(0, 0) in checkpoint.checksums
        if has_replay and (changes := differences(checkpoint.counters["rows"], self._plan.record["rows"], "replay.")):
            raise InputError(
                "The saved replay does not fit this config:\n  " + "\n  ".join(changes) + "\n"
                "With --checkpoint_replay=false the run resumes and refills replay."
            )

    def _read_best(self, notify: Callable[[str], None]) -> _checkpoints.Checkpoint | None:
        try:
            return _checkpoints.newest(self._plan.workdir, notify, BEST)
        except ValueError:  # the next evaluation replaces it
            return None

    def restore_learner(self, player: int) -> LearnerSnapshot | None:
        if not self._restored:
            return None
        saved = Counters.of(self._restored).players[player]
        counts = LearnerCounts(saved.version, saved.learner_steps, saved.skipped_updates)
        return LearnerSnapshot(counts, self._restored.read(_checkpoints.part_of(player, "learner")), {})

    def restore_replay(self, member: int, index: int, shard: int) -> Chunk | None:
        """One shard's share of a saved part."""
        part, shards = _checkpoints.replay_part(member, index), self._plan.replay_shards
        if not (self._restored and self._plan.saves_replay and part in self._restored.checksums):
            return None
        whole = _checkpoints.arrays_to_chunk(self._restored.read(part), self._plan.schema)
        if shards == 1:
            return whole
        assert whole.priorities is not None
        share = slice(len(whole.windows) * shard // shards, len(whole.windows) * (shard + 1) // shards)
        used, windows = compact(whole.windows[share]) if share.stop > share.start else ([], whole.windows[share])
        return Chunk(whole.rows[used], windows, whole.heads[share], whole.priorities[share])

    def write_metrics(self, line: dict[str, Any] | None) -> None:
        if line:
            self.counters.metrics_bytes = self._append(_run_folder.METRICS, line)
            self._loggers.write(line)

    def write_decisions(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            self.counters.population_bytes = self._append(_run_folder.POPULATION, dataclasses.asdict(decision))

    def write_summary(self, summary: dict[str, Any]) -> None:
        _files.write_json(self._plan.workdir / _run_folder.SUMMARY, summary)

    def save(self, counters: Counters, players: list[LearnerSnapshot], replays: list[Iterator[Chunk]]) -> None:
        """Starts a checkpoint."""

        def parts() -> Iterator[tuple[str, Arrays]]:
            for player, snapshot in enumerate(players):
                yield _checkpoints.part_of(player, "learner"), snapshot.state
                yield _checkpoints.part_of(player, "policy"), snapshot.policy
            for member, replay in enumerate(replays):
                for index, chunk in enumerate(replay):
                    yield _checkpoints.replay_part(member, index), _checkpoints.chunk_to_arrays(chunk)

        values = dataclasses.asdict(counters) | {"rows": self._plan.record["rows"]}
        self._submit(LATEST, values, parts(), self._plan.settings.keep_checkpoints)

    def amend(self, counters: Counters) -> None:
        """Gives the newest checkpoint these counters, which differ from its own only by an evaluation."""
        earlier, values = list(self._saves), dataclasses.asdict(counters) | {"rows": self._plan.record["rows"]}

        def amend() -> None:
            concurrent.futures.wait(earlier)
            for path in _checkpoints.folders(self._plan.workdir)[:1]:
                _checkpoints.amend(path, values)

        self._moved_at = time.monotonic()
        self._saves.append(_background.start("checkpoint", amend))

    def offer_best(self, line: dict[str, Any], policy: Arrays) -> None:
        """Keeps the policy if no evaluation has scored higher."""
        if self._best_return is None or line["eval_return_mean"] >= self._best_return:
            self._best_return = line["eval_return_mean"]
            self._submit(BEST, line, [("policy", policy)], 1)

    def is_saving(self) -> bool:
        """Raises the error of a save that failed."""
        while self._saves and self._saves[0].done():
            self._saves.pop(0).result()
        if self._saves and time.monotonic() - self._moved_at > self._plan.settings.startup_timeout:
            self._saves.clear()
            raise RunError(
                f"Saving a checkpoint has made no progress for {time.monotonic() - self._moved_at:.0f} s. Check the "
                "disk, raise startup_timeout, or pass --checkpoint_replay=false. Earlier checkpoints are whole."
            )
        return bool(self._saves)

    def close(self) -> None:
        self._closed = True
        self._loggers.close()
        for log in self._logs.values():
            log.close()

    def _append(self, name: str, line: dict[str, Any]) -> int:
        with _files.explained(self._plan.workdir / name):
            return self._logs[name].write(line)

    def _submit(self, kind: str, counters: dict[str, Any], parts: Any, keep: int) -> None:
        earlier, self._moved_at = list(self._saves), time.monotonic()

        def watched() -> Iterator[tuple[str, Arrays]]:
            for part in parts:
                if self._closed:  # the folder may be another run's by now
                    raise RunError("The run ended before its checkpoint was whole.")
                yield part
                self._moved_at = time.monotonic()

        def save() -> None:
            concurrent.futures.wait(earlier)
            _checkpoints.save(self._plan.workdir, kind, counters, watched(), keep)

        self._saves.append(_background.start("checkpoint", save))
