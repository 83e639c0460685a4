"""Calls the job's `on_durable` for each checkpoint, on rank 0, on a thread, and one at a time.

A step carries a mark until its call has returned, so a later run makes the calls that a crash has cut off.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from slurmrecover.checkpoint.folder import GOOD_MARKS, Condition, Folder, Mark, Snapshot, StepInfo
from slurmrecover.checkpoint.frozen.files import link_into_step
from slurmrecover.checkpoint.save.nan_guard import judge_shard
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.slot import Verdict
from slurmrecover.system.text import warn

_SHORTEST_PAUSE, _MAX_PAUSE = 0.02, 5.0
_MAX_BACKLOG = 10
_SECONDS_BETWEEN_CALLS = 1.0


class DurableHook:
    """The queue of steps for which `on_durable` is due, and the thread that calls it."""

    def __init__(self, folder: Folder, call: Callable[[int, Path], object]) -> None:
        self._folder, self._call = folder, call
        self._lock = threading.Lock()
        self._due: set[Snapshot] = set()
        self._seen: set[Snapshot] = set()
        self._doubtful: set[Snapshot] = set()
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None
        self._give_up_at = math.inf  # on steps that are still not complete
        self._busy_until = 0.0

    @property
    def due(self) -> set[Snapshot]:
        """The steps that still wait for their call, which retention keeps."""
        with self._lock:
            return set(self._due)

    @property
    def is_behind(self) -> bool:
        return len(self._due) >= _MAX_BACKLOG

    def await_room(self) -> None:
        """Only while calls are being made. Steps that are still incomplete may need the job to go on."""
        while self.is_behind and time.monotonic() < self._busy_until:
            time.sleep(_SHORTEST_PAUSE)

    def add(self, snapshot: Snapshot) -> None:
        with self._lock:
            if snapshot in self._seen:
                return
            self._seen.add(snapshot)
            self._due.add(snapshot)
            self._woken.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="slurmrecover-on-durable", daemon=True)
                self._thread.start()

    def add_left_over(self) -> None:
        """The calls that an earlier run did not finish."""
        folder = self._folder

        def find() -> list[StepInfo]:
            due = (each for each in folder.lineage()[::-1] if each not in self._seen)
            return [folder.inspect(each) for each in due if folder.has_mark(each, Mark.HOOK_DUE)]

        with contextlib.suppress(CheckpointError):
            for found in folder.run_io(find):
                if found.condition.is_whole:
                    self.add(found.snapshot)

    def finish(self) -> None:
        """Returns when every call has. Other ranks may still be writing, so their steps are given the timeout."""
        self._give_up_at = time.monotonic() + self._folder.timeout
        self._woken.set()
        if thread := self._thread:
            thread.join()
        self._give_up_at = math.inf

    def _serve(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            with self._lock:
                if not (due := sorted(self._due)):
                    self._thread = None
                    return
                self._woken.clear()
            for snapshot in due:
                is_late = time.monotonic() > self._give_up_at
                if self._try(snapshot) or is_late:
                    with self._lock:
                        self._due.remove(snapshot)
            if self._due:
                pause = _SHORTEST_PAUSE if self._woken.wait(pause) else min(1.5 * pause, _MAX_PAUSE)

    def _try(self, snapshot: Snapshot) -> bool:
        """Returns False if the step may yet become durable."""
        folder = self._folder
        try:
            is_good = folder.run_io(self._is_good, snapshot)
        except CheckpointError:  # the job hears of the folder's faults from its own writes
            return False
        if is_good:
            self._busy_until = math.inf
            try:
                self._call(snapshot.step, folder.step_path(snapshot))
            except BaseException as error:  # a command's main() ends with SystemExit
                warn(f"on_durable failed for step {snapshot.step} with {error!r}; the next run tries again")
            else:
                with contextlib.suppress(OSError):
                    folder.unmark(snapshot, Mark.HOOK_DUE)
            self._busy_until = time.monotonic() + _SECONDS_BETWEEN_CALLS
        return is_good is not None

    def _is_good(self, snapshot: Snapshot) -> bool | None:
        """None until that is known. The receipts tell it, so the job need not call us again."""
        folder = self._folder
        found = folder.inspect(snapshot)
        if Mark.HOOK_DUE not in found.marks or found.condition not in (Condition.COMPLETE, Condition.INCOMPLETE):
            return False
        if found.condition is Condition.INCOMPLETE:
            return None
        if not found.marks & GOOD_MARKS:
            verdicts = [folder.receipt(snapshot, rank).verdict for rank in range(found.ranks)]
            if Mark.DIVERGED in verdicts:
                return False
            unjudged = [rank for rank, verdict in enumerate(verdicts) if verdict is None]
            if unjudged and self._give_up_at == math.inf and not self._reads_as_good(snapshot, unjudged):
                return None
        link_into_step(folder, snapshot)
        folder.sync(snapshot)  # a keeper does so only after its receipt can be seen
        return True

    def _reads_as_good(self, snapshot: Snapshot, ranks: list[int]) -> bool:
        """A write can end before its rank's verdict. This reading is stricter, so a step that fails awaits its mark."""
        if snapshot in self._doubtful:
            return False
        findings = (judge_shard(self._folder, snapshot, self._folder.open_shard(snapshot, rank)) for rank in ranks)
        if any(each.verdict in (Verdict.DIVERGED, Verdict.UNKNOWN) for each in findings):
            self._doubtful.add(snapshot)
        return snapshot not in self._doubtful
