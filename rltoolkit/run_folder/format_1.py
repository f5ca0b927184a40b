"""What has changed since format 1, which release 0.1.0 wrote."""

import pathlib
from collections.abc import Mapping
from typing import Any

from rltoolkit.run_folder import launches

RUN_ID = "format_1"  # stands for the id that its runs lack, also after they are resumed


def copies(manifests: Mapping[int, Mapping[str, Any]]) -> set[int]:
    """Which checkpoints, by their numbers, a user has copied from others. Format 1's manifests do not say.

    A run gave each checkpoint the next number, so a copy repeats a lower one, or comes after a gap with no more steps.
    """

    def is_copy(number: int, lower: int) -> bool:
        steps, lower_steps = (manifests[each]["counters"]["actor_steps"] for each in (number, lower))
        return manifests[number] == manifests[lower] or (number - 1 not in manifests and steps <= lower_steps)

    unnamed = [number for number, manifest in manifests.items() if "name" not in manifest]
    return {number for number in unnamed if any(is_copy(number, lower) for lower in manifests if lower < number)}


def upgraded(record: Mapping[str, Any], summary: Mapping[str, Any], workdir: pathlib.Path) -> dict[str, Any]:
    """Its config.json with what format 2 has added. All its launches count as one, with the last one's values."""
    record = {**record, "run_id": RUN_ID}
    if record.get("tuned") and record.get("tune") is None:
        record["tune"] = list(record["tuned"])  # None meant all that could be tuned
    job = workdir / ".slurm_job"
    launch = launches.describe(record, 0, summary.get("launcher"), summary.get("num_actors")) | {
        "id": RUN_ID,
        "end_step": 0 if summary.get("status") == "failed" else summary.get("actor_steps", 0),
        "slurm_job": job.read_text() if job.exists() else None,
    }
    return record | {"launches": [launch], "probe": {}}
