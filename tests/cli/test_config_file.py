import json
import pathlib
import sys

import pytest

from rltoolkit import cli
from rltoolkit.experiments import preflight

RUN = pathlib.Path(__file__).parents[1] / "fixtures" / "run_format_1" / "run"
TOML = """agent_name = "dqn"  # é
env_name = "Acrobot-v1"
num_steps = 2e4
run_distributed = true

[agent]
hidden_sizes = [32, 16]
max_gradient_norm = "none"
discount = 1
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_flags_override_the_file_and_the_file_overrides_presets(encoding, newline, tmp_path):
    (tmp_path / "a.toml").write_text(TOML, encoding, newline=newline)
    flags = cli.parse_flags("dqn", ["--agent.discount=0.5", "--config", "a.toml"])
    expected = {"hidden_sizes": (32, 16), "max_gradient_norm": None, "discount": 0.5, "max_random_repeat": 6}
    assert expected.items() <= flags.hyperparameters.items()
    assert (flags.env_name, flags.settings["max_num_actor_steps"], flags.settings["num_envs"]) == (
        "Acrobot-v1",
        20_000,
        8,
    )


def test_a_runs_config_gives_the_same_run_again(tmp_path, launches):
    def record(*words):
        cli.main(["train", *words])
        return preflight.make_plan(launches[-1]["config"], "local").record

    first = record("rainbow", "--env_name=Acrobot-v1", "--seed=4", "--agent.hidden_sizes=5", "--num_envs=none")
    (tmp_path / "config.json").write_text(json.dumps(first, indent=2), "utf-8-sig", newline="\r\n")
    assert record("--config=config.json") == record("apex", f"--config={tmp_path}") == first
    assert record(f"--config={RUN}")["agent"].items() >= json.loads((RUN / "config.json").read_text())["agent"].items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_step = 5", "no setting 'num_step'. Did you mean 'num_steps'"),
        ("[agent]\nlerning_rate = 1", "Did you mean 'agent.learning_rate'"),
        ("[agent]\nseed = 1", "Move it above [agent]"),
        ("discount = 1", "Move it under [agent]"),
        ('seed = "3"', "In a.toml, seed must be a whole number, but it is '3'"),
        ("seed = 1" + "0" * 400, "seed must be a whole number"),
        ("agent.hidden_sizes = 64", "agent.hidden_sizes must be a list"),
        ("agent.discount = 2", "agent.discount must be at most 1"),
        ('replay = "reverv"', "Did you mean 'reverb'"),
        ("max_num_actor_steps = 2", "Its flag is num_steps"),
        ('{"seed": 1}', "is not valid TOML"),
        ("overwrite = true", "Give it as a flag"),
        ('agent = "dqn"', 'write agent_name = "dqn"'),
        ('agent_name = "DQN"', "Did you mean 'dqn'"),
        ("# nothing", "holds no settings"),
        ('agent_name = "ppo"', "is for the agent 'ppo'"),
        ("seed = 1\nenv_name = Pong", "line 2"),
        ("seed = 1".encode("utf-16"), "Save it as UTF-8"),
        (None, "Cannot read a.toml: No such file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_the_fix(text, message, tmp_path, capsys):
    if text:
        (tmp_path / "a.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(SystemExit, match="2"):
        cli.main(["train", "dqn", "--config=a.toml"])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"seed": 1, "seed": 2}', "'seed' is set twice"),
        ("a.json", '{"format_version": 99}', "Upgrade rltoolkit"),
        ("a.json", '{"format_version": 1, "env_name": null}', "Pass --env_name"),
        ("a.json", '{"agent_name": "custom:Mine"}', "not built in"),
        ("a.json", '{"agent": {"n_steps": 1}}', "Did you mean 'agent.n_step'"),
        ("a.json", "seed = 1", "is not valid JSON"),
        ("a.cfg", "seed = 1", "must be a .toml file"),
    ],
)
def test_the_suffix_says_what_a_file_is(name, text, message, command, tmp_path):
    (tmp_path / name).write_text(text)
    code, shown = command("train", "dqn", f"--config={name}")
    assert code == 2
    assert message in shown


def test_a_copy_of_a_run_that_had_one_env_does_not_get_todays_default(launches, tmp_path):
    (tmp_path / "a.json").write_text('{"env_name": "CartPole-v1", "num_envs": null}')
    cli.main(["train", "ppo", "--config=a.json"])
    assert launches[0]["config"].num_envs == 1
