"""Chooses what runs the nodes, and what holds replay."""

import importlib.util

from rltoolkit._errors import InputError
from rltoolkit.experiments._config import Settings
from rltoolkit.experiments._plan import LOCAL


def choose_replay(settings: Settings, launcher: str, on_cluster: bool) -> str:
    installed = importlib.util.find_spec("reverb") is not None
    if settings.replay == "reverb" and not installed:
        raise InputError("Reverb is not installed: it needs Python 3.10 on Linux x86-64. Use --replay=embedded.")
    return settings.replay or ("reverb" if installed and launcher != LOCAL else "embedded")
