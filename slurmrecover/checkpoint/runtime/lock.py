"""A job's right to write to its folder, and what its next attempt descends from.

The lock keeps a second job out. It ends with its process, so a crash leaves none behind.
"""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from slurmrecover.checkpoint.folder import Folder, Mark, Rollback, Snapshot
from slurmrecover.checkpoint.runtime.collectives import Ranks
from slurmrecover.errors import CheckpointError
from slurmrecover.protocol import client
from slurmrecover.storage.layout import opened_folder
from slurmrecover.system.children import close_in_children
from slurmrecover.system.text import printable, say, warn

_NAME = ".lock"
_SECONDS_FOR_A_HOLDER_TO_DIE = 3.0
_SECONDS_FOR_SLURM_TO_END_A_TWIN = 60.0
# For a folder that has never worked, any other error more likely means that it is the wrong one.
_MAY_PASS = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ESHUTDOWN, errno.ENOTCONN}
_Value = TypeVar("_Value")


class _LockHolder(Struct):
    """The process that holds the lock, as it has written itself into the lock's file."""

    host: str = ""
    pid: int = 0
    job: int | None = None
    run: int = 0
    launch: int = 0
    nodes: int = 0  # a checksum of the job's node list
    since: float = 0.0  # when it took the lock

    @classmethod
    def this_process(cls) -> "_LockHolder":
        run, launch = map(client.launch_count, ("SLURM_RESTART_COUNT", "SLURMRECOVER_LAUNCH"))
        nodes = zlib.crc32(os.environb.get(b"SLURM_JOB_NODELIST", b""))
        return cls(socket.gethostname(), os.getpid(), client.current_job(), run, launch, nodes, time.time())

    def is_our_earlier_run(self) -> bool:
        """On a dead host, or stuck in a GPU's driver. It must not hold up its own restart."""
        return self._precedes(self.this_process())

    def is_our_later_run(self) -> bool:
        """It has taken our place while this node was cut off. The time tells it from an old job with our number."""
        return self.this_process()._precedes(self) and self.since > _process_start()

    def _precedes(self, other: "_LockHolder") -> bool:
        is_same_job = self.job is not None and self.job == other.job
        return is_same_job and (self.run, self.launch or other.launch) < (other.run, other.launch)

    def is_our_twin(self) -> bool:
        """A controller that crashes can forget a start, and start the same run again elsewhere."""
        us = self.this_process()
        return us.job is not None and (self.job, self.run) == (us.job, us.run) and self.nodes != us.nodes

    def __str__(self) -> str:
        if (self.host, self.pid) == (socket.gethostname(), os.getpid()):
            return "another Checkpointer of this process; close() that one first"
        job = "another job" if self.job is None else f"another job, {self.job}"
        return f"{job} (process {self.pid} on {printable(self.host, 100)}); give each job a folder of its own"


