"""The launcher as a process of its own: signals, orphans, exposure, and plain `lp.launch`."""

import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from benchmarks import chaos
from tests import toy

ENDLESS = """
from rltoolkit import experiments
from tests import toy
config = toy.config("run", lambda seed: toy.Simulator(pause=0.001), 200_000)
experiments.{call}
"""
CALLS = [
    "run_experiment(config)",
    pytest.param("run_distributed(config, 2)", marks=pytest.mark.launchpad),
    pytest.param("run_distributed(config, 2, lp_launch_type='local_mt')", marks=pytest.mark.launchpad),
]


@pytest.fixture
def training(tmp_path):
    """Starts a script, and returns its process and everything below it once it is learning."""
    started = []

    def start(body):
        command, options = toy.script(tmp_path, body)
        process = subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **options)
        started.append(psutil.Process(process.pid))
        log = tmp_path / "run" / "logs"
        toy.wait_until(lambda: (log.exists() and chaos.steps_so_far(tmp_path / "run")) or process.poll())
        started.extend(started[0].children(recursive=True))
        return process, list(started)

    yield start
    for process in chaos.survivors(started):
        process.kill()


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_checkpoints_and_exits_within_five_seconds(tmp_path, training, call, number):
    process, family = training(ENDLESS.format(call=call))
    reached = chaos.steps_so_far(tmp_path / "run")
    os.killpg(process.pid, number)  # as a terminal does
    assert process.wait(5) in (128 + number, -number)
    summary = toy.summary(tmp_path / "run")
    assert (summary["status"], summary["eval_return_mean"]) == ("interrupted", None)
    assert toy.saved(tmp_path / "run").counters["actor_steps"] == summary["actor_steps"] >= reached
    assert len(list(tmp_path.glob("run/checkpoints/checkpoint_*"))) == 1
    assert not chaos.survivors(family)


@pytest.mark.parametrize("call", CALLS)
def test_a_killed_launcher_leaves_no_process_and_no_temporary_folder(training, call):
    process, family = training(ENDLESS.format(call=call))
    simulators = [member for member in family if member.name() == "sleep"]
    scratch = simulators[0].environ()["RLTOOLKIT_SCRATCH"]
    process.kill()
    process.wait()
    toy.wait_until(lambda: not chaos.survivors(family), seconds=10)
    assert not os.path.exists(scratch)


@pytest.mark.launchpad
@pytest.mark.parametrize("launch_type", ["local_mp", "local_mt"])
def test_the_program_trains_under_plain_launchpad_with_a_node_added(tmp_path, launch_type):
    command, options = toy.script(
        tmp_path,
        f"""
import pathlib
from rltoolkit import experiments
from tests import toy
program = experiments.make_distributed_experiment(toy.config("run"), num_actors=2)
import launchpad as lp
assert type(program) is lp.Program
assert {{name: len(nodes) for name, nodes in program.groups.items()}} == dict(
    coordinator=1, replay=1, learner=1, actor=2, evaluator=1
)
program.add_node(lp.PyNode(lambda: pathlib.Path("added").touch()), label="mine")
lp.launch(program, "{launch_type}", terminal="current_terminal").wait()
""",
    )
    assert subprocess.run(command, cwd=tmp_path, timeout=120, **options).returncode == 0
    summary = toy.summary(tmp_path / "run")
    assert (summary["status"], summary["actor_steps"], summary["eval_return_mean"]) == ("finished", 600, 10)
    assert summary["learner_steps"] > 100
    assert (tmp_path / "added").exists()


@pytest.mark.launchpad
def test_a_module_beside_the_script_and_its_absl_flags_reach_the_nodes(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "node.py").write_text("""
from absl import flags
from tests import toy
LENGTH = flags.DEFINE_integer("length", 10, "")
def make(seed):
    return toy.Env(length=LENGTH.value, reward=lambda steps: flags.FLAGS.pay)
""")
    command, options = toy.script(
        tmp_path / "code",
        """
from absl import app, flags
import node
from rltoolkit import experiments
from tests import toy
flags.DEFINE_float("pay", 2.0, "")
app.run(lambda argv: experiments.run_distributed(toy.config("run", node.make), 1) and None)
""",
    )
    assert subprocess.run([*command, "--length=7"], cwd=tmp_path, timeout=120, **options).returncode == 0
    assert toy.summary(tmp_path / "run")["eval_return_mean"] == 14


@pytest.mark.launchpad
def test_no_port_of_a_local_run_accepts_a_second_host(tmp_path):
    """Both hosts are network namespaces of this test's own, joined by one link and to nothing else."""
    (tmp_path / "train.py").write_text(ENDLESS.format(call="run_distributed(config, 1)"))
    command, options = toy.script(
        tmp_path,
        """
import pathlib, socket, subprocess, sys, psutil
from benchmarks import chaos
from tests import toy

def ip(arguments, *prefix):
    subprocess.run([*prefix, "ip", *arguments.split()], check=True)

def accepts(address, port, *prefix):
    program = f"import socket; socket.create_connection(({address!r}, {port}), 3)"
    return subprocess.run([*prefix, sys.executable, "-S", "-c", program], capture_output=True).returncode == 0

other = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1)
other.stdout.readline()
there = ["nsenter", f"--net=/proc/{other.pid}/ns/net"]
for line in ["link set lo up", f"link add near type veth peer name far netns {other.pid}",
             "addr add 192.0.2.1/24 dev near", "link set near up"]:
    ip(line)
for line in ["addr add 192.0.2.2/24 dev far", "link set far up"]:
    ip(line, *there)
with socket.create_server(("", 0)) as control:
    assert accepts("192.0.2.1", control.getsockname()[1], *there)

run = subprocess.Popen([sys.executable, "train.py"])
try:
    toy.wait_until(lambda: chaos.steps_so_far(pathlib.Path("run")))
    ports = {c.laddr.port for c in psutil.net_connections("tcp") if c.status == "LISTEN"}
    assert len(ports) == 6, ports  # five nodes and Reverb
    assert all(accepts("127.0.0.1", port) for port in ports)
    assert not any(accepts("192.0.2.1", port, *there) for port in ports)
finally:
    run.terminate()
    run.wait()
""",
    )
    private = ["unshare", "--map-root-user", "--net"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*private, "true"]).returncode:
        pytest.skip("cannot make a network namespace here")
    assert subprocess.run([*private, *command], cwd=tmp_path, timeout=120, **options).returncode == 0


@pytest.mark.launchpad
@pytest.mark.parametrize("seed", range(3))
def test_a_chaos_trial(tmp_path, seed):
    assert chaos.trial(seed, tmp_path).problems == []


def test_one_process_that_hangs_in_native_code_exits_with_the_stack(tmp_path):
    command, options = toy.script(
        tmp_path,
        """
import ctypes
from rltoolkit import experiments
from tests import toy
def deadlock(steps):
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
experiments.run_experiment(toy.config("run", lambda seed: toy.Env(on_step=deadlock), stall_timeout=1))
""",
    )
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=60, **options)
    assert run.returncode == 1
    assert "actor_0 has hung" in run.stderr
    assert "in deadlock" in run.stderr
    assert toy.summary(tmp_path / "run")["status"] == "failed"


def test_time_spent_suspended_is_not_a_hang(tmp_path, training):
    process, _ = training(ENDLESS.format(call="run_experiment(config)").replace("200_000", "3000, stall_timeout=1"))
    process.send_signal(signal.SIGSTOP)
    time.sleep(2.5)
    process.send_signal(signal.SIGCONT)
    assert process.wait(60) == 0
