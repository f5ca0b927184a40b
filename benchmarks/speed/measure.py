"""Measures one run of one toolkit from outside its process."""

import contextlib
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import counting
import psutil

HERE = pathlib.Path(__file__).parent
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC", "NPROC"], "1")
_PEER_PACKAGES = ["torch==2.13.0", "stable-baselines3==2.9.*", "sbx-rl==0.28.*"]
_WARM_UP_SECONDS, _DEADLINE = 3.0, 300.0


class Side(NamedTuple):
    """Who runs what. A peer may be held to one thread, and may make its updates in bursts as long as ours."""

    toolkit: str
    workload: str  # as JSON
    num_actors: int = 0
    one_thread: bool = False
    bursts: bool = False


class Measurement(NamedTuple):
    steps_per_second: float
    updates_per_step: float
    first_step_seconds: float
    memory_gb: float  # the proportional set size of all its processes


def peer_python() -> pathlib.Path:
    """Builds the peers' environment the first time. They need Python 3.11 or newer."""
    folder = HERE.parent / ".peers" / "sb3"
    if not (folder / "ready").exists():
        subprocess.run(
            [os.environ.get("PEER_PYTHON", "python3.11"), "-m", "venv", "--clear", folder], check=True, cwd="/"
        )
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *_PEER_PACKAGES], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def measure(side: Side, seconds: float) -> Measurement:
    with tempfile.TemporaryDirectory() as folder, open(pathlib.Path(folder, "output"), "w+") as output:
        path, workdir = pathlib.Path(folder, "counters"), pathlib.Path(folder, "run")
        path.write_bytes(bytes(8 * counting.SLOTS))
        counters, ours = counting.counters(str(path)), side.toolkit == "ours"
        if ours:
            command = [sys.executable, HERE / "run_ours.py", side.workload, str(side.num_actors), workdir]
        else:
            command = [peer_python(), HERE / "run_peer.py", side.toolkit, side.workload, "bursts" * side.bursts]
        env = {name: value for name, value in os.environ.items() if name not in ONE_THREAD}
        env |= {"BENCHMARK_COUNTERS": str(path), **(ONE_THREAD if side.one_thread else {})}
        launched = time.monotonic()
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output)

        def steps() -> int:
            if process.poll() is not None or time.monotonic() - launched > _DEADLINE:
                output.seek(0)
                raise RuntimeError(f"{side} stopped or stalled:\n{output.read()[-3000:]}")
            return sum(counters[counting.FIRST_ENV :])

        def wait_for(count: int) -> None:
            while steps() < count:
                time.sleep(0.02)

        workload = json.loads(side.workload)
        agent = workload["agent"]
        before_learning, rollout = agent.get("min_replay_size", 0), workload["num_envs"] * agent.get("unroll_length", 0)
        try:
            wait_for(1)
            first_step = time.monotonic() - launched
            wait_for(before_learning + max(3 * rollout, 2 * before_learning, 200))  # past every compile
            time.sleep(_WARM_UP_SECONDS)
            start_steps, start = steps(), time.monotonic()
            time.sleep(seconds)
            speed = (steps() - start_steps) / (time.monotonic() - start)
            memory = _memory(psutil.Process(process.pid))
        finally:
            process.terminate()
            process.wait()
        updates, at_step = counters[counting.UPDATES], counters[counting.STEPS_AT_UPDATE]
        if ours:
            updates, at_step = (
                json.loads((workdir / "summary.json").read_text())["learner_steps"],
                sum(counters[counting.FIRST_ENV :]),
            )
        return Measurement(speed, updates / (at_step - before_learning), first_step, memory)


def _memory(root: psutil.Process) -> float:
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e9
