"""What the Ray launcher works out, and refuses, before any Ray starts."""

import importlib
import importlib.util
import os
import socket
import sys

import pytest

from rltoolkit import InputError, experiments
from rltoolkit.launch import _placement, _shipping
from rltoolkit.launch._graph import Needs, NodeSpec
from tests import toy

HOSTS = {"home": {"CPU": 2, "memory": 8e9}, "big": {"CPU": 4, "GPU": 1, "memory": 16e9}}


def nodes(*needs):
    return [NodeSpec(f"node_{i}", "node", dict, (), needs=each) for i, each in enumerate(needs)]


def test_a_graph_that_just_fits_is_accepted():
    small, large = [Needs(cpus=0.5)] * 4, Needs(cpus=3, accelerators=1, memory=16 * 10**9)
    _placement.check(nodes(*small, large, Needs(cpus=1, beside_launcher=True)), HOSTS, "home")
    with pytest.raises(InputError, match=r"0\.5 CPUs left for node_4\nIt needs .*6\.5 CPUs.* has .*6 CPUs"):
        _placement.check(nodes(*small, small[0], large, Needs(cpus=1, beside_launcher=True)), HOSTS, "home")


@pytest.mark.parametrize(
    ("needs", "missing"),
    [
        ([Needs(cpus=1)] * 11, "1 CPU left for node_6, node_7, node_8 and 2 more"),
        ([Needs(cpus=1, accelerators=1)] * 2, "1 GPU left for node_1"),
        ([Needs(cpus=1, memory=20 * 10**9)], "20.0 GB of memory left for node_0"),
        ([Needs(cpus=3, beside_launcher=True)], "3 CPUs left for node_0"),
    ],
)
def test_a_graph_that_does_not_fit_is_refused_with_what_is_missing(needs, missing):
    with pytest.raises(InputError, match=f"no host has {missing}"):
        _placement.check(nodes(*needs), HOSTS, "home")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"launcher": "rey"}, "Did you mean 'ray'"),
        ({"launcher": "launchpad", "ray_address": "auto"}, "Launchpad cannot join a Ray cluster"),
        ({"launcher": "ray", "lp_launch_type": "local_mt"}, "cannot be local_mt"),
        ({"ray_address": "ray://127.0.0.1:10001"}, "must be HOST:PORT"),
        ({"ray_address": "127.0.0.1"}, "must be HOST:PORT"),
    ],
)
def test_bad_launch_options_are_refused(tmp_path, keywords, message):
    with pytest.raises(InputError, match=message):
        experiments.run_distributed(toy.config(tmp_path / "run"), **keywords)
    assert not (tmp_path / "run").exists()


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path):
    with socket.socket() as unused, pytest.raises(InputError, match=r"No Ray cluster answers at.*ray start"):
        unused.bind(("127.0.0.1", 0))
        experiments.run_distributed(toy.config(tmp_path), ray_address=f"127.0.0.1:{unused.getsockname()[1]}")


def test_without_ray_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"Ray is not installed.*\[ray\]"):
        experiments.run_distributed(toy.config(tmp_path), launcher="ray")


def test_only_the_users_own_code_is_shipped(tmp_path, monkeypatch):
    sent = ["my_script.py", "my_neighbour.py", "my_world/__init__.py", "my_world/maps/one.xml", "my_world/simulator"]
    kept = ["notes.txt", "my_world/.secret", "my_world/run/.lock", "my_world/run/log", "my_giant/__init__.py"]
    for name in sent + kept:
        (tmp_path / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "here" / name).touch(0o755 if name.endswith("simulator") else 0o644)
    (tmp_path / "here/my_world/loop").symlink_to(tmp_path / "here/my_world")
    with open(tmp_path / "here/my_giant/data", "wb") as data:
        data.truncate(_shipping.MAX_BYTES + 1)
    monkeypatch.syspath_prepend(tmp_path / "here")
    for name in ("my_script", "my_world", "my_giant"):
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(importlib.util.find_spec(name)))

    notices = []
    _shipping.unpack(_shipping.pack(notices.append), tmp_path / "there")
    arrived = {str(path.relative_to(tmp_path / "there")) for path in tmp_path.glob("there/**/*") if path.is_file()}
    assert {name for name in arrived if name.startswith(("my_", "notes"))} == set(sent)
    assert not {name.partition("/")[0] for name in arrived} & {"rltoolkit", "numpy", "json", "os.py"}
    assert os.access(tmp_path / "there/my_world/simulator", os.X_OK)
    assert any("my_giant is over 100 MB" in notice for notice in notices)


@pytest.mark.launchpad
def test_two_learners_cannot_be_threads(tmp_path):
    with pytest.raises(InputError, match="num_learners cannot be above 1 under local_mt"):
        experiments.run_distributed(toy.config(tmp_path, num_learners=2), lp_launch_type="local_mt")
