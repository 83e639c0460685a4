"""Gives each of a script's training runs its own folder, so that a fold or a trial never resumes the one before.

A restarted script makes its runs in the same order, so each finds its folder again.
"""

import contextlib
import functools
import itertools
import os
import uuid
import weakref
from typing import Any, NamedTuple

from slurmrecover.errors import CheckpointError
from slurmrecover.frameworks.driver import Driver

_trained_models: weakref.WeakSet[Any] = weakref.WeakSet()


class _FinishedRuns(NamedTuple):
    """The folders whose runs one process has finished. It is a file in memory, so spawned workers can add to it."""

    path: str
    name: str

    @property
    def is_reachable(self) -> bool:
        with contextlib.suppress(OSError):
            return self.name in os.readlink(self.path)
        return False

    def add(self, folder: str) -> None:
        with open(self.path, "ab") as file:
            file.write(os.fsencode(os.path.realpath(folder)) + b"\0")

    def has(self, folder: str) -> bool:
        with open(self.path, "rb") as file:
            return os.fsencode(os.path.realpath(folder)) in file.read().split(b"\0")


@functools.cache
def _finished_runs_of(pid: int) -> _FinishedRuns:
    name = f"slurmrecover-runs-{uuid.uuid4().hex}"
    return _FinishedRuns(f"/proc/{os.readlink('/proc/self')}/fd/{os.memfd_create(name)}", name)


class Runs:
    """Chooses the folder of a callback's next run: the first that this process has not finished, or number `run`."""

    def __init__(self, directory: str | os.PathLike[str], run: int | None, options: dict[str, Any]) -> None:
        if run is not None and (type(run) is not int or run < 1):
            raise CheckpointError(f"run={run!r} must be an integer of at least 1.")
        self._directory, self._run, self._options = directory, run, options
        self._finished = _finished_runs_of(os.getpid())

    def next_driver(self, state: dict[str, Any], model: Any) -> Driver:
        if not self._finished.is_reachable:  # the callback was pickled, and sent to another host
            self._finished = _finished_runs_of(os.getpid())
        number = self._run or next(each for each in itertools.count(1) if not self._finished.has(self._folder(each)))
        folder, options = self._folder(number), self._options
        if number > 1 and model in _trained_models:  # pretrained weights would undo the earlier run
            options = {key: value for key, value in options.items() if not key.startswith("init_")}

        def note_finish() -> None:
            self._run = None
            self._finished.add(folder)
            _trained_models.add(model)

        driver = Driver(folder, state, options, note_finish)
        if number > 1 and not self._run:
            driver.say(
                f"this is the script's run {number} in {self._directory}; to continue an earlier one, pass run=N."
            )
        return driver

    def _folder(self, number: int) -> str:
        return os.path.join(self._directory, f"run-{number}") if number > 1 else os.fspath(self._directory)
