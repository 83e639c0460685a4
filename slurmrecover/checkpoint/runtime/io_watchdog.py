"""Keeps a folder that hangs or fails from hanging the job.

Work on it runs on a thread that can be left behind, and a watchdog tells a hang from a lot of work. A failure, such as
a full disk, is an outage: most pass, so only one that lasts is an error.
"""

import errno
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from slurmrecover.errors import CheckpointError
from slurmrecover.storage.writer import Writer
from slurmrecover.system.text import say, warn

_MIN_BYTES_A_SECOND = 1 << 20
_SHORTEST_PAUSE, _MAX_PAUSE = 0.1, 10.0
_FIXES = {
    errno.ENOSPC: "free some space there, or choose another folder",
    errno.EDQUOT: "free some space, or ask for a larger quota",
    errno.EROFS: "choose a folder that every node can write",
    errno.EACCES: "choose a folder that the job's user can write",
    errno.ENOENT: "it was removed while in use, so find out what removed it, and give each job a folder of its own",
    errno.EEXIST: "a file has that name, so choose another",
    errno.ENOTDIR: "a file is in the way, so choose another path",
    errno.EFBIG: "raise the job's ulimit -f",
}
_Value = TypeVar("_Value")


class StuckError(CheckpointError):
    """The folder has hung, or is so slow that it might as well have."""


class FolderError(CheckpointError):
    """The folder has refused something. `cause` is for people, and `errno`, if there is one, for us."""

    def __init__(self, message: str, cause: str = "", code: int | None = None) -> None:
        super().__init__(message)
        self.cause, self.errno = cause, code


class WatchedFolder:
    """A path whose file system may hang or fail, and how long the job puts up with that."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.path, self.timeout = path, timeout
        self.moved = 0  # grows with all that is done here; only its pace means anything

    def note_bytes(self, count: int) -> None:
        self.moved += count

    def error(self, cause: str, code: int | None) -> FolderError:
        fix = _FIXES.get(code or 0, "fix that, and run the job again")
        return FolderError(f"Cannot use the checkpoint folder {self.path}: {cause}; {fix}.", cause, code)

    def run_io(self, work: Callable[..., _Value], *arguments: Any) -> _Value:
        """Turns the system's errors, and a hang, into errors that name the folder."""
        return BackgroundIO(self, partial(work, *arguments)).result()

    def warn_of_outage(self, cause: str) -> None:
        warn(f"{self.path} cannot be written ({cause}); trying again for up to {self.timeout:g} s")

    def with_retries(
        self, work: Callable[[], _Value], may_pass: Callable[[int | None], bool] = lambda code: code != errno.ENOENT
    ) -> _Value:
        """Sits out an outage, for what the job cannot go on without."""
        outage = Outage(self.timeout)
        while True:
            began = time.monotonic()
            try:
                value = work()
            except FolderError as error:
                if not may_pass(error.errno):
                    raise
                if not outage.error:
                    self.warn_of_outage(error.cause)
                outage.note_failure(error, began)
                if outage.is_overdue:
                    raise
            else:
                if outage.error:
                    say(f"{self.path} can be written again.")
                return value
            time.sleep(outage.seconds_to_retry)


class IOWatchdog:
    """Raises after two slow halves of the timeout in a row, so that a suspended job is not taken for a hung disk."""

    def __init__(self, folder: WatchedFolder, moved: int = 0) -> None:
        self._folder = folder
        self.restart(moved)

    def restart(self, moved: int) -> None:
        self._moved, self._since, self._was_slow = moved, time.monotonic(), False

    @property
    def seconds_left(self) -> float:
        """Until `check` has something to go by."""
        return max(0.0, self._since + self._folder.timeout / 2 - time.monotonic())

    def check(self, moved: int) -> None:
        if self.seconds_left:
            return
        speed = (moved - self._moved) / (time.monotonic() - self._since)
        if speed < _MIN_BYTES_A_SECOND and self._was_slow:
            symptom = f"is too slow, at {speed / 1e6:.2f} MB/s" if speed else "has hung: no I/O has completed"
            raise StuckError(
                f"The checkpoint folder {self._folder.path} {symptom} for {self._folder.timeout:g} s; "
                "have its file system checked, or raise timeout=."
            )
        self.restart(moved)
        self._was_slow = speed < _MIN_BYTES_A_SECOND


class BackgroundIO(Generic[_Value]):
    """Work on the folder, on a thread that can be left behind. `counter.moved` shows its progress."""

    def __init__(self, folder: WatchedFolder, work: Callable[[], _Value], counter: Writer | None = None) -> None:
        self._folder, self._counter = folder, counter or folder
        self._watchdog = IOWatchdog(folder, self._counter.moved)
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], _Value]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self._error = error

    def is_done(self) -> bool:
        if is_running := self._thread.is_alive():
            self._watchdog.check(self._counter.moved)
        return not is_running

    def result(self) -> _Value:
        while not self.is_done():
            self._thread.join(self._watchdog.seconds_left)
        if isinstance(self._error, OSError):
            raise self._folder.error(self._error.strerror or str(self._error), self._error.errno) from self._error
        if self._error:
            raise self._error
        return self._value


class Outage:
    """A series of failures of the folder: when to try again, and when to give up."""

    def __init__(self, timeout: float) -> None:
        self.error: FolderError | None = None  # the latest, while it lasts
        self._timeout = timeout
        self._since = self._tried_at = self._retry_at = 0.0

    def note_failure(self, error: FolderError, tried_at: float) -> None:
        now = time.monotonic()
        self._since = self._since if self.error else now
        self.error, self._tried_at = error, tried_at
        self._retry_at = now + min(max(_SHORTEST_PAUSE, (now - self._since) / 4), _MAX_PAUSE)

    def end(self) -> None:
        self.error = None

    @property
    def is_overdue(self) -> bool:
        """Whether it had lasted too long when the last try began. A job may hear late of a fault that has passed."""
        return bool(self.error) and self._tried_at - self._since >= self._timeout

    @property
    def seconds_to_retry(self) -> float:
        return max(0.0, self._retry_at - time.monotonic()) if self.error else 0.0
