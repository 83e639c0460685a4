"""Copies the state into a slot or, where there is no memory for slots, straight to disk."""

import time
from functools import partial

from slurmrecover.checkpoint.context import JobContext
from slurmrecover.checkpoint.peers.copies import PeerCopies
from slurmrecover.checkpoint.runtime.io_watchdog import BackgroundIO, FolderError
from slurmrecover.checkpoint.save import cuda
from slurmrecover.checkpoint.save.annotator import Annotator
from slurmrecover.checkpoint.save.schedule import Costs, Stall
from slurmrecover.checkpoint.save.slots import PendingShard, Slots
from slurmrecover.checkpoint.sharding.coverage import check_coverage
from slurmrecover.checkpoint.sharding.placement import Placements
from slurmrecover.checkpoint.sharding.save_plan import SavePlanner
from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.flatten import FlatState
from slurmrecover.checkpoint.state.jax_resume import StaleCheck
from slurmrecover.errors import CheckpointError
from slurmrecover.protocol.keeper import ASSUMED_BANDWIDTH
from slurmrecover.storage.writer import ShardOwner, Writer
from slurmrecover.system import memory

_LARGE = 16 << 20
_SHORTEST_WRITE = 0.1


class Copier:
    """Gets one snapshot's bytes out of the job's arrays, and measures what that costs. All ranks make its calls."""

    def __init__(self, job: JobContext, attempt: int) -> None:
        self.slots = Slots(job.settings.overlap)
        self.stall = Stall()
        self.is_direct = False  # there are no slots
        self.is_large = False  # on some rank, so that a flush of both slots would take long
        self._job, self._attempt, self._ranks, self._keeper = job, attempt, job.ranks, job.keeper
        self._placements = Placements(job.ranks, job.settings.replicated)
        self._planner = SavePlanner(self._placements)
        self._covered: set[str] = set()  # the declared arrays whose parts are known to fit
        self._annotator = Annotator(job, attempt)
        self._stale = StaleCheck()
        self._tree, self._length = b"", 0  # of the last snapshot
        owner = ShardOwner(job.ranks.identity, job.settings.compression)
        self._owner = job.ranks.together(
            job.keeper.attach, attempt, owner, [each.descriptor for each in self.slots.pair]
        )
        self.copies = PeerCopies(job, attempt)

    @property
    def costs(self) -> Costs:
        on_gpu = transfer.stall() if (transfer := self.slots.cuda.transfer) and not self.slots.is_busy else 0.0
        write = max(_SHORTEST_WRITE, self._keeper.write_seconds or self._length / ASSUMED_BANDWIDTH)
        return Costs(self.stall.usual + on_gpu, write, self.is_direct, self.copies.usual_seconds)

    def has_state_changed(self) -> bool:
        """Since the last snapshot, on any rank, as far as plain values and Python's generator show it."""
        return not self._ranks.all(self._ranks.together(self._job.flatten).tree == self._tree)

    def prepare(self, is_to_be_written: bool) -> PendingShard:
        """Flattens the state, lays its shard out, and makes room for it."""
        cuda.synchronize(self._annotator.store.gpus)  # their checksums would wait as long, and that is no stall
        failure, ours, began = None, [1, 0, 0, 0, 0], time.monotonic()
        try:
            pending = self._lay_out(flat := self._job.flatten())
            pending.groups.check()
            outgrown = self.slots.size_for(pending) > self.slots.size
            is_stale = self._stale.is_unchanged(flat.jax_arrays)
            # An independent process may well hold only some of an array's parts.
            has_new_parts = not (self._job.settings.independent or self._covered.issuperset(flat.must_be_covered))
            ours = [0, self._planner.mismatch(flat, is_to_be_written), outgrown, pending.length > _LARGE, has_new_parts]
        except CheckpointError as error:
            failure = error
        self.stall.seconds += time.monotonic() - began if self._length else 0.0
        failed, mismatch, growing, large, new_parts = self.stall.collective(self._ranks.total, ours)
        if failed:
            self._ranks.raise_together(failure)
        if new_parts:
            check_coverage(flat, self._placements)
            self._covered.update(flat.must_be_covered)
        if is_stale:
            self._job.announcer.warn_once(
                "the state's JAX arrays have not changed since the last snapshot; put each step's results into the dict"
            )
        if mismatch:
            self._job.announcer.warn_once(
                "replicated state differs between ranks, so each rank now saves its full state"
            )
            self._planner.stop_dividing()
            pending = self._lay_out(flat)
        if (growing or mismatch) and not self.is_direct:
            self._make_room(self.slots.size_for(pending))
        self._tree, self._length, self.is_large = flat.tree, pending.length, bool(large)
        return pending

    def _lay_out(self, flat: FlatState) -> PendingShard:
        layout = self._annotator.annotate(flat, self._planner.layout_of(flat))
        return PendingShard(layout, flat, flat.encode_tree(self._job.guard.baseline(flat, layout)))

    def _make_room(self, size: int) -> None:
        """Every rank reserves before any allocates, so the last on each node sees what all of them need."""

        def why_not(what: str, copies: int) -> str:
            reply = self._keeper.reserve(size, copies)
            return reply.warning or memory.why_no_room(reply.growth, memory.find_limits(reply.ranks), what)

        def allocate() -> str:
            try:
                self.slots.grow(size)
            except OSError as error:
                return f"shared memory for two snapshots is refused ({error.strerror}); raise --mem or ulimit -f"
            return ""

        ranks, copies = self._ranks, self.copies
        if is_first := not self._length:
            ranks.together(self._keeper.reuse_slots, size)
        if refusal := ranks.first(ranks.together(why_not, "two snapshots", copies.reserved)) or ranks.first(allocate()):
            self.is_direct = True
            copies.give_up()
            for slot in self.slots.pair if is_first else ():
                slot.free_pages()
            self._keeper.reserve(0)
            loss = "Until then there are no snapshots, and any failure loses all work since the last checkpoint on disk"
            self._job.announcer.warn_once(f"{refusal[1]}. {loss}")
        elif copies.is_on:
            if problem := copies.make_room(size, partial(why_not, "copies on a peer")):
                self._keeper.reserve(size, copies.reserved)
            self._job.announcer.note_copies(problem)

    def invalidate(self, slot: int) -> None:
        self.slots.pair[slot].invalidate()
        self.copies.forget(slot)

    def fill(self, slot: int, step: int, pending: PendingShard, is_to_be_written: bool) -> None:
        began = time.monotonic()
        write = partial(self._keeper.start_write, slot, step) if is_to_be_written else None
        self.copies.forget(slot)
        self.slots.fill(slot, step, pending, self._job.guard, write)
        self.copies.start(slot, self.slots.pair[slot].memory, self.slots.await_verdict)
        self.stall.seconds += time.monotonic() - began - self.slots.setup_seconds
        self.stall.end_snapshot()

    def write_directly(self, step: int, pending: PendingShard, must_succeed: bool) -> bool:
        """Returns whether all ranks have. With no copy of the state, a write that must not fail holds the job up."""
        folder, outage, began = self._job.folder, self._keeper.outage, time.monotonic()

        def write() -> None:
            writer, stamp = Writer(), pending.stamp(step, began)
            with folder.opened_attempt(self._attempt) as attempt:
                folder.run_io(folder.check_still_ours, self._attempt, attempt)
                work = partial(writer.write, attempt, self._owner, stamp, pending.read, lambda: verdict)
                BackgroundIO(folder, work, writer).result()
            self._keeper.publish(step)

        def try_to_write() -> bool:
            try:
                folder.with_retries(write) if must_succeed else write()
            except FolderError as error:
                if must_succeed:
                    raise
                outage.note_failure(error, began)
                return False
            outage.end()
            self.slots.taken_at = time.monotonic()
            self._keeper.write_seconds = self.slots.taken_at - began
            return True

        if not must_succeed and not self._ranks.all(not outage.seconds_to_retry):
            return False
        cuda.synchronize({array.device for array in pending.flat.named.values() if arrays.is_on_gpu(array)})
        self._ranks.together(pending.groups.check)
        verdict = self._job.guard.judge_live(step, pending.flat.named)
        return self._ranks.all(self._ranks.together(try_to_write))
