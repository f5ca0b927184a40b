"""Decides when a launch may write to its run folder, and writes its config.json and summary.json."""

import contextlib
import copy
import os
import pathlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from rltoolkit.errors import RunError
from rltoolkit.run_folder import files, folders
from rltoolkit.run_folder.checkpoints import BEST, LATEST, Series
from rltoolkit.run_folder.folders import CONFIG, SUMMARY
from rltoolkit.run_folder.inventory import EVERY_RUN, NO_RUN
from rltoolkit.run_folder.launches import Launch, has_steps_to_take, up_to
from rltoolkit.system import disk

_MARK = ".launch-"  # an empty file that tells a launch's own folder from another at the same path


@contextlib.contextmanager
def marked(workdir: pathlib.Path, record: Mapping[str, Any]) -> Iterator[None]:
    """Marks a locked folder as that of the record's last launch."""
    mark = workdir / (_MARK + record["launches"][-1]["id"])
    with files.writing(mark):
        for stale in workdir.glob(_MARK + "[0-9a-f]" * 12):
            stale.unlink()
        mark.touch(0o644)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            mark.unlink()


class Writer:
    """What is in the folder stays as it is until `begin`, so a launch that fails early loses nothing.

    Attributes:
        record: What config.json is to hold. Its last launch is this one.
        owns_config: Whether the folder's config.json is of this run.
        is_overwriting: Whether the folder holds another run's saved work, which stays until this one has a checkpoint.
        is_repeat: Whether the run had finished before this launch, which then leaves its record and summary alone.
    """

    def __init__(self, workdir: pathlib.Path, record: Mapping[str, Any]) -> None:
        self.workdir, self.record = workdir, copy.deepcopy(dict(record))
        self._lock = threading.RLock()
        self._mark: pathlib.Path | None = workdir / (_MARK + self.launch["id"])
        self._has_config = False
        self.check()
        self.inventory, found = folders.read_inventory(workdir), folders.record_if_any(workdir)
        self._has_config = found is not None
        self.owns_config = self.is_overwriting = False
        self.is_repeat = folders.is_repeat(workdir, self.launch)
        if found and found["run_id"] != self.run_id:
            has_best = bool(Series(workdir, found["run_id"], BEST).folders())
            self.is_overwriting = has_best or folders.has_saved(workdir, found)
        elif found:
            self.owns_config = True
            if any(launch["id"] == self.launch["id"] for launch in found["launches"]):  # the graph has restarted
                self.record = found

    @property
    def run_id(self) -> str:
        return str(self.record["run_id"])

    @property
    def launch(self) -> Launch:
        return self.record["launches"][-1]

    def series(self, kind: str = LATEST) -> Series:
        return Series(self.workdir, self.run_id, kind)

    def start_from(self, step: int) -> None:
        """Makes the record's launches end at the step of the checkpoint that was restored."""
        start = min(step, self.launch["start_step"])
        own = self.launch | {"start_step": start, "end_step": step}
        self.record["launches"] = [*up_to(self.record["launches"][:-1], start), own]

    def begin(self) -> None:
        """Makes the folder this launch's. An earlier run is replaced at the moment that its config.json is."""
        with self._lock:
            self.write_record()
            others = set() if self.owns_config else set(self.inventory.owners.values()) - {self.run_id, EVERY_RUN}
            self.inventory.remove_files_of(others | {NO_RUN})
            self.owns_config, self.is_overwriting = True, False
            if has_steps_to_take(self.launch):
                self.inventory.remove(self.workdir / SUMMARY)  # it no longer tells how the run ended

    def write_record(self) -> None:
        launches = [launch for launch in self.record["launches"] if has_steps_to_take(launch)]
        self._write(CONFIG, self.record | {"launches": launches})
        self._has_config = True

    def own_summary(self) -> dict[str, Any]:
        """Empty unless this launch has written it."""
        summary = folders.read_summary(self.workdir)
        return summary if summary.get("launch_id") == self.launch["id"] else {}

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """A launch that ended before it changed anything leaves the summary of the run that is there."""
        if self.is_overwriting:
            return
        if not self.owns_config:
            self.begin()
        if summary["status"] == "finished" or self.own_summary() or not (self.workdir / SUMMARY).exists():
            self._write(SUMMARY, {**summary, "launch_id": self.launch["id"]})

    def claim(self, path: pathlib.Path) -> None:
        """Lists a file as this run's. Call it before the file is written."""
        self.check()
        self.inventory.add(self.run_id, path)

    def has_gone(self) -> bool:
        """Whether the folder has been deleted, emptied or moved. Whatever is at its path now is not this launch's."""
        if self._mark is None:
            return False
        try:
            with files.reading(self.workdir):
                for path in [self._mark, self.workdir / CONFIG] if self._has_config else [self._mark]:
                    os.lstat(path)
        except FileNotFoundError:
            return True
        return False

    def check(self) -> None:
        if self.has_gone():
            raise RunError(f"The run folder {self.workdir} has gone: it was deleted or moved, so the run stopped.")

    def move_aside(self) -> None:
        """After the folder has gone, continues in a new one beside it."""
        with self._lock:
            workdir = self.workdir.with_name(f"{self.workdir.name}.rescued-{self.launch['id']}")
            with files.writing(workdir):
                disk.make_folder(workdir)
            self.workdir, self.inventory, self._mark = workdir, folders.read_inventory(workdir), None
            self.owns_config = self.is_overwriting = self.is_repeat = False

    def _write(self, name: str, contents: Mapping[str, Any]) -> None:
        if self.is_repeat:
            return
        with self._lock:
            self.claim(self.workdir / name)
            files.write_json(self.workdir / name, contents)
