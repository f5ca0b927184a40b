"""The workloads, and the comparisons that are drawn on them. docs/benchmarks.md describes each workload.

A *peer* is another toolkit, whose settings are derived from ours. A *side* is one toolkit on one workload.
"""

from typing import NamedTuple


def _workload(algorithm: str, env: str, num_envs: int, agent: dict, goal: int = 0, steps: int = 10**8) -> dict:
    return {"algorithm": algorithm, "env": env, "num_envs": num_envs, "agent": agent, "goal": goal, "steps": steps}


# Whatever the peers do not compute by default is off.
_DQN = {"n_step": 1, "double_q": False, "dueling": False, "epsilon_decay_steps": 1, "samples_per_insert": 8}
_DQN |= {"epsilon_end": 0.05}
_PPO = {"normalize_observations": False, "normalize_value": False, "unroll_length": 32}
_MLP, _NATURE = {"hidden_sizes": [64, 64], "activation": "tanh"}, {"hidden_sizes": [512], "activation": "relu"}

_W1 = _DQN | {"hidden_sizes": [64, 64], "batch_size": 64, "num_sgd_steps_per_step": 32}
_W1 |= {"min_replay_size": 1_000, "max_replay_size": 100_000}
_W3 = _DQN | {"hidden_sizes": [512], "batch_size": 32, "num_sgd_steps_per_step": 1}
_W3 |= {"min_replay_size": 100, "max_replay_size": 10_000}
_W4 = {"hidden_sizes": [256, 256], "batch_size": 256, "samples_per_insert": 256, "num_sgd_steps_per_step": 8}
_W4 |= {"min_replay_size": 100, "max_replay_size": 100_000}
_W5 = _PPO | {"image_network": "sample_factory", "activation": "elu", "hidden_sizes": [512], "normalize_pixels": True}
_W5 |= {"recurrent": True, "recurrent_size": 512, "normalize_value": True, "num_minibatches": 1, "num_epochs": 1}
# RL Baselines3 Zoo's settings for CartPole, with a constant clip range, over twice the steps.
_W6 = _PPO | _MLP | {"num_minibatches": 1, "num_epochs": 20, "discount": 0.98, "gae_lambda": 0.8}
_W6 |= {"learning_rate": 1e-3, "entropy_cost": 0.0}

WORKLOADS = {
    "W1/1": _workload("dqn", "CartPole-v1", 1, _W1),
    "W1/16": _workload("dqn", "CartPole-v1", 16, _W1),
    "W1/64": _workload("dqn", "CartPole-v1", 64, _W1),
    "W1/prioritised": _workload("dqn", "CartPole-v1", 64, _W1 | {"prioritized": True}),
    "W2": _workload("ppo", "CartPole-v1", 64, _PPO | _MLP | {"num_minibatches": 4, "num_epochs": 2}),
    "W3/DQN": _workload("dqn", "Pong", 1, _W3),
    "W3/PPO": _workload("ppo", "Pong", 16, _PPO | _NATURE | {"num_minibatches": 2, "num_epochs": 1}),
    "W4": _workload("sac", "Pendulum-v1", 1, _W4),
    "W5": _workload("ppo", "doom_basic", 16, _W5),
    "W6": _workload("ppo", "CartPole-v1", 8, _W6, goal=475, steps=200_000),
}

_SERIAL = {"num_workers": 1, "batched_sampling": True, "serial_mode": True, "worker_num_splits": 1}
# The ways in which a side can run. Each is keywords for its script, except `one_thread` and `cold`.
MODES: dict[str, dict] = {
    "one process": {},
    "one process, cold": {"cold": True},
    "native": {"native": True},
    "2 actors": {"num_actors": 2},
    "2 actors, cold": {"num_actors": 2, "cold": True},
    "2 actors, inference node": {"num_actors": 2, "inference_node": True},
    "2 actors, embedded": {"num_actors": 2, "replay": "embedded"},
    "all threads": {},
    "one thread": {"one_thread": True},
    "2 workers": {"num_workers": 2, "batched_sampling": True},
    "serial": _SERIAL,
    "serial, one thread": _SERIAL | {"one_thread": True},
}


class Side(NamedTuple):
    """Who runs what. The first round tries each of the modes, and the side keeps the best."""

    toolkit: str
    workload: str
    modes: tuple[str, ...]


