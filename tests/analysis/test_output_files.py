"""A command replaces no file unless the user names it, or the command can prove that it wrote it."""

import pathlib
import shutil

import pytest

from tests.analysis.runs import FIXTURE


@pytest.mark.parametrize(("name", "suffix"), [("export", ".onnx"), ("plot", ".png")])
def test_each_run_gets_its_own_file(name, suffix, command, tmp_path):
    mine = [tmp_path / f"{stem}{suffix}" for stem in ("policy", "plot", "run")]
    for path in mine:
        path.write_text("mine")
    for folder in ("a/run", "b/run"):
        shutil.copytree(FIXTURE, folder)
    written = [command(name, folder)[1].split()[1].rstrip(".,") for folder in ("a/run", "b/run")]
    assert written == [f"run_2{suffix}", f"run_3{suffix}"]
    assert all(pathlib.Path(path).stat().st_size > 100 for path in written)
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_job_script_replaces_neither_an_edited_one_nor_another_jobs(command):
    pathlib.Path("train.py").touch()

    def write(*arguments):
        return pathlib.Path(command("slurm", "train.py", *arguments, "--dry_run")[1].split()[1].rstrip("."))

    first = write("--seed=1")
    assert write("--seed=1", "--sbatch.time=60") == first != write("--seed=2")
    first.write_text("edited")
    assert write("--seed=1") != first
    assert first.read_text() == "edited"
