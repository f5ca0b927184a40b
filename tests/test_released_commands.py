"""The command lines of the released manual still parse. test_docs.py runs its Python samples."""

import pathlib
import re
import shlex
import shutil

import pytest

from rltoolkit import cli, experiments
from rltoolkit.cli import flag_parser

TESTS = pathlib.Path(__file__).parent
PAGES = {page.name: page.read_text("utf-8") for page in sorted(TESTS.glob("released_manual/*.md"))}
COMMAND_LINES = {
    re.sub(r"^python run_(\w+)\.py", r"rltoolkit train \1", line.strip())  # a baseline script takes the same flags
    for text in PAGES.values()
    for line in re.findall(r"^((?:rltoolkit |python run_).*?)(?:#|$)", text, re.MULTILINE)
}


class ParsedError(BaseException):
    """The command has accepted its flags, and would now start its work."""


def stop(*arguments, **keywords):
    raise ParsedError


@pytest.mark.parametrize("line", sorted(COMMAND_LINES))
def test_a_released_command_line_still_parses(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # which restores the path that the command extends
    (tmp_path / "acrobot.toml").write_text(re.findall(r"```toml\n(.*?)```", PAGES["tools.md"], re.DOTALL)[0])
    (tmp_path / "train.py").touch()
    if "config.json" in line:
        shutil.copytree(TESTS / "fixtures" / "run_format_1" / "rainbow", tmp_path / "runs" / "dqn_CartPole-v1_0")
    read_command = flag_parser.read_command
    monkeypatch.setattr(flag_parser, "read_command", lambda *arguments: stop(read_command(*arguments)))
    monkeypatch.setattr(experiments, "run_experiment", stop)
    monkeypatch.setattr(experiments, "run_distributed", stop)

    words = shlex.split(line)[1:]
    if words[0] == "doctor":  # it has no flags
        with pytest.raises(SystemExit, match="0"):
            cli.main([*words, "--help"])
    elif words[0] == "graph":
        cli.main(words)
    elif words[0] in ("sweep", "slurm"):
        cli.main([*words, "--dry_run"])
    else:
        with pytest.raises(ParsedError):
            cli.main(words)
