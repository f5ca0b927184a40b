import importlib.util
import resource

from rltoolkit.analysis import doctor


def test_it_names_what_works_what_is_broken_and_each_fix(command, monkeypatch):
    monkeypatch.setitem(doctor._PROBES, "ray", "raise ImportError('libray.so is missing')")
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (20, 20))
    code, shown = command("doctor")
    assert code == 1
    assert "ok one process rltoolkit train dqn" in shown
    assert "FAULT Ray ray does not work: ImportError: libray.so is missing. `make clean setup`" in shown
    assert ("ok Launchpad" if importlib.util.find_spec("launchpad") else "launchpad is not installed") in shown
    assert "`ulimit -u" in shown
    assert "`ulimit -n" in shown
