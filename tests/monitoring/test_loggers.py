import csv
import json
import os
import subprocess
import sys

import pytest

from benchmarks import cluster_hosts
from rltoolkit import InputError
from rltoolkit.monitoring.loggers import Loggers, check
from tests import toy

LINES = [
    {"actor_steps": 100, "seconds": 1.0, "episode_return": 1.5},
    {"actor_steps": 5_000_000_000, "seconds": 3.0, "learner/loss": -2.0, 'info/a,"b"': 1e300},
    {"actor_steps": 5_000_000_100, "seconds": 4.0, "episode_return": 7.0},
]
RETAKEN = {"actor_steps": 5_000_000_050, "seconds": 3.5, "episode_return": 6.0}


def log(folder, names, lines, earlier=(), factories=()):
    notices = []
    loggers = Loggers(folder, {"seed": 3}, names, factories, earlier, notices.append)
    for line in lines:
        loggers.write(line)
    loggers.close()
    return notices


def test_csv_gains_columns_and_forgets_the_steps_that_a_resume_takes_again(tmp_path):
    log(tmp_path, ["csv"], LINES)
    assert log(tmp_path, ["csv"], [RETAKEN], earlier=LINES[:2]) == []
    with open(tmp_path / "metrics.csv", newline="") as file:
        rows = [{key: float(cell) for key, cell in row.items() if cell != ""} for row in csv.DictReader(file)]
    assert rows == [*LINES[:2], RETAKEN]
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.csv"]


def test_tensorboard_reads_each_step_once_after_a_resume(tmp_path):
    pytest.importorskip("tensorboard")
    log(tmp_path, ["tensorboard"], [RETAKEN], earlier=LINES[:2])
    (path,) = (tmp_path / "tensorboard").iterdir()
    program = """
import json, sys
sys.modules["tensorflow"] = None  # TensorBoard then reads with its own code, which starts sooner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1]).Reload()
tags = events.Tags()["scalars"]
print(json.dumps({tag: [[e.step, e.value, e.wall_time] for e in events.Scalars(tag)] for tag in tags}))
"""
    scalars = json.loads(subprocess.check_output([sys.executable, "-c", program, path]))
    first, last = scalars["episode_return"]
    assert (first[:2], last[:2]) == ([100, 1.5], [5_000_000_050, 6.0])
    assert last[2] - first[2] == pytest.approx(2.5)
    assert scalars["learner/loss"][0][:2] == [5_000_000_000, -2.0]


def test_no_other_user_may_write_the_files_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        log(tmp_path, ["csv", "tensorboard"], LINES)
    finally:
        os.umask(before)
    assert {path.name for path in tmp_path.iterdir()} == {"metrics.csv", "tensorboard"}
    assert [path.stat().st_mode & 0o022 for path in tmp_path.rglob("*")] == [0, 0, 0]


class Mine:
    def __init__(self, fail_at=None):
        self.lines, self.closed, self.fail_at = [], 0, fail_at

    def write(self, line):
        if len(self.lines) == self.fail_at:
            raise ConnectionError("the dashboard is down")
        self.lines.append(dict(line))
        line.clear()

    def close(self):
        self.closed += 1


def test_a_users_logger_gets_the_new_lines_and_one_that_fails_is_dropped(tmp_path):
    broken, sound = Mine(fail_at=1), Mine()
    (notice,) = log(tmp_path, ["csv"], LINES, [RETAKEN], [lambda workdir: broken, lambda workdir: sound])
    assert "Mine failed" in notice
    assert "the dashboard is down" in notice
    assert (broken.lines, broken.closed, sound.lines, sound.closed) == (LINES[:1], 1, LINES, 1)


def test_bad_loggers_are_refused_with_the_fix(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Did you mean 'tensorboard'"):
        check(["tensorbord"])
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        check(["wandb"])
    sound = Mine()
    with pytest.raises(InputError, match=r"write\(line\) and close\(\)"):
        log(tmp_path, [], [], factories=[lambda workdir: sound, lambda workdir: Mine])
    assert sound.closed == 1


@pytest.mark.skipif(not cluster_hosts.can_isolate(), reason="W&B is tested only where no network can be reached")
def test_weights_and_biases_offline_twice_in_one_process(tmp_path):
    pytest.importorskip("wandb")
    command, options = toy.script(
        tmp_path,
        f"""
import pathlib
from rltoolkit.system import janitor
from rltoolkit.monitoring.loggers import Loggers, check
for name in ("first", "second"):
    with janitor.guard():
        (folder := pathlib.Path(name).absolute()).mkdir()
        loggers = Loggers(folder, {{"agent_name": "my agent"}}, ["wandb"], [], {LINES[:1]}, print)
        loggers.write({LINES[1]})
        loggers.close()
""",
    )
    options["env"] |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    assert subprocess.check_output(cluster_hosts.isolated(command), cwd=tmp_path, **options) == ""
    for name in ("first", "second"):
        (stored,) = (tmp_path / name / "wandb").glob("offline-run-*/*.wandb")
        assert all(part in stored.read_bytes() for part in (b"my agent", b"episode_return", b"5000000000"))
