"""Rank 0's work in the folder while the job runs: it marks the steps, and removes those that retention lets go.

Both are done on threads, so that no step waits for the disk. What fails is tried again.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from slurmrecover.checkpoint.folder import Condition, Folder, Mark, Metric, Snapshot, StepInfo
from slurmrecover.checkpoint.frozen.files import remove_unclaimed
from slurmrecover.checkpoint.retention import policy
from slurmrecover.checkpoint.retention.hook import DurableHook
from slurmrecover.checkpoint.retention.policy import Progress
from slurmrecover.checkpoint.runtime.io_watchdog import BackgroundIO, FolderError, Outage
from slurmrecover.checkpoint.settings import Settings

_SECONDS_BETWEEN_CHECKS = 5.0


class _Label(NamedTuple):
    """What is to be noted in a step's folder."""

    marks: frozenset[str] = frozenset()
    metric: Metric | None = None

    def plus(self, other: "_Label") -> "_Label":
        return _Label(self.marks | other.marks, other.metric or self.metric)

    def minus(self, other: "_Label") -> "_Label":
        return _Label(self.marks - other.marks, None if self.metric == other.metric else self.metric)


class _RetriedTask:
    """Work in the background. It runs again if it was asked for meanwhile, and after a pause if it has failed."""

    def __init__(self, folder: Folder, work: Callable[[], None]) -> None:
        self.outage = Outage(folder.timeout)
        self.began = time.monotonic()
        self._folder, self._work = folder, work
        self._lock = threading.Lock()
        self._is_due = self._is_running = False
        self._io: BackgroundIO[None] | None = None

    def ask(self) -> None:
        with self._lock:
            self._is_due = True
        self.look()

    def look(self) -> None:
        if self._io and self._io.is_done():
            self._take_result()
        if not self.outage.seconds_to_retry:
            self._start_if_due()

    def finish(self) -> None:
        """Tries once more what has failed, without a pause."""
        for _ in range(2):
            self._take_result()
            self._start_if_due()
        self._take_result()

    def _start_if_due(self) -> None:
        with self._lock:
            if not self._is_due or self._is_running:
                return
            self._is_running = True
        self._take_result()
        self.began, self._io = time.monotonic(), BackgroundIO(self._folder, self._run)

    def _run(self) -> None:
        try:
            while self._goes_on():
                self._work()
        except BaseException:
            with self._lock:
                self._is_due, self._is_running = True, False
            raise

    def _goes_on(self) -> bool:
        with self._lock:
            self._is_running, self._is_due = self._is_due, False
            return self._is_running

    def _take_result(self) -> None:
        io, self._io = self._io, None
        try:
            if io:
                io.result()
                self.outage.end()
        except FolderError as error:
            self.outage.note_failure(error, self.began)


