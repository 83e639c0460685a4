"""A rank's two slots of shared memory. The keeper holds their descriptors, so they outlive the rank."""

import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from slurmrecover.checkpoint.save.cuda import CudaCopier
from slurmrecover.checkpoint.save.nan_guard import NanGuard
from slurmrecover.checkpoint.save.nccl import NcclGroups
from slurmrecover.checkpoint.save.pages import map_populated
from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.flatten import FlatState
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.parallel import in_parallel
from slurmrecover.storage.shard_format import ShardLayout, overlapping, whole_pages
from slurmrecover.storage.slot import SHARD_OFFSET, STAMP, VALID_OFFSET, VERDICT_OFFSET, Stamp, Verdict, new_slot

# Growing means new pages and, with a GPU, pinning all of them again.
_SPARE_SHARE, _SPARE_BYTES = 0.02, 1 << 16
_WORTH_A_THREAD = 1 << 20
_SLOWEST_COPY = 1e9  # bytes a second, from a GPU that works
# By the backend that copies them, or None for a GPU's: the arrays' names, and their places in a slot.
_Targets = dict[arrays.Backend | None, tuple[list[str], list[Any]]]


class PendingShard:
    """One snapshot's bytes, while its arrays still lie in the job's own memory."""

    def __init__(self, layout: ShardLayout, flat: FlatState, tree: list[bytes | memoryview]) -> None:
        self.layout, self.flat, self.groups = layout, flat, NcclGroups()
        self.length = whole_pages(end := layout.tree_start + sum(map(len, tree)))
        self.header, self.tree = layout.header(self.length), b"".join([*tree, b" " * (self.length - end)])

    def sources(self, names: Iterable[str]) -> list[Any]:
        return [arrays.local_part(self.flat.named[name]) for name in names]

    def stamp(self, step: int, taken_at: float) -> Stamp:
        return Stamp(step, taken_at, self.length, *self.layout.width_ends)

    def read(self, offset: int, size: int) -> mmap.mmap:
        """Gathers one chunk, for a save without slots."""
        target = np.frombuffer(chunk := mmap.mmap(-1, size), np.uint8)
        near = overlapping(self.layout.parts, offset, offset + size)
        pieces = [(part.start, part.end, *self.sources([part.name])) for part in near]
        pieces += [(0, len(self.header), np.frombuffer(self.header, np.uint8))]
        pieces += [(self.layout.tree_start, self.length, np.frombuffer(self.tree, np.uint8))]
        for start, end, array in pieces:
            if (low := max(start, offset)) < (high := min(end, offset + size)):
                target[low - offset : high - offset] = arrays.read_bytes(array, low - start, high - start)
        return chunk


class Slot:
    """One of the two, as its rank maps it. storage/slot.py has the layout."""

    def __init__(self, name: bytes = b"slurmrecover-slot") -> None:
        self.descriptor = new_slot(name)
        self.memory = np.empty(0, np.uint8)
        self._layout: ShardLayout | None = None
        self._targets: _Targets = {}

    def grow(self, size: int) -> None:
        self.memory = map_populated(self.descriptor, size)
        self._layout, self._targets = None, {}

    def invalidate(self) -> None:
        self.memory[VALID_OFFSET : VALID_OFFSET + 1] = 0

    def free_pages(self) -> None:
        """Which takes the stamp too. The keeper's descriptor would keep them."""
        self.invalidate()
        if size := os.fstat(self.descriptor).st_size:
            mmap.mmap(self.descriptor, size).madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        os.close(descriptor)

    def note_verdict(self, verdict: Verdict) -> None:
        self.memory[VERDICT_OFFSET : VERDICT_OFFSET + 1] = verdict

    def targets(self, pending: PendingShard) -> _Targets:
        """Making the views costs more than copying a small array, so they are kept."""
        if self._layout is not pending.layout:
            self._targets = {}
            for part in pending.layout.parts:
                backend = arrays.backend_of(array := pending.flat.named[part.name])
                names, views = self._targets.setdefault(None if arrays.is_on_gpu(array) else backend, ([], []))
                memory = self.memory[SHARD_OFFSET + part.start : SHARD_OFFSET + part.end]
                names.append(part.name)
                views.append(backend.view(memory, part.meta) if memory.size else arrays.allocate(part.meta))
            self._layout = pending.layout
        return self._targets

    def stamp(self, stamp: Stamp, verdict: Verdict = Verdict.UNKNOWN) -> None:
        STAMP.pack_into(self.memory.data, 0, *stamp)
        self.note_verdict(verdict)
        self.memory[VALID_OFFSET] = 1


