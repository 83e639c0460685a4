"""A checkpoint folder: its attempts and steps, their marks, and which may be resumed from. See docs/formats.md."""

import contextlib
import enum
import errno
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from slurmrecover.checkpoint.runtime.io_watchdog import WatchedFolder
from slurmrecover.errors import CheckpointError
from slurmrecover.storage import layout as files
from slurmrecover.storage.layout import DamagedError, Receipt, Record
from slurmrecover.storage.reader import FileShard
from slurmrecover.system.text import warn

DIVERGED = "the run had diverged, with values or losses that were not finite"
_METRIC = "metric.json"
_RANK_FILE = re.compile(r"rank-([0-9]+)\.(.+)")
_INNER_NAME = re.compile(r"step-[0-9]{9}|rank-[0-9]{5}\.receipt\.json")
_FILE_AS_BYTES = 1 << 20  # what looking at one file counts for, as progress
_Record = TypeVar("_Record", bound=Record)


class Snapshot(NamedTuple):
    """Names a step of one attempt, which is one run of the job."""

    attempt: int
    step: int


class Rollback(NamedTuple):
    """Which job has asked for which step or keys, so that it does not go back again at each restart."""

    job: int | None
    request: str


class Seal(files.Parent, frozen=True):
    """Fixes an attempt's ancestry, so that receipts which arrive late for its parent count for nothing."""

    had_files: bool  # false if the job had only ever been saved in memory
    # The parent's ancestry, so that attempts in between can go. None in the first release, which set no marks either.
    earlier: list[Snapshot] | None = None
    rollback: Rollback | None = None


class Metric(Record, frozen=True):
    """What `save(metric=)` said of a step."""

    value: float
    best: str  # "min" or "max"


class Mark(str, enum.Enum):
    """An empty file in a step's folder. It needs no block of a full disk, and cannot be half written."""

    COMPLETE = files.COMPLETE  # so that a file lost later is not taken for one that was never written
    PLANNED = "planned"  # by the user or the schedule
    PINNED = "pinned"
    HOOK_DUE = "hook-due"
    # The ranks' verdict.
    FINITE = "finite"
    TOLERATED = "tolerated"
    DIVERGED = "diverged"


GOOD_MARKS = frozenset((Mark.FINITE, Mark.TOLERATED))


class Condition(enum.Enum):
    """Whether a step on disk can be restored."""

    COMPLETE = "complete"
    DIVERGED = "diverged"  # whole, but resumed from only when asked for by its step
    DAMAGED = "damaged"  # it was complete once
    INCOMPLETE = "incomplete"
    REVOKED = "revoked"

    @property
    def is_whole(self) -> bool:
        return self in (Condition.COMPLETE, Condition.DIVERGED)

    @property
    def is_unfinished(self) -> bool:
        return self in (Condition.INCOMPLETE, Condition.REVOKED)


class StepInfo(NamedTuple):
    """What a listing of one step's folder shows."""

    snapshot: Snapshot
    condition: Condition
    ranks: int
    problem: str = ""
    marks: frozenset[str] = frozenset()
    metric: Metric | None = None

    def with_marks(self, marks: Iterable[str]) -> "StepInfo":
        found = self._replace(marks=self.marks.union(marks))
        if found.condition is Condition.COMPLETE and Mark.DIVERGED in found.marks:
            return found._replace(condition=Condition.DIVERGED, problem=DIVERGED)
        return found


