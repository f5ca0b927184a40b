import importlib
import sys

import pytest


@pytest.fixture
def rlax():
    """The library that the losses are checked against. The development environment must have it."""
    if sys.version_info >= (3, 11):  # which is tested with only the `test` extra installed
        return pytest.importorskip("rlax")
    return importlib.import_module("rlax")
