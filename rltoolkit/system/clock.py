"""The clock for deadlines. It stands still while this process is suspended, so that a pause is never a hang."""

import concurrent.futures
import time
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")

SLICE = 0.25  # the most seconds that a wait should last before it reads the clock again
_LONGEST_GAP = 1.0
_reading = time.monotonic(), 0.0  # the system's time at the last reading, and ours


def now() -> float:
    """Seconds awake. Whoever waits reads it often, so a long gap between two readings was a suspension."""
    global _reading
    (then, awake), present = _reading, time.monotonic()
    awake += present - then if present - then <= _LONGEST_GAP else SLICE
    _reading = present, awake
    return awake


def slices(timeout: float) -> Iterator[float]:
    """How long to wait in each round of a loop. Raises TimeoutError when the time is up."""
    deadline = now() + timeout
    while (left := deadline - now()) > 0:
        yield min(left, SLICE)
    raise TimeoutError


def result(future: concurrent.futures.Future[T], timeout: float) -> T:
    """`future.result(timeout)` on this clock. It raises the built-in TimeoutError."""
    for seconds in slices(timeout):
        if concurrent.futures.wait([future], seconds).done:
            break
    return future.result()
