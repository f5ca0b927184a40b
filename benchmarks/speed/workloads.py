"""The workloads, and the comparisons that are drawn on them. Peers derive their settings from ours."""

from typing import NamedTuple

_PLAIN_DQN = {"n_step": 1, "double_q": False, "dueling": False, "epsilon_decay_steps": 1, "epsilon_end": 0.05}
_W1 = {
    **_PLAIN_DQN,
    "hidden_sizes": [64, 64],
    "batch_size": 64,
    "max_replay_size": 100_000,
    "min_replay_size": 1_000,
    "samples_per_insert": 8,
    "num_sgd_steps_per_step": 32,
}


_W2 = {
    "algorithm": "ppo",
    "env": "CartPole-v1",
    "num_envs": 64,
    "agent": {"hidden_sizes": [64, 64], "unroll_length": 32, "num_minibatches": 4, "num_epochs": 2},
}
_W4 = {
    "algorithm": "sac",
    "env": "Pendulum-v1",
    "num_envs": 1,
    "agent": {
        "hidden_sizes": [256, 256],
        "batch_size": 256,
        "samples_per_insert": 256,
        "max_replay_size": 100_000,
        "min_replay_size": 100,
        "num_sgd_steps_per_step": 8,
    },
}


def w1(num_envs: int, **changes) -> dict:
    return {"algorithm": "dqn", "env": "CartPole-v1", "num_envs": num_envs, "agent": _W1 | changes}


class Row(NamedTuple):
    """Our side of a comparison, with 0 actors for one process, against a peer on `peer_workload`."""

    workload: dict
    num_actors: int
    peer: str
    peer_workload: dict
    target: float  # our speed over the peer's


ROWS = {
    "W1, 1 env": Row(w1(1), 0, "sbx", w1(1), 3.0),
    "W1, 16 envs": Row(w1(16), 0, "sbx", w1(16), 1.8),
    "W1, 64 envs": Row(w1(64), 0, "sbx", w1(64), 1.5),
    "W1, local_mp + Reverb, 2 × 32 envs": Row(w1(64), 2, "sbx", w1(64), 1.3),
    "W1, the same, prioritised": Row(w1(64, prioritized=True), 2, "sbx", w1(64), 0.4),
    "W2, one process": Row(_W2, 0, "sbx", _W2, 1.2),
    "W2, APPO, 2 × 32 envs": Row(_W2, 2, "sbx", _W2, 1.7),
    "W4": Row(_W4, 0, "sbx", _W4, 1.3),
}
