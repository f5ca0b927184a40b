import importlib.util
import os

import hypothesis
import pytest

from benchmarks import cluster_hosts
from tests.commands import command, launches

__all__ = ["command", "launches"]  # fixtures for every test

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")
os.environ.setdefault("PJRT_NPROC", "1")  # the networks are tiny, and the tests run side by side

# These run on the newest Python too, like the tests that are marked `newest` one by one.
NEWEST = (
    "tests/agents/test_spaces.py::test_an_agent_trains_evaluates_and_loads",
    "tests/cli/test_train.py",
    "tests/environments/test_spaces.py",
    "tests/run_folder/test_resume.py",
    "tests/replay/test_embedded.py",
    "tests/test_package.py::test_one_process",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(NEWEST):
            item.add_marker("newest")


def pytest_runtest_setup(item):
    if item.get_closest_marker("launchpad") and importlib.util.find_spec("launchpad") is None:
        pytest.skip("Launchpad and Reverb need Python 3.10")
    if item.get_closest_marker("ray") and not cluster_hosts.can_isolate():
        pytest.skip("Ray runs only inside a network namespace, which cannot be made here")