class Folder(WatchedFolder):
    """A job's checkpoint folder. Its methods may hang with the file system, so a job calls them through `run_io`."""

    _warned_of_seal = False

    def note_file(self) -> None:
        self.moved += _FILE_AS_BYTES

    def attempt_path(self, attempt: int) -> Path:
        return self.path / files.attempt_folder(attempt)

    def step_path(self, snapshot: Snapshot) -> Path:
        return self.attempt_path(snapshot.attempt) / files.step_folder(snapshot.step)

    @contextlib.contextmanager
    def opened_attempt(self, attempt: int) -> Iterator[int]:
        descriptor = self.run_io(os.open, self.attempt_path(attempt), os.O_RDONLY | os.O_DIRECTORY)
        yield descriptor  # after an error it stays open: a thread that was left behind may still use it
        os.close(descriptor)

    def latest_attempt(self) -> int:
        latest = max(self.attempts(), default=0)
        if not latest and any(map(_INNER_NAME.fullmatch, self.names(self.path))):
            raise CheckpointError(
                f"{self.path} is inside a checkpoint folder; pass the folder that contains the attempt-* folders."
            )
        return latest

    def snapshots(self) -> list[Snapshot]:
        """Every step's folder, newest first."""
        return [Snapshot(attempt, step) for attempt in self.attempts() for step in self._steps(attempt)]

    def lineage(self, last: Snapshot | None = None) -> list[Snapshot]:
        """The steps that lead up to `last`, or else to the latest attempt's end. Newest first."""
        last = last or Snapshot(self.latest_attempt(), 2**63)
        ends = [last, *self._ancestry(last.attempt)]
        return [Snapshot(attempt, step) for attempt, end in ends for step in self._steps(attempt) if step <= end]

    def _ancestry(self, attempt: int) -> list[Snapshot]:
        """The last step that counts of each attempt that this one descends from."""
        ends: list[Snapshot] = []
        while attempt:
            try:
                seal = self._seal(attempt)
            except DamagedError as error:
                if attempt := max((each for each in self.attempts() if each < attempt), default=0):
                    ends.append(Snapshot(attempt, 2**62))
                    if not self._warned_of_seal:
                        self._warned_of_seal = True
                        warn(f"{error}, so every complete step of the previous attempt is treated as usable")
                continue
            if not (seal and 0 < seal.attempt < attempt):
                break
            ends += [Snapshot(seal.attempt, seal.step), *(seal.earlier or ())]
            attempt = seal.attempt if seal.earlier is None else 0
        return ends

    def checkpoints(self, last: Snapshot | None = None) -> Iterator[StepInfo]:
        return (found for found in map(self.inspect, self.lineage(last)) if found.condition is Condition.COMPLETE)

    def find_step(self, step: int, attempt: int | None = None) -> StepInfo:
        """The whole step with that number. Of several, it prefers a complete one, and then one in the lineage."""
        candidates = dict.fromkeys(each for each in (*self.lineage(), *self.snapshots()) if each.step == step)
        found = sorted(
            (self.inspect(each) for each in candidates if attempt in (None, each.attempt)),
            key=lambda each: list(Condition).index(each.condition),
        )
        if found and found[0].condition.is_whole:
            return found[0]
        steps = sorted({each.snapshot.step for each in map(self.inspect, self.snapshots()) if each.condition.is_whole})
        why = (
            f"Step {step} in {self.path} cannot be used, as {found[0].problem}"
            if found
            else f"{self.path} holds no step {step}" + (f" of attempt {attempt}" if attempt else "")
        )
        named = ", ".join([*["..."] * (len(steps) > 12), *map(str, steps[-12:])])
        raise CheckpointError(f"{why}; choose one of {named}." if steps else f"{why}, nor any other; check the path.")

    def inspect(self, snapshot: Snapshot) -> StepInfo:
        """From one listing and a few records, however many ranks there are."""
        step = self.step_path(snapshot)
        names = set(self.names(step))
        marks: set[str] = {mark for mark in Mark if mark in names}
        if not (seal := self._whole_seal(snapshot.attempt)) or seal.earlier is None:  # it set no marks
            marks |= {Mark.PLANNED, Mark.FINITE}  # for all that we know
        try:
            condition, first, problem = self._condition(snapshot, names)
        except DamagedError as error:
            condition, first, problem = Condition.DAMAGED, None, str(error)
        if first and first.verdict == Mark.DIVERGED:
            marks.add(Mark.DIVERGED)
        metric = None
        with contextlib.suppress(DamagedError):
            metric = self.record(step / _METRIC, Metric) if _METRIC in names else None
        return StepInfo(snapshot, condition, first.ranks if first else 0, problem, metric=metric).with_marks(marks)

    def _condition(self, snapshot: Snapshot, names: set[str]) -> tuple[Condition, Receipt | None, str]:
        step = self.step_path(snapshot)
        by_rank = [(int(found[1]), found[2]) for name in names if (found := _RANK_FILE.fullmatch(name))]
        receipts = {rank for rank, ending in by_rank if ending == "receipt.json"}
        shards = {rank for rank, ending in by_rank if ending in ("safetensors", "planes")}
        if any(ending == "revoked" for _, ending in by_rank):
            return Condition.REVOKED, None, "a GPU fault or a non-finite loss may have corrupted it"
        first = self.receipt(snapshot, min(receipts)) if receipts else None
        ranks = range(first.ranks if first else 1)
        if (absent := next((rank for rank in ranks if rank not in receipts), None)) is not None:
            if Mark.COMPLETE in names:
                return Condition.DAMAGED, first, f"{step / files.receipt_name(absent)} is missing"
            return Condition.INCOMPLETE, first, f"rank {absent} did not finish writing it"
        if (absent := next((rank for rank in ranks if rank not in shards), None)) is not None:
            return Condition.DAMAGED, first, f"the shard of rank {absent} is missing from {step}"
        return Condition.COMPLETE, first, ""

    def receipt(self, snapshot: Snapshot, rank: int) -> Receipt:
        path = self.step_path(snapshot) / files.receipt_name(rank)
        receipt = self.record(path, Receipt)
        if (receipt.rank, receipt.step) != (rank, snapshot.step):
            raise DamagedError(f"{path} is another shard's receipt")
        return receipt

    def open_shard(self, snapshot: Snapshot, rank: int) -> FileShard:
        return FileShard(self.step_path(snapshot), self.receipt(snapshot, rank), self.note_bytes)

    def has_had_checkpoint(self, counting_own: bool) -> bool:
        """Since the last start from nothing: one that an attempt began from, or perhaps one that it completed."""
        for attempt in self.attempts():
            try:
                seal = self._seal(attempt)
            except DamagedError:
                return True
            has_own = counting_own and (self.attempt_path(attempt) / Mark.COMPLETE.value).exists()
            if has_own or (seal and seal.had_files):
                return True
            if not (seal and seal.attempt):
                break
        return False

    def last_rollback(self) -> Rollback | None:
        return seal.rollback if (seal := self._whole_seal(self.latest_attempt())) else None

    def begin_attempt(self, parent: Snapshot | None, rollback: Rollback | None = None, after: int | None = None) -> int:
        """With `after`, it fails if another run has begun the attempt after that one."""
        attempt = (self.latest_attempt() if after is None else after) + 1
        earlier = [each for each in self._ancestry(parent.attempt) if self._steps(each.attempt)] if parent else []
        had_files = parent is not None and any(self.checkpoints(parent))
        seal = Seal(*parent or (0, 0), had_files, earlier, rollback or (parent and self.last_rollback()))
        # Made aside and renamed, since an attempt without its seal counts as damaged.
        (aside := self._aside("new")).mkdir()
        with files.opened_folder(aside) as folder:
            files.prepare_record(folder, files.SEAL, seal)
            files.publish(folder, files.SEAL)
            os.fsync(folder)
        aside.rename(self.attempt_path(attempt))
        with files.opened_folder(self.path) as folder:
            os.fsync(folder)
        self._sweep("new")  # not when pruning: a stuck run does that while its successor is here
        return attempt

    def pin_later_than(self, parent: Snapshot, last_step: int = 2**63) -> list[int]:
        """Before going back to it, so that nothing is lost by that. Returns the steps."""
        stays = {each for each in self.lineage(parent) if each.step <= last_step}
        others = (self.inspect(each) for each in self.lineage() if each not in stays)
        for each in (later := [each.snapshot for each in others if not each.condition.is_unfinished]):
            self.pin(each)
        return sorted({each.step for each in later})

    def check_still_ours(self, attempt: int, descriptor: int) -> None:
        """`descriptor` tells a folder that was removed from one that is out of reach for a while."""
        if not os.fstat(descriptor).st_nlink:
            raise CheckpointError(
                str(self.error(os.strerror(errno.ENOENT), errno.ENOENT))
            )  # no outage, since it cannot pass
        if self.latest_attempt() > attempt:
            raise CheckpointError(f"Another job has begun to write to {self.path}; give each job a folder of its own.")
        self.attempt_path(attempt).stat()

    def mark(self, snapshot: Snapshot, marks: Iterable[str], metric: Metric | None = None) -> None:
        """It may come before the step's first shard. The caller syncs."""
        (step := self.step_path(snapshot)).mkdir(exist_ok=True)
        for mark in marks:
            (step / Mark(mark).value).touch()
        if metric:
            with files.opened_folder(step) as folder:
                files.prepare_record(folder, _METRIC, metric)
                files.publish(folder, _METRIC)

    def revoke(self, snapshot: Snapshot, rank: int) -> None:
        """For a shard that is not written, and that its peer is not to write either."""
        self.mark(snapshot, ())
        (self.step_path(snapshot) / files.revoked_name(rank)).touch()

    def mark_complete(self, snapshot: Snapshot) -> None:
        with contextlib.suppress(OSError):  # on a full disk, pruning matters more
            (self.step_path(snapshot) / Mark.COMPLETE.value).touch()
            (self.attempt_path(snapshot.attempt) / Mark.COMPLETE.value).touch()

    def has_mark(self, snapshot: Snapshot, mark: Mark) -> bool:
        self.note_file()
        return (self.step_path(snapshot) / mark.value).exists()

    def unmark(self, snapshot: Snapshot, mark: Mark) -> None:
        (self.step_path(snapshot) / mark.value).unlink(missing_ok=True)

    def pin(self, snapshot: Snapshot) -> None:
        """It needs no lock. Either `discard` sees the pin, or this finds the step gone."""
        (self.step_path(snapshot) / Mark.PINNED.value).touch()
        self.sync(snapshot)

    def sync(self, snapshot: Snapshot) -> None:
        for path in (self.step_path(snapshot), self.attempt_path(snapshot.attempt)):
            self.note_file()
            with files.opened_folder(path) as folder:
                os.fsync(folder)

    def discard(self, found: StepInfo) -> None:
        """Moves a step aside, so that no half of one is ever seen. `sweep` frees its room."""
        path, aside = self.step_path(found.snapshot), self._aside("old")
        try:
            path.rename(aside)
        except OSError:  # a new name may need room on a full disk
            aside = path
        if Mark.PINNED not in found.marks and (aside / Mark.PINNED.value).exists():  # since we looked
            aside.rename(path)
        elif aside == path:
            self.remove(path)

    def sweep(self, living_attempt: int) -> None:
        for attempt in self.attempts():
            if attempt < living_attempt and not self._steps(attempt):
                with contextlib.suppress(OSError):
                    self.attempt_path(attempt).rename(self._aside("old"))
        self._sweep("old")

    def make_room(self, parent: Snapshot | None) -> None:
        """Removes what dead runs left unfinished, on a disk that is too full for a new attempt to begin."""
        for found in map(self.inspect, self.snapshots()):
            if found.condition.is_unfinished and found.snapshot != parent:
                self.discard(found)
        self._sweep("old")
        self._sweep("new")

    def _aside(self, why: str) -> Path:
        return self.path / f".{why}-{secrets.token_hex(8)}"

    def _sweep(self, why: str) -> None:
        for name in self.names(self.path):
            if re.fullmatch(rf"\.{why}-[0-9a-f]{{16}}", name):
                self.remove(self.path / name)

    def remove(self, path: Path) -> None:
        """What cannot go now, such as a file that is open on NFS, is tried again next time."""
        if path.is_symlink():  # a checkpoint that somebody linked in is not ours to remove
            path.unlink()
            return
        for folder, folders, names in os.walk(path, topdown=False):
            for name in (*names, *folders):
                self.note_file()
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder, name))
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _whole_seal(self, attempt: int) -> Seal | None:
        with contextlib.suppress(DamagedError):
            return self._seal(attempt)
        return None

    def _seal(self, attempt: int) -> Seal | None:
        """The first release wrote none for the first attempt."""
        path = self.attempt_path(attempt) / files.SEAL
        return self.record(path, Seal) if attempt > 1 or path.exists() else None

    def record(self, path: Path, kind: type[_Record]) -> _Record:
        self.note_file()
        try:
            return files.decode_record(path.read_bytes(), kind, path)
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing") from None

    def attempts(self) -> list[int]:
        return files.numbers_in(self.names(self.path), "attempt")

    def _steps(self, attempt: int) -> list[int]:
        return files.numbers_in(self.names(self.attempt_path(attempt)), "step")

    def names(self, folder: Path) -> list[str]:
        self.note_file()
        try:
            return os.listdir(folder)
        except FileNotFoundError:
            return []
