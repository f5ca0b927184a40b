"""The manual's samples run, its links lead somewhere, and it lists the public API."""

import importlib
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[1]
RUNNING = (ROOT / "docs" / "running.md").read_text()


def test_the_samples_on_running_experiments_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for sample in re.findall(r"```python\n(.*?)```", RUNNING, re.DOTALL):
        exec(sample, names)
    assert names["result"].status == "finished"
    assert names["policy"](names["observation"]) in (0, 1)


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert len(links) > 10
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_listed_api_is_the_public_one():
    listed = {
        module: re.findall(r"`(\w+)`", names)
        for module, names in re.findall(r"^\| `(rltoolkit[\w.]*)` \| (.*) \|$", RUNNING, re.MULTILINE)
    }
    public = {}
    for path in (ROOT / "rltoolkit").rglob("*.py"):
        parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
        if not any(part.startswith("_") for part in parts):
            module = importlib.import_module(".".join(parts))
            assert all(hasattr(module, name) for name in module.__all__)
            public[module.__name__] = module.__all__
    assert listed == {module: names for module, names in public.items() if names}