class Slots:
    """Copies a snapshot into one of the two slots, stamps it, and has its values judged."""

    def __init__(self, overlap: bool) -> None:
        self.pair = (Slot(), Slot())
        self.size = 0
        self.taken_at = -np.inf  # when the last copy was complete
        self.setup_seconds = 0.0  # of the last fill: work that the next will not repeat
        self.cuda = CudaCopier(overlap)
        self._thread: threading.Thread | None = None
        self._outcome: bool | Exception = True
        self._groups: NcclGroups | None = None  # of the last copy from a GPU
        self._claim = threading.Lock()  # on that copy: by its thread once it has ended, or by a job that gives it up
        self._is_given_up = False

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def is_finished(self) -> bool:
        """No thread of ours can still touch a slot, or the keeper's socket."""
        return self._thread is None

    @property
    def await_verdict(self) -> Callable[[], None]:
        """For another thread. The function returns once the last snapshot is stamped and judged, or given up."""
        return self._thread.join if self._thread else lambda: None

    @property
    def may_follow_an_abort(self) -> bool:
        """The job has closed an NCCL group, and no vote had seen the last copy end before that."""
        return bool(self._thread and self._groups and self._groups.has_lost_one)

    def size_for(self, pending: PendingShard) -> int:
        needed = SHARD_OFFSET + pending.length
        return self.size if needed <= self.size else needed + int(pending.length * _SPARE_SHARE) + _SPARE_BYTES

    def grow(self, size: int) -> None:
        """Both at once, so that only the first snapshot pays for the pages."""
        if size > self.size:
            self.cuda.unpin()
            in_parallel(lambda slot: slot.grow(size), self.pair, len(self.pair))
            self.size = size

    def fill(
        self, index: int, step: int, pending: PendingShard, guard: NanGuard, write: Callable[[], None] | None
    ) -> None:
        """Returns once the job may go on. A thread judges the slot; with a GPU it first awaits the copy's end."""
        slot, began, transfer = self.pair[index], time.monotonic(), None
        targets = slot.targets(pending)
        if None in targets:
            self.cuda.pin([each.memory for each in self.pair], pending.sources(targets[None][0][:1])[0].device)
        if arrays.JAX in targets:  # it runs ahead of its devices, and the wait for them is the step's time, not ours
            for source in pending.sources(targets[arrays.JAX][0]):
                source.block_until_ready()
        self.setup_seconds = time.monotonic() - began
        slot.invalidate()
        if None in targets:
            names, views = targets[None]
            # A step that is to be written cannot be given up as torn, so its copy does not overlap.
            transfer = self.cuda.copy(views, pending.sources(names), pending.flat.optimizers, may_overlap=not write)
        self._groups, self._claim = pending.groups if transfer else None, threading.Lock()
        shard = slot.memory.data[SHARD_OFFSET : SHARD_OFFSET + pending.length]
        shard[: len(pending.header)], shard[pending.layout.tree_start :] = pending.header, pending.tree
        for backend, (names, views) in targets.items():
            if backend:
                backend.copy_all(views, pending.sources(names))

        # The thread must not hold `pending`, and so the arrays that the next step replaces.
        unstamped, groups = pending.stamp(step, began), pending.groups

        def stamp() -> None:
            self.taken_at = time.monotonic()
            slot.stamp(unstamped._replace(taken_at=self.taken_at))
            if write:
                write()

        def finish() -> None:
            try:
                self._outcome = transfer is None or transfer.wait()
                if transfer:
                    groups.check()
            except Exception as error:
                self._outcome = error
            if self._claim.acquire(blocking=False) and self._outcome is True:
                if transfer:
                    stamp()
                slot.note_verdict(guard.judge_slot(step, slot.memory[SHARD_OFFSET:]))

        if transfer is None:
            stamp()
        if transfer is None and pending.length < _WORTH_A_THREAD:
            finish()
        else:
            self._thread = threading.Thread(target=finish, name="slurmrecover-snapshot", daemon=True)
            self._thread.start()

    def finish(self, seconds: float | None = None) -> bool:
        """Waits for the last snapshot's copy and verdict. Returns False, once, if it was torn and so has no stamp.

        A GPU has `seconds` to get to the copy. After that the slot is never stamped, and only `close` may follow.
        """
        if self._thread and self._groups and seconds is not None:
            self._thread.join(self._with_copy(seconds))
            if self._claim.acquire(blocking=False):
                self._is_given_up = True
                raise CheckpointError(
                    f"The GPU has not finished the last snapshot in {seconds:g} s, perhaps because a collective is "
                    "stuck; "
                    "run the job again to resume from the one before."
                )
        if self._thread:
            self._thread.join()
        outcome, self._outcome, self._thread = self._outcome, True, None
        if isinstance(outcome, CheckpointError):
            raise outcome
        if isinstance(outcome, Exception):
            raise CheckpointError(
                f"The GPU failed during a snapshot ({outcome}); run the job again to resume from the one before."
            ) from outcome
        return outcome

    def _with_copy(self, seconds: float) -> float:
        return min(seconds + self.size / _SLOWEST_COPY, threading.TIMEOUT_MAX)

    def close(self, seconds: float) -> None:
        """The memory stays pinned and mapped for as long as a GPU that is stuck could still write to it."""

        def unpin() -> None:
            if self._thread:
                self._thread.join()
            self.cuda.unpin()

        self.cuda.remove_hook()
        if self.cuda.is_pinned:
            (unpinning := threading.Thread(target=unpin, name="slurmrecover-unpin", daemon=True)).start()
            unpinning.join(0 if self._is_given_up else self._with_copy(seconds))
        for slot in self.pair:
            slot.close()
        del self.pair