def _process_start() -> float:
    with contextlib.suppress(OSError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return time.time()


def lock_folder(folder: Path) -> BinaryIO:
    _make_durably(folder)
    began = time.monotonic()
    while True:
        with contextlib.ExitStack() as unless_locked:
            file = unless_locked.enter_context(open(folder / _NAME, "a+b", buffering=0))
            if _read_owner(file).is_our_later_run():
                raise CheckpointError(f"A later run of this job has taken {folder} over, so this one ends.")
            if _try_lock(file, fcntl.LOCK_EX):
                close_in_children(file)
                file.truncate(0)
                with contextlib.suppress(OSError):  # on a full disk, where this job may be the one to make room
                    file.write(msgspec.json.encode(_LockHolder.this_process()))
                unless_locked.pop_all()
                return file
            owner = _read_owner(file)
        seconds = _SECONDS_FOR_SLURM_TO_END_A_TWIN if owner.is_our_twin() else _SECONDS_FOR_A_HOLDER_TO_DIE
        if owner.is_our_earlier_run():
            (folder / _NAME).unlink(missing_ok=True)
        elif time.monotonic() > began + seconds:
            raise CheckpointError(f"{folder} is in use by {owner}.")
        else:
            time.sleep(0.05)


def _make_durably(folder: Path) -> None:
    missing = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        with contextlib.suppress(PermissionError), opened_folder(each.parent) as parent:
            os.fsync(parent)


def unlock(file: BinaryIO) -> None:
    """On NFS this waits for the server, which must not hold back the error that says that it has hung."""
    closing = threading.Thread(target=file.close, daemon=True)
    closing.start()
    closing.join(_SECONDS_FOR_A_HOLDER_TO_DIE)


def is_locked(folder: Path) -> bool:
    with contextlib.suppress(OSError), open(folder / _NAME, "rb") as file:
        return not _try_lock(file, fcntl.LOCK_SH) and not _read_owner(file).is_our_earlier_run()
    return False


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error is a file system without locks. There, the older job notices the newer one and stops.
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def _read_owner(file: BinaryIO) -> _LockHolder:
    try:
        return msgspec.json.decode(os.pread(file.fileno(), 1000, 0), type=_LockHolder)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _LockHolder()


class Origin(NamedTuple):
    """What the state was restored from, and how the folder looked then."""

    parent: Snapshot | None
    latest_attempt: int
    other_jobs_newest: Snapshot | None = None  # if another job held the folder: its newest checkpoint, or attempt 0
    rollback: Rollback | None = None
    verdicts: tuple[tuple[Snapshot, Mark], ...] = ()  # that the restore has reached, and the folder may lack


class FolderOwner:
    """Locks the folder, and begins each attempt where the restore has left off. Rank 0 acts, but all make the calls."""

    def __init__(self, folder: Folder, ranks: Ranks, overwrite: bool) -> None:
        self.origin: Origin | None = None
        self._folder, self._ranks, self._overwrite = folder, ranks, overwrite
        self._lock: BinaryIO | None = None

    def lock(self) -> None:
        self._lock = self._ranks.on_rank_0(lambda: self._lock or self._with_retries(lock_folder, self._folder.path))

    def other_jobs_newest(self) -> Snapshot | None:
        def look() -> Snapshot | None:
            return self._newest() if self._lock is None and is_locked(self._folder.path) else None

        return self._ranks.on_rank_0(self._folder.run_io, look)

    def begin_attempt(self) -> int:
        self.lock()
        return int(self._ranks.from_rank_0(self._with_retries, self._begin))

    def _with_retries(self, work: Callable[..., _Value], *arguments: Any) -> _Value:
        return self._folder.with_retries(lambda: self._folder.run_io(work, *arguments), self._may_pass)

    def _may_pass(self, code: int | None) -> bool:
        """Once we hold the lock, its file tells a folder that is out of reach from one that was removed."""
        return (
            bool(os.fstat(self._lock.fileno()).st_nlink) if self._lock and code == errno.ENOENT else code in _MAY_PASS
        )

    def pin_after(self, step: int) -> None:
        """The job counts from before the step that it has restored, so its saves would push the run out."""
        parent = self.origin and self.origin.parent
        if parent and step < parent.step and not self._overwrite:
            later = self._ranks.on_rank_0(self._with_retries, self._folder.pin_later_than, parent, step)
            if later:
                warn(f"step {step} comes before step {parent.step}, which was restored, so {describe_pins(later)}")

    def _newest(self) -> Snapshot:
        return next((found.snapshot for found in self._folder.checkpoints()), Snapshot(0, 0))

    def _begin(self) -> int:
        self._folder.path.stat()  # or one that is out of reach would look empty
        folder, origin = self._folder, self.origin or self._start_anew()
        has_other_written = origin.other_jobs_newest and self._newest() not in (origin.other_jobs_newest, origin.parent)
        if has_other_written or origin.latest_attempt != folder.latest_attempt():
            raise CheckpointError(
                f"Another job has written to {folder.path} since this one restored; give each job a folder of its own."
            )
        try:
            return self._seal(origin)
        except OSError:
            folder.make_room(origin.parent)
            raise

    def _start_anew(self) -> Origin:
        folder = self._folder
        finished = (each for each in map(folder.inspect, folder.snapshots()) if not each.condition.is_unfinished)
        if held := next(finished, None):
            holds = f"{folder.path} holds step {held.snapshot.step}"
            if not self._overwrite:
                raise CheckpointError(
                    f"{holds} of a run that this job has not fully restored; "
                    "call restore() first, choose another folder, or pass overwrite=True to replace that run."
                )
            warn(f"{holds} of another run, which will be replaced, except for its pinned steps")
        return Origin(None, folder.latest_attempt())

    def _seal(self, origin: Origin) -> int:
        folder = self._folder
        for snapshot, verdict in origin.verdicts:
            with contextlib.suppress(FileNotFoundError):
                folder.mark(snapshot, [verdict])
        later = folder.pin_later_than(origin.parent) if origin.rollback and origin.parent else []
        attempt = folder.begin_attempt(origin.parent, origin.rollback, origin.latest_attempt)
        if later:
            say(describe_pins(later))
        return attempt

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            unlock(lock)


def describe_pins(steps: list[int]) -> str:
    named = f"step {steps[0]} is" if len(steps) == 1 else f"steps {', '.join(map(str, steps))} are"
    return f"the later {named} pinned; `slurmrecover checkpoint unpin` lets a step be deleted."