class Pruner:
    """Writes the steps' marks, and applies `policy.choose` to the folder."""

    def __init__(self, folder: Folder, attempt: int, settings: Settings, hook: DurableHook | None) -> None:
        self._folder, self._attempt, self._settings, self._hook = folder, attempt, settings, hook
        self._descriptor = folder.run_io(os.open, folder.attempt_path(attempt), os.O_PATH)
        self._lock = threading.Lock()  # so that no step is marked while it is removed
        self._labels: dict[Snapshot, _Label] = {}  # they count even while they cannot be written
        self._written: dict[Snapshot, _Label] = {}
        self._is_marked = threading.Event()
        self._progress: Progress | None = None
        self._pruned: Progress | None = None
        self._pinned: dict[Snapshot, StepInfo] = {}
        self._claimants: list[int] = []  # the attempts whose claims on frozen parameters were last counted
        self._marking, self._pruning = _RetriedTask(folder, self._mark), _RetriedTask(folder, self._prune)

    @property
    def outage(self) -> Outage:
        return self._marking.outage if self._marking.outage.error else self._pruning.outage

    def label(self, step: int, marks: set[Mark], metric: Metric | None = None) -> None:
        snapshot = Snapshot(self._attempt, step)
        before = self._labels.get(snapshot, _Label())
        if self._hook and Mark.PLANNED in marks:
            marks = marks | {Mark.HOOK_DUE}
        if (label := before.plus(_Label(frozenset(marks), metric))) != before:
            self._labels[snapshot] = label
            self._is_marked.clear()
            self._marking.ask()

    def condemn(self, since: int) -> None:
        for snapshot in list(self._labels):
            if snapshot.step >= since:
                self.label(snapshot.step, {Mark.DIVERGED})

    def await_marks(self, seconds: float) -> None:
        """Once they are there they outlive this process, as the snapshot does."""
        self._is_marked.wait(seconds)

    def prune(self, progress: Progress) -> None:
        self._progress = progress
        self._pruning.ask()

    def look(self) -> None:
        """Raises what cannot pass: a folder that has hung, that was removed, or that another job has taken."""
        self._marking.look()
        self._pruning.look()
        if time.monotonic() > self._pruning.began + _SECONDS_BETWEEN_CHECKS:
            self._pruning.ask()

    def sync(self) -> None:
        """Afterwards the marks are durable, or there is an outage."""
        self._marking.finish()
        if not self._marking.outage.error:
            self._pruning.look()

    def finish(self) -> None:
        self._marking.finish()
        self._pruning.finish()

    def close(self) -> None:
        os.close(self._descriptor)

    def _mark(self) -> None:
        self._folder.check_still_ours(self._attempt, self._descriptor)
        folder, due = self._folder, self._unwritten()
        with self._lock:
            for snapshot, label in due.items():
                if snapshot in self._labels:
                    folder.mark(snapshot, *label)
        if due == self._unwritten():
            self._is_marked.set()
        for snapshot, label in due.items():
            try:
                folder.sync(snapshot)
            except FileNotFoundError:
                with self._lock:
                    if snapshot in self._labels:
                        raise
                continue  # it has been pruned meanwhile
            self._written[snapshot] = self._written.get(snapshot, _Label()).plus(label)
            if self._hook and Mark.HOOK_DUE in label.marks:
                self._hook.add(snapshot)

    def _unwritten(self) -> dict[Snapshot, _Label]:
        due = {each: label.minus(self._written.get(each, _Label())) for each, label in list(self._labels.items())}
        return {each: label for each, label in due.items() if label != _Label()}

    def _prune(self) -> None:
        folder, settings, progress = self._folder, self._settings, self._progress
        self._folder.check_still_ours(self._attempt, self._descriptor)
        if progress is None or progress is self._pruned:
            return
        unwritten = self._unwritten()
        steps = [self._inspect(each, at, unwritten.get(each, _Label())) for at, each in enumerate(folder.snapshots())]
        lineage = set(folder.lineage())
        kept = policy.choose(steps, lineage, progress, settings.keep, settings.keep_best)
        complete = [each for each in steps if each.condition is Condition.COMPLETE and each.snapshot in lineage]
        folder.check_still_ours(self._attempt, self._descriptor)  # this node may have been cut off meanwhile
        if self._hook:
            for each in reversed(complete):
                if Mark.HOOK_DUE in unwritten.get(each.snapshot, _Label()).marks:
                    kept.add(each.snapshot)  # `_mark` will queue it
                elif Mark.HOOK_DUE in each.marks:
                    self._hook.add(each.snapshot)
            kept |= self._hook.due & {each.snapshot for each in complete}
        for each in complete:
            if each.snapshot in kept and Mark.COMPLETE not in each.marks:
                folder.mark_complete(each.snapshot)
        with self._lock:
            for each in steps:
                if each.snapshot not in kept:
                    folder.discard(each)
                    self._labels.pop(each.snapshot, None)
                    self._written.pop(each.snapshot, None)
        folder.sweep(self._attempt)
        if progress.latest.step >= 0 and (attempts := folder.attempts()) != self._claimants:
            remove_unclaimed(folder, self._attempt)
            self._claimants = attempts
        self._pruned = progress

    def _inspect(self, snapshot: Snapshot, place: int, label: _Label) -> StepInfo:
        """Old pinned steps can be hundreds, each with two files a rank, so they are listed only once."""
        folder = self._folder
        if not (found := self._pinned.pop(snapshot, None)) or not folder.has_mark(snapshot, Mark.PINNED):
            found = folder.inspect(snapshot)
        if place > 2 * self._settings.keep and found.marks >= {Mark.PINNED, Mark.COMPLETE}:
            self._pinned[snapshot] = found
        return found.with_marks(label.marks)._replace(metric=label.metric or found.metric)
