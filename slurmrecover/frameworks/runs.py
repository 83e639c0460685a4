"""Gives each of a script's training runs its own folder, so that a fold or a trial never resumes the one before.

A restarted script makes its runs in the same order, so each finds its folder again.
"""

import contextlib
import functools
import itertools
import os
import uuid
import weakref
from typing import Any, Literal, NamedTuple

from slurmrecover.errors import CheckpointError
from slurmrecover.frameworks.driver import Driver

_End = Literal["finished", "failed"]
_trained_models: weakref.WeakSet[Any] = weakref.WeakSet()
_failed_in: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # a model's folder


class _EndedRuns(NamedTuple):
    """The folders whose runs have ended in one process. It is a file in memory, so spawned workers can add to it."""

    path: str
    name: str

    @property
    def is_reachable(self) -> bool:
        with contextlib.suppress(OSError):
            return self.name in os.readlink(self.path)
        return False

    def add(self, end: _End, folder: str) -> None:
        with open(self.path, "ab") as file:
            file.write(os.fsencode(end + os.path.realpath(folder)) + b"\0")

    def has(self, end: _End, folder: str) -> bool:
        with open(self.path, "rb") as file:
            return os.fsencode(end + os.path.realpath(folder)) in file.read().split(b"\0")


@functools.cache
def _ended_runs_of(pid: int) -> _EndedRuns:
    name = f"slurmrecover-runs-{uuid.uuid4().hex}"
    return _EndedRuns(f"/proc/{os.readlink('/proc/self')}/fd/{os.memfd_create(name)}", name)


class Runs:
    """Chooses the folder of a callback's next run: the first that this process has not finished, or number `run`."""

    def __init__(self, directory: str | os.PathLike[str], run: int | None, options: dict[str, Any]) -> None:
        if run is not None and (type(run) is not int or run < 1):
            raise CheckpointError(f"run={run!r} must be an integer of at least 1.")
        self._directory, self._run, self._options = directory, run, options
        self._ended = _ended_runs_of(os.getpid())

    def next_driver(self, state: dict[str, Any], model: Any) -> Driver:
        if not self._ended.is_reachable:  # the callback was pickled, and sent to another host
            self._ended = _ended_runs_of(os.getpid())
        unfinished = (each for each in itertools.count(1) if not self._ended.has("finished", self._folder(each)))
        number = self._run or next(unfinished)
        folder, options = self._folder(number), self._options
        if not self._run and self._ended.has("failed", folder) and _failed_in.get(model) != folder:
            raise CheckpointError(
                f"Run {number} in {self._directory} has failed in this process, and this is a new model, so it could "
                f"be a retry or a sweep's next trial. To resume the failed run, pass run={number}. "
                "In a sweep, give each trial its own folder."
            )
        if number > 1 and model in _trained_models:  # pretrained weights would undo the earlier run
            options = {key: value for key, value in options.items() if not key.startswith("init_")}

        def note_finish() -> None:
            self._run = None
            self._ended.add("finished", folder)
            _trained_models.add(model)

        def note_failure() -> None:
            self._ended.add("failed", folder)
            _failed_in[model] = folder

        driver = Driver(folder, state, options, note_finish, note_failure)
        if number > 1 and not self._run:
            driver.say(
                f"this is the script's run {number} in {self._directory}; to continue an earlier one, pass run=N."
            )
        return driver

    def _folder(self, number: int) -> str:
        return os.path.join(self._directory, f"run-{number}") if number > 1 else os.fspath(self._directory)
