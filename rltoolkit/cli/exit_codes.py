"""Exit codes: 0 finished, 1 failed, 2 bad input, and 128 plus the signal when interrupted."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from rltoolkit.errors import InputError, RunError
from rltoolkit.system import streams


@contextlib.contextmanager
def exit_codes() -> Iterator[None]:
    """Our own errors end the process with their message alone. Any other keeps its traceback.

    Output that nobody can read is dropped, and changes no exit code.
    """
    with streams.guard():
        try:
            yield
        except (InputError, RunError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
