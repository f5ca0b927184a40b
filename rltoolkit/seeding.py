"""Derives every random stream of a run from the run's one seed."""

import zlib

import numpy as np


def seeds(run_seed: int, purpose: str, repetition: int, count: int) -> list[int]:
    """Independent seeds of 31 bits, which is what simulators accept. Runs with neighbouring seeds share none.

    Args:
        run_seed: The run's `seed` setting.
        purpose: Who needs them, such as `actor_0`.
        repetition: How often it has needed them before, so that a restarted node does not repeat its episodes.
        count: How many to return.
    """
    sequence = np.random.SeedSequence(run_seed, spawn_key=(zlib.crc32(purpose.encode()), repetition))
    return (sequence.generate_state(count) % (2**31 - 2**16)).tolist()  # a vector env adds each slot's index
