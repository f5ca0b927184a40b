import os
import sys

import pytest

from rltoolkit import cli


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder. Returns its exit code and all that it printed, on one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = dict(os.environ)

    def run(*words):
        try:
            cli.main([str(word) for word in words])
            code = 0
        except SystemExit as exit_:
            code = exit_.code
        return code, " ".join("".join(capsys.readouterr()).split())

    yield run
    os.environ.clear()
    os.environ.update(before)