def ours(workload: str, *modes: str) -> Side:
    return Side("rltoolkit", workload, modes or ("one process",))


def sb3(workload: str) -> Side:
    return Side("SB3", workload, ("all threads", "one thread"))


def sbx(workload: str) -> Side:
    return Side("SBX", workload, ("all threads", "one thread"))


def sf(workload: str, *modes: str) -> Side:
    return Side("SF", workload, modes or ("2 workers", "serial", "serial, one thread"))


class Row(NamedTuple):
    """The best of our sides against the best of the others."""

    table: str  # the title of the table that shows it
    ours: list[Side]
    others: list[Side]
    target: float | None = None  # how many times as good we aim to be
    figure: str = "steps_per_second"  # which measurement is compared

    @property
    def has_limit(self) -> bool:
        """Whether it is also compared with the speed that its env, policy and update would have with no overhead."""
        return self.table == _SPEED


_SPEED, _START, _NATIVE, _NODE = "Like for like", "Start-up", "Native envs", "Inference node"
_TWO, _COLD, _INFERENCE = "2 actors", "one process, cold", "2 actors, inference node"

ROWS = {
    "W1, 1 env": Row(_SPEED, [ours("W1/1")], [sbx("W1/1")], 2.5),
    "W1, 16 envs": Row(_SPEED, [ours("W1/16")], [sbx("W1/16")], 1.6),
    "W1, 64 envs, one process": Row(_SPEED, [ours("W1/64")], [sbx("W1/64")], 1.5),
    "W1, local_mp + Reverb, 2 × 32 envs": Row(_SPEED, [ours("W1/64", _TWO)], [sbx("W1/64")], 2.0),
    "W1, the same, prioritised": Row(_SPEED, [ours("W1/prioritised", _TWO)], [sbx("W1/64")], 1.6),
    "W2, one process": Row(_SPEED, [ours("W2")], [sbx("W2"), sb3("W2")], 1.2),
    "W2, APPO against SBX": Row(_SPEED, [ours("W2", _TWO)], [sbx("W2")], 1.7),
    "W2, APPO against SF": Row(_SPEED, [ours("W2", _TWO)], [sf("W2")], 4.0),
    "W3, DQN": Row(_SPEED, [ours("W3/DQN")], [sb3("W3/DQN")], 1.5),
    "W3, PPO": Row(_SPEED, [ours("W3/PPO"), ours("W3/PPO", _TWO)], [sb3("W3/PPO"), sf("W3/PPO")], 1.3),
    "W4": Row(_SPEED, [ours("W4")], [sbx("W4")], 1.2),
    "W5": Row(_SPEED, [ours("W5", _TWO)], [sf("W5")], 1.3),
    "W6": Row(_START, [ours("W6")], [sbx("W6"), sb3("W6")], 2.0, "goal_seconds"),
    "W6, cold cache": Row(_START, [ours("W6", _COLD)], [sbx("W6"), sb3("W6")], 2.0, "goal_seconds"),
    "First step, one process": Row(_START, [ours("W6")], [sb3("W6")], 1.0, "first_step_seconds"),
    "First step, one process, cold cache": Row(_START, [ours("W6", _COLD)], [sb3("W6")], 1.0, "first_step_seconds"),
    "First step, distributed": Row(_START, [ours("W2", _TWO)], [sf("W2", "2 workers")], 1.0, "first_step_seconds"),
    "First step, distributed, cold cache": Row(
        _START, [ours("W2", "2 actors, cold")], [sf("W2", "2 workers")], 1.0, "first_step_seconds"
    ),
    "W1, 64 envs, native": Row(_NATIVE, [ours("W1/64", "native")], [ours("W1/64")]),
    "W2, native": Row(_NATIVE, [ours("W2", "native")], [ours("W2")]),
    "W3, PPO, native": Row(_NATIVE, [ours("W3/PPO", "native")], [ours("W3/PPO")]),
    "W1, prioritised, local_mp + embedded replay": Row(
        "Back ends", [ours("W1/prioritised", "2 actors, embedded")], [sbx("W1/64")]
    ),
    "W2, inference node": Row(_NODE, [ours("W2", _INFERENCE)], [ours("W2", _TWO)]),
    "W5, inference node": Row(_NODE, [ours("W5", _INFERENCE)], [ours("W5", _TWO)]),
}
