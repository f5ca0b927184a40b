"""Runs a test on an isolated machine, where it may start Ray or Slurm."""

import functools
import os
import pathlib
import subprocess
import sys

import pytest

from benchmarks import cluster_hosts

ROOT = pathlib.Path(__file__).parents[3]


def isolated_test(body):
    """Decorates a test that takes only `tmp_path`. It runs in a process of its own, with that as its folder."""

    @functools.wraps(body)
    def test(tmp_path):
        load = f"runpy.run_path({body.__code__.co_filename!r})[{body.__name__!r}].__wrapped__"
        command = [sys.executable, "-c", f"import pathlib, runpy; {load}(pathlib.Path.cwd())"]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
        assert subprocess.run(cluster_hosts.isolated(command), cwd=tmp_path, env=environment).returncode == 0

    return pytest.mark.timeout(300)(pytest.mark.ray(test))
