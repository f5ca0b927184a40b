"""The loggers of one run: the built-in ones by name, and the user's own."""

import contextlib
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rltoolkit import _extras
from rltoolkit._errors import InputError, suggest
from rltoolkit.monitoring._tensorboard import TensorBoard
from rltoolkit.monitoring._wandb import WeightsAndBiases
from rltoolkit.monitoring._writers import Csv, Logger

_OUTPUT_OF = {"tensorboard": "tensorboard", "csv": "metrics.csv", "wandb": "wandb"}
OUTPUTS = tuple(_OUTPUT_OF.values())  # the files and folders that they write in a run folder

Line = Mapping[str, float]


def check(names: Iterable[str]) -> None:
    """Refuses a logger that is unknown or not installed."""
    for name in names:
        if name not in _OUTPUT_OF:
            raise InputError(f"There is no logger named {name!r}. {suggest(name, _OUTPUT_OF)}")
        if name == "wandb":
            _extras.require("wandb", "Logging to Weights & Biases")


class Loggers:
    """Passes each line to every logger. One that fails is dropped with a notice: metrics.jsonl has every line.

    The built-in ones start afresh from `earlier_lines()`, so they forget the steps that a resumed run takes again.
    """

    def __init__(
        self,
        workdir: pathlib.Path,
        record: Mapping[str, Any],
        names: Sequence[str],
        factories: Sequence[Callable[[pathlib.Path], Logger]],
        earlier_lines: Callable[[], Iterable[Line]],
        notify: Callable[[str], None],
    ) -> None:
        check(names)
        self._notify = notify
        self._loggers: list[Logger] = []
        earlier = list(earlier_lines()) if names else []
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            for name in dict.fromkeys(names):
                try:
                    self._loggers.append(_built_in(name, workdir, record, earlier))
                except OSError as error:
                    notify(f"The {name} logger could not start, and the run goes on without it: {error}")
            for line in earlier:
                self.write(line)
            for factory in factories:
                self._loggers.append(_checked(factory(workdir)))
            on_error.pop_all()

    def write(self, line: Line) -> None:
        numbers = {key: value for key, value in line.items() if value is not None}
        for logger in list(self._loggers):
            with self._dropping_on_error(logger):
                logger.write(dict(numbers))

    def close(self) -> None:
        while self._loggers:
            logger = self._loggers.pop()
            try:
                logger.close()
            except Exception as error:
                self._notify(f"The logger {type(logger).__name__} failed to close: {error!r}")

    @contextlib.contextmanager
    def _dropping_on_error(self, logger: Logger) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notify(f"The logger {type(logger).__name__} failed, and the run goes on without it: {error!r}")
            self._loggers = [other for other in self._loggers if other is not logger]
            with contextlib.suppress(Exception):
                logger.close()


def _built_in(name: str, workdir: pathlib.Path, record: Mapping[str, Any], earlier: Sequence[Line]) -> Logger:
    if name == "tensorboard":
        return TensorBoard(workdir / _OUTPUT_OF[name], earlier[-1].get("seconds", 0.0) if earlier else 0.0)
    return Csv(workdir / _OUTPUT_OF[name]) if name == "csv" else WeightsAndBiases(workdir, record)


def _checked(logger: Any) -> Logger:
    if isinstance(logger, type) or not isinstance(logger, Logger):
        raise InputError(
            f"A logger factory returned {logger!r:.80}. It must return an object with write(line) and close()."
        )
    return logger
