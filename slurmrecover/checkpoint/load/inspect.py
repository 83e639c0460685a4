"""What `slurmrecover checkpoint` does to a folder from outside the job: list, verify, pin and roll back."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from slurmrecover.checkpoint.folder import Condition, Folder, Mark, Snapshot
from slurmrecover.checkpoint.frozen import files as frozen_files
from slurmrecover.checkpoint.retention.policy import best_first
from slurmrecover.checkpoint.runtime.lock import is_locked, lock_folder, unlock
from slurmrecover.checkpoint.save.nan_guard import judge_shard
from slurmrecover.checkpoint.settings import Settings
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.layout import DamagedError
from slurmrecover.storage.slot import Verdict


class ListedStep(Struct):
    """One step, as `checkpoint list --json` prints it."""

    attempt: int
    step: int
    ranks: int
    size: int  # on disk
    written_at: float
    condition: Condition
    problem: str
    abandoned: bool  # a later run began from before it
    path: str
    planned: bool  # by the user or the schedule, and not a flush
    pinned: bool
    metric: float | None
    best: bool

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.attempt, self.step)

    @property
    def is_usable(self) -> bool:
        return self.condition is Condition.COMPLETE and not self.abandoned


def open_folder(path: Path) -> Folder:
    folder = Folder(path, Settings.timeout)
    if not folder.run_io(path.is_dir):
        raise CheckpointError(f"{path} is not a folder; pass the one that the job gave to Checkpointer.")
    return folder


def survey(folder: Folder, step: int | None = None) -> list[ListedStep]:
    """Newest first."""
    lineage, steps = folder.run_io(lambda: (set(folder.lineage()), [*map(folder.inspect, folder.snapshots())]))
    best = best_first(each for each in steps if each.snapshot in lineage and each.condition is Condition.COMPLETE)[:1]
    return [
        ListedStep(
            *each.snapshot,
            each.ranks,
            *folder.run_io(_size_and_time, folder, folder.step_path(each.snapshot)),
            each.condition,
            each.problem,
            abandoned=each.snapshot not in lineage,
            path=str(folder.step_path(each.snapshot)),
            planned=Mark.PLANNED in each.marks,
            pinned=Mark.PINNED in each.marks,
            metric=each.metric.value if each.metric else None,
            best=each in best,
        )
        for each in steps
        if step in (None, each.snapshot.step)
    ]


def verified(folder: Folder, listed: ListedStep, advance: Callable[[int], object], known: set[Path]) -> ListedStep:
    """Reads every byte of a complete checkpoint. `known` gathers the files of frozen parameters that are whole."""

    def verify(rank: int) -> None:
        (shard := folder.open_shard(listed.snapshot, rank)).verify(advance)
        frozen = shard.header.notes.frozen
        if frozen and (path := frozen_files.find(folder, listed.snapshot, frozen.name)) not in known:
            frozen_files.open_file(folder, path).verify(lambda _: None)
            known.add(path)

    problems = []
    for rank in range(listed.ranks if listed.condition.is_whole else 0):
        try:
            folder.run_io(verify, rank)
        except DamagedError as error:
            problems.append(str(error))
    if not problems:
        return judged(folder, listed)
    more = f", and {len(problems) - 1} more are damaged" if problems[1:] else ""
    return replace(listed, condition=Condition.DAMAGED, problem=problems[0] + more)


def judged(folder: Folder, listed: ListedStep) -> ListedStep:
    """Judges a step as a restore would. Of one flushed after a crash, a listing knows only rank 0's verdict."""
    shards = (folder.open_shard(listed.snapshot, rank) for rank in range(listed.ranks))
    findings = (judge_shard(folder, listed.snapshot, shard) for shard in shards)
    problems = (each.text for each in findings if each.verdict is Verdict.DIVERGED)
    if listed.condition is Condition.COMPLETE and (found := folder.run_io(lambda: next(problems, ""))):
        return replace(listed, condition=Condition.DIVERGED, problem=found)
    return listed


def newest_usable(directory: Path, listed: Iterable[ListedStep], step: int | None) -> ListedStep:
    """A step that is asked for by its number may also be one that was abandoned, or that had diverged."""
    others = []
    for each in listed:
        if each.is_usable:
            return each
        others += [each] if step is not None and each.condition.is_whole else []
    if others:
        return others[0]
    what = "no usable checkpoint" if step is None else f"no usable step {step}"
    raise CheckpointError(f"{directory} holds {what}; `slurmrecover checkpoint list` shows what is there.")


def choose(folder: Folder, listed: list[ListedStep], step: int | None) -> ListedStep:
    """The step to take weights from. Unlike a restore, it does not fall back to one before a damaged step."""
    chosen = newest_usable(folder.path, (judged(folder, each) for each in listed), step)
    for newer in (each for each in listed if each.snapshot > chosen.snapshot):
        if newer.condition is Condition.DAMAGED and not newer.abandoned:
            raise DamagedError(newer.problem)
    return chosen


def _size_and_time(folder: Folder, step: Path) -> tuple[int, float]:
    size, written_at = 0, 0.0
    with contextlib.suppress(FileNotFoundError), os.scandir(step) as entries:  # a live job may be pruning
        for entry in entries:
            folder.note_file()
            if entry.name.startswith("rank-"):
                size, written_at = size + entry.stat().st_size, max(written_at, entry.stat().st_mtime)
    return size, written_at


def pin(folder: Folder, step: int, attempt: int | None) -> None:
    try:
        folder.pin(folder.find_step(step, attempt).snapshot)
    except FileNotFoundError:
        raise CheckpointError(f"The job has just removed step {step}; pin a later one.") from None


def unpin(folder: Folder, step: int, attempt: int | None) -> None:
    named = (each for each in folder.snapshots() if each.step == step and attempt in (None, each.attempt))
    pinned = [each for each in named if folder.has_mark(each, Mark.PINNED)]
    if not pinned:
        raise CheckpointError(f"{folder.path} has no pinned step {step}; `slurmrecover checkpoint list` shows those.")
    if pinned[1:]:
        attempts = " and ".join(str(each.attempt) for each in pinned)
        raise CheckpointError(f"Attempts {attempts} each have a pinned step {step}; choose one with --attempt.")
    folder.unmark(pinned[0], Mark.PINNED)


def roll_back(folder: Folder, step: int, attempt: int | None) -> list[int]:
    """Begins an attempt that descends from that step. Returns the later ones, which it has pinned."""

    folder.find_step(step, attempt)  # before the lock leaves a file in what may be the wrong folder
    if is_locked(folder.path):
        raise CheckpointError(f"A job is writing to {folder.path}; end it first, and submit it again afterwards.")
    lock = lock_folder(folder.path)
    try:
        target = folder.find_step(step, attempt).snapshot
        listed = next(judged(folder, each) for each in survey(folder, step) if each.snapshot == target)
        if listed.condition is Condition.DIVERGED:
            raise CheckpointError(
                f"Step {step} cannot be resumed from, as {listed.problem}; choose an earlier one. If such "
                f"values are right, pass allow_nan=[KEY] to Checkpointer, and call restore(step={step})."
            )
        later = folder.pin_later_than(target)
        folder.begin_attempt(target)
        return later
    finally:
        unlock(lock)
