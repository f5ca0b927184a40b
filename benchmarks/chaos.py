"""Kills or freezes a random part of a distributed DQN run at a random moment, and checks what follows.

    python benchmarks/chaos.py --trials=100

A trial passes if the run finishes (by itself, or after the same command again if the launcher was the victim),
no process outlives its launcher by 10 s, every checkpoint on disk is whole, and the run went back by no more than
one checkpoint period plus the time that saving takes.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid

import psutil

PERIOD, STEPS, DEADLINE = 1.0, 3000, 120.0
STALL, STARTUP = 4.0, 20.0
SAVING = 0.5  # seconds allowed for writing a checkpoint
NODES = ["coordinator", "replay", "learner", "actor_0", "actor_1", "evaluator"]
RESULTS = pathlib.Path(__file__).parent / "results" / "chaos.json"

# Each env has a child process, as a simulator would, and sleeps so that a trial lasts some seconds.
PROGRAM = f"""
import subprocess, sys, time, gymnasium
from rltoolkit import experiments
from rltoolkit.agents import dqn

class Simulator(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    def step(self, action):
        time.sleep(0.003)
        return super().step(action)
    def close(self):
        self.child.kill()
        self.child.wait()

experiments.run_distributed(experiments.ExperimentConfig(
    agent=dqn.DQN(hidden_sizes=(16,), min_replay_size=200, max_replay_size=1000, samples_per_insert=2.0,
                  batch_size=32, num_sgd_steps_per_step=4, prioritized=True),
    environment_factory=lambda seed: Simulator(), max_num_actor_steps={STEPS}, workdir="run", replay=sys.argv[1],
    checkpoint_every={PERIOD}, stall_timeout={STALL}, startup_timeout={STARTUP}, eval_every=1000,
    eval_episodes=1, eval_max_steps=50), num_actors=2, quiet=True)
"""


@dataclasses.dataclass
class Trial:
    seed: int
    victim: str
    action: str
    moment: str
    replay: str
    seconds_lost: float = 0.0
    problems: list[str] = dataclasses.field(default_factory=list)


def node_pid(workdir: pathlib.Path, name: str) -> int | None:
    """The process of a node's latest start, from its log."""
    with contextlib.suppress(FileNotFoundError, IndexError):
        return int(re.findall(rf"{name} is process (\d+)", (workdir / "logs" / f"{name}.log").read_text())[-1])
    return None


def steps_so_far(workdir: pathlib.Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        lines = (workdir / "metrics.jsonl").read_text().split("\n")[:-1]
        return max((json.loads(line)["actor_steps"] for line in lines[-3:]), default=0)
    return 0


def survivors(processes) -> list[psutil.Process]:
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def trial(seed: int, folder: pathlib.Path) -> Trial:
    rng = random.Random(seed)
    result = Trial(
        seed,
        victim=rng.choice([*NODES, "launcher", "launcher"]),
        action=rng.choice(["kill", "freeze"]),
        moment=rng.choices(["start-up", "training", "mid-checkpoint"], [1, 4, 3])[0],
        replay=rng.choice(["reverb", "reverb", "embedded"]),
    )
    workdir, mark = folder / "run", uuid.uuid4().hex
    (folder / "train.py").write_text(PROGRAM)

    def launch() -> subprocess.Popen:
        with open(folder / "output", "a") as output:
            command, env = [sys.executable, "train.py", result.replay], {**os.environ, "CHAOS_TRIAL": mark}
            return subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)

    def family() -> list[psutil.Process]:
        found = psutil.process_iter(["environ"])
        return survivors(p for p in found if (p.info["environ"] or {}).get("CHAOS_TRIAL") == mark)

    def wait_for(launcher: subprocess.Popen) -> None:
        try:
            launcher.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            result.problems.append("hang")
            launcher.kill()
        deadline = time.monotonic() + 10
        while (left := family()) and time.monotonic() < deadline:
            time.sleep(0.2)
        for process in left:
            result.problems.append(f"orphan {process.name()}")
            process.kill()

    launcher = launch()
    history = _await_moment(result, rng, launcher, workdir)
    pid = launcher.pid if result.victim == "launcher" else node_pid(workdir, result.victim)
    if launcher.poll() is not None or pid is None:
        result.problems.append("the run ended before the fault")
    else:
        os.kill(pid, signal.SIGKILL if result.action == "kill" else signal.SIGSTOP)
    struck = time.monotonic()
    if result.victim == "launcher":
        if result.action == "freeze":  # for longer than the stall timeout; then it is thawed or killed
            time.sleep(5)
            launcher.send_signal(rng.choice([signal.SIGCONT, signal.SIGKILL]))
        wait_for(launcher)
        result.problems += _damaged_checkpoints(workdir)
        launcher = launch() if launcher.returncode == -signal.SIGKILL else launcher
    wait_for(launcher)
    result.problems += _damaged_checkpoints(workdir)

    output = (folder / "output").read_text()
    if launcher.returncode or "damaged" in output:
        result.problems.append(f"exit code {launcher.returncode}: {output[-2000:]}")
        return result
    summary = json.loads((workdir / "summary.json").read_text())
    if (summary["status"], summary["actor_steps"]) != ("finished", STEPS):
        result.problems.append(f"{summary['status']} at step {summary['actor_steps']}")
    # The other actor may finish the run before a frozen one has used up its time.
    timeout = STARTUP if result.moment == "start-up" else STALL
    outrun = result.action == "freeze" and result.victim.startswith("actor") and time.monotonic() < struck + timeout + 3
    if result.victim != "launcher" and "Restarting" not in output and not outrun:
        result.problems.append("the fault went unnoticed")
    if summary["graph_restarts"] or "Resuming" in output or "afresh" in output:
        first_lost = next((when for when, steps in history if steps > summary["resumed_from_step"]), struck)
        result.seconds_lost = round(struck - first_lost, 2)
        if result.seconds_lost > PERIOD + SAVING:
            result.problems.append(f"lost {result.seconds_lost} s of training")
    return result


def _await_moment(plan: Trial, rng: random.Random, launcher: subprocess.Popen, workdir: pathlib.Path) -> list:
    """Returns the times at which the run was seen to reach each step count."""
    history, target = [], 0 if plan.moment == "start-up" else rng.uniform(1, 0.5 * STEPS)
    partial, deadline = workdir / "checkpoints" / ".checkpoint.partial", time.monotonic() + DEADLINE
    while launcher.poll() is None and time.monotonic() < deadline:
        history.append((time.monotonic(), steps_so_far(workdir)))
        if history[-1][1] >= target and node_pid(workdir, NODES[-1]):
            break
        time.sleep(0.02)
    if plan.moment == "mid-checkpoint":
        while not partial.exists() and launcher.poll() is None and time.monotonic() < deadline:
            time.sleep(0.0005)
            if time.monotonic() - history[-1][0] > 0.05:
                history.append((time.monotonic(), steps_so_far(workdir)))
    else:
        time.sleep(rng.uniform(0, 0.3))
    return history


def _damaged_checkpoints(workdir: pathlib.Path) -> list[str]:
    """Checks the files against their manifests without the toolkit's own reader."""
    problems = []
    for folder in workdir.glob("checkpoints/[!.]*"):
        try:
            for part, checksum in json.loads((folder / "manifest.json").read_text())["parts"].items():
                if hashlib.sha256((folder / f"{part}.safetensors").read_bytes()).hexdigest() != checksum:
                    raise ValueError(part)
        except (OSError, ValueError) as error:
            problems.append(f"unreadable {folder.name}: {error}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=2)
    parser.add_argument("--record", action="store_true", help=f"write the trials to results/{RESULTS.name}")
    arguments = parser.parse_args()

    def run(seed: int) -> Trial:
        with tempfile.TemporaryDirectory() as folder:
            result = trial(seed, pathlib.Path(folder))
        print(result, flush=True)
        return result

    with concurrent.futures.ThreadPoolExecutor(arguments.parallel) as pool:
        trials = list(pool.map(run, range(arguments.first_seed, arguments.first_seed + arguments.trials)))
    failed = [result.seed for result in trials if result.problems]
    for field in ("victim", "action", "moment"):
        print(field, dict(collections.Counter(getattr(result, field) for result in trials)))
    print(f"{len(trials) - len(failed)} of {len(trials)} passed; failed seeds: {failed}")
    print(f"most training lost: {max(result.seconds_lost for result in trials)} s, with a period of {PERIOD} s")
    if arguments.record:
        RESULTS.write_text("[\n" + ",\n".join(json.dumps(dataclasses.asdict(t)) for t in trials) + "\n]\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
