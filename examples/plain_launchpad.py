"""Trains DQN on CartPole with `lp.launch`, as an Acme script does, and adds a node of its own to the program.

Launchpad restarts nothing, so unless you need nodes of your own, prefer `experiments.run_distributed`.
"""

import time

import launchpad as lp

from rltoolkit import cli, environments, experiments
from rltoolkit.agents import dqn


def main() -> None:
    flags = cli.parse_flags("dqn")
    config = experiments.ExperimentConfig(
        agent=dqn.DQN(**flags.hyperparameters),
        environment_factory=environments.NamedEnvironment(flags.env_name),
        max_num_actor_steps=flags.num_steps,
        seed=flags.seed,
        workdir=flags.workdir,
    )
    program = experiments.make_distributed_experiment(flags.complete(config), num_actors=2)
    program.add_node(lp.PyNode(tell_the_time), label="clock")
    lp.launch(program, "local_mp", terminal="current_terminal").wait()


def tell_the_time() -> None:
    started = time.monotonic()
    while not lp.wait_for_stop(10):
        print(f"Training for {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
