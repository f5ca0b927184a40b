"""The errors that users meet. Their messages name the cause and the fix, and need no traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A config, flag, environment or run folder cannot be used. The command exits with 2."""


class TimestepError(InputError):
    """An environment produced a timestep that is out of order, misshapen or not finite."""


class RunError(RuntimeError):
    """A run started and could not go on. The command exits with 1."""


class NoAnswerError(RunError):
    """Another node did not answer. That node, not the caller, is at fault."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`, or all of them if there are few."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=3)
    if nearest:
        return f"Did you mean {' or '.join(repr(by_lower[match]) for match in nearest)}?"
    if len(by_lower) <= 40:
        return f"Choose from {', '.join(sorted(by_lower.values()))}."
    return "Nothing has a similar name."
