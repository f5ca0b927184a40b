"""The lock on a run folder."""

import fcntl
import os
import subprocess

import pytest

from rltoolkit.errors import InputError
from rltoolkit.run_folder.lock import locked
from tests import toy

HOLDER = """
import pathlib, sys, time
from rltoolkit.run_folder.lock import locked
with locked(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    time.sleep(60)
"""


def lock_as_the_first_release_does(file):
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_this_release_and_the_first_exclude_each_other_and_name_the_holder(tmp_path):
    with locked(tmp_path), open(tmp_path / ".lock", "r+") as file:
        with pytest.raises(BlockingIOError):
            lock_as_the_first_release_does(file)
        assert file.read() == str(os.getpid())
    with open(tmp_path / ".lock", "w") as file:
        lock_as_the_first_release_does(file)
        print(123, end="", file=file, flush=True)
        with pytest.raises(InputError, match=r"Another run \(process 123\) is using"), locked(tmp_path):
            pass


def test_the_lock_goes_with_a_process_that_is_killed(tmp_path):
    command, keywords = toy.script(tmp_path, HOLDER)
    with subprocess.Popen([*command, tmp_path], stdout=subprocess.PIPE, **keywords) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            with pytest.raises(InputError, match=rf"process {holder.pid}\)"), locked(tmp_path):
                pass
        finally:
            holder.kill()
    with locked(tmp_path):
        pass
