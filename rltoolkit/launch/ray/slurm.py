"""What runs inside a Slurm job: Ray on every host, the command on the first, and a requeue if it is interrupted.

python -m rltoolkit.launch.ray.slurm cluster COMMAND...   the batch step of a job on Ray
python -m rltoolkit.launch.ray.slurm alone COMMAND...     the batch step of a job that needs no Ray
python -m rltoolkit.launch.ray.slurm host HEAD NAME PID   one task of the step that `cluster` starts
"""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from rltoolkit.errors import RunError
from rltoolkit.launch.ray.daemon import Daemon, new_token
from rltoolkit.system import background, janitor, streams
from rltoolkit.system.signals import STOPS

_START_SECONDS = 300


def _run(command: list[str], on_ray: bool) -> int:
    """SIGTERM comes before the time limit and on pre-emption. The command is to save its state and exit."""
    children: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        signals.append(number)
        for child in children:
            child.terminate()

    for number in STOPS:
        signal.signal(number, pass_on)
    with _cluster(signals) if on_ray else contextlib.nullcontext():
        if not signals:
            children.append(subprocess.Popen(command))
        code = children[0].wait() if children else -signal.SIGTERM
    # One task's own id is also that of its whole array.
    in_array = "SLURM_ARRAY_TASK_ID" in os.environ
    job = ("{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}" if in_array else "{SLURM_JOB_ID}").format_map(os.environ)
    # In any other state, Slurm is already requeueing the job, or the user has cancelled it.
    if signals and code in (-signal.SIGTERM, 128 + signal.SIGTERM) and _show("job", job, "JobState") == "RUNNING":
        print(f"Requeueing job {job}.", flush=True)
        subprocess.run(["scontrol", "requeue", job], check=False)
    return code if code >= 0 else 128 - code


@contextlib.contextmanager
def _cluster(signals: list[int]) -> Iterator[None]:
    """The head is in the batch step, because srun answers the SIGTERM that ends a job by killing its tasks."""
    here, hosts = os.environ["SLURMD_NODENAME"], _scontrol("hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    others = [host for host in hosts if host != here]
    address = _address_towards(_show("node", others[0], "NodeAddr")) if others else "127.0.0.1"
    os.environ.update(new_token())  # which Slurm passes on to the other hosts, and no file holds
    with janitor.guard(), contextlib.closing(Daemon(address, {}, cpus=_cpus())) as daemon:
        head = os.environ["RAY_ADDRESS"] = daemon.await_start(_START_SECONDS)
        srun = ["srun", f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1", "--export=ALL"]
        srun += ["--whole", "--overlap", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        task = [sys.executable, "-m", "rltoolkit.launch.ray.slurm", "host", head, here, str(os.getpid())]
        step = subprocess.Popen([*srun, *task], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        ready = _count_ready(step, len(hosts), signals)
        print(f"Ray runs on {ready} of {len(hosts)} hosts, with its head at {head}.", flush=True)
        try:
            yield
        finally:
            assert step.stdin
            step.stdin.close()  # the tasks end with their input
            with contextlib.suppress(subprocess.TimeoutExpired):
                step.wait(5)


def _count_ready(step: subprocess.Popen[str], hosts: int, signals: list[int]) -> int:
    """Waits for each host's word, but not past a deadline or a signal."""
    words: list[str] = []
    reader = background.start("hosts", lambda: words.extend(itertools.islice(step.stdout or (), hosts)))
    deadline = time.monotonic() + _START_SECONDS
    while not (reader.done() or signals) and time.monotonic() < deadline:
        time.sleep(0.05)
    return words.count("ready\n")


def _host(head: str, first_host: str, batch_process: int) -> None:
    """When a grace time starts, Slurm signals a job's tasks but not its batch step. The first host's tells it."""
    first = os.environ["SLURMD_NODENAME"] == first_host
    for number in STOPS:
        signal.signal(number, lambda number, frame: os.kill(batch_process, number) if first else None)
    with janitor.guard():
        state = "failed"
        try:
            if not first:
                Daemon(_address_towards(head.rpartition(":")[0]), {}, head, _cpus()).await_start(_START_SECONDS)
            state = "ready"
        finally:
            print(state, flush=True)
        sys.stdin.read()


def _cpus() -> int:
    return int(os.environ["SLURM_CPUS_ON_NODE"])


def _address_towards(host: str) -> str:
    """This host's address on the route to another. Its own name often stands for loopback. Nothing is sent."""
    family, kind, _, _, target = socket.getaddrinfo(host.strip("[]"), 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(target)
        return route.getsockname()[0]


def _scontrol(*what: str) -> str:
    return subprocess.run(["scontrol", "show", *what], stdout=subprocess.PIPE, text=True).stdout


def _show(kind: str, name: str, field: str) -> str:
    found = re.search(rf"\b{field}=(\S+)", _scontrol(kind, name))
    return found[1] if found else ""


if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    try:
        with streams.guard():
            if role == "host":
                _host(arguments[0], arguments[1], int(arguments[2]))
            else:
                sys.exit(_run(arguments, on_ray=role == "cluster"))
    except RunError as error:
        sys.exit(f"error: {error}")
