import contextlib

import pytest

from tests.replay.backends import Opened


@pytest.fixture
def open_table():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(Opened(*args, **options)))
