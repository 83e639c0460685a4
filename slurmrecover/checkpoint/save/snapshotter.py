"""One attempt's snapshots: the ranks vote, copy, have the keeper write, and mark what they have judged."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from slurmrecover.checkpoint.context import JobContext
from slurmrecover.checkpoint.folder import Mark, Metric, Snapshot
from slurmrecover.checkpoint.retention.policy import Progress
from slurmrecover.checkpoint.retention.pruner import Pruner
from slurmrecover.checkpoint.runtime.io_watchdog import FolderError, Outage
from slurmrecover.checkpoint.save.copier import Copier
from slurmrecover.checkpoint.save.slot_table import (
    IRREPLACEABLE,
    NO_STEP,
    SCHEDULED,
    SaveRequest,
    SlotTable,
    SnapshotState,
)
from slurmrecover.checkpoint.save.vote import NEVER, Readiness, Vote, Write
from slurmrecover.checkpoint.state.limits import walking_state
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.slot import Verdict

_SECONDS_BETWEEN_VOTES = 0.05  # while the job waits for the folder
_SECONDS_FOR_MARKS, _SECONDS_FOR_A_PIN = 0.01, 1.0
_SECONDS_FOR_THE_GPU = 5.0  # after an error, when its stream may be stuck in a collective
_SUSPECT = (
    "A GPU fault may have corrupted this job's state, so it is not saved; "
    "run the job again to resume from an earlier snapshot."
)


class Snapshotter:
    """Takes and saves an attempt's snapshots. Every rank makes the same calls, and a vote steers each of them."""

    def __init__(self, job: JobContext, attempt: int) -> None:
        self.attempt, self.table, self.copier = attempt, SlotTable(), Copier(job, attempt)
        self._job, self._keeper, self._daemon, self._slots = job, job.keeper, job.daemon, self.copier.slots
        self._copies = self.copier.copies
        self._pruner = job.ranks.on_rank_0(Pruner, job.folder, attempt, job.settings, job.hook)
        self._last_saved = SnapshotState()
        self._is_poisoned = self._is_torn = self._has_raised = False
        self._frees_older = False  # once the newer is safe, so that a flush of a large state writes one slot
        self._clean = NO_STEP
        self._pruned_at: object = None

    @property
    def last_step(self) -> int:
        return self.table.latest.step

    @property
    def has_pending_work(self) -> bool:
        """Whether `look()` has anything to move on."""
        return not self._is_poisoned and (self._frees_older or self.table.is_writing or not self.table.vote.is_settled)

    def is_being_saved(self, step: int) -> bool:
        return step == self.last_step and self.table.latest.is_saved

    def agree(self, step: int, save: SaveRequest | None, ours: Vote, *, waits: bool, awaits_copy: bool = True) -> bool:
        """Whether every rank may take that step now. What they have agreed on is then in `table.vote`."""
        table, priority = self.table, save.priority if save else 0
        while True:
            is_ready = partial(self._is_ready, [table.slot_to_fill()] if waits else [], waits or awaits_copy)
            vote, slot = self._hold_vote(is_ready, ours, urgent=waits), table.slot_to_fill()
            held = 0 if step == self.last_step or self.copier.is_direct else table.slots[slot].priority
            is_replaceable = held <= priority and held < IRREPLACEABLE and vote.writes[slot] != Write.UNDER_WAY
            is_free = not held or bool(vote.has_outage and is_replaceable)
            is_taken = is_free and vote.readiness >= Readiness.UNCONFIRMED and not self._is_poisoned
            self._retry(but=slot if is_taken and step != self.last_step else None)
            # A call must not come back empty-handed. Otherwise a failing folder must not hold the job up.
            must_wait = waits and (not vote.has_outage or priority > SCHEDULED or held <= priority)
            if is_taken or self._is_poisoned or not must_wait:
                return is_taken and (waits or not table.is_in_doubt)
            self.pause()

    def pause(self) -> None:
        """Between two votes. The watch for hangs knows this wait by its name."""
        time.sleep(_SECONDS_BETWEEN_VOTES if self.table.vote.has_outage else 0)

    def look(self) -> None:
        """Between snapshots. Once the newer slot is safe on all ranks, a flush need not write the older."""
        vote, table = self._hold_vote(partial(self._is_ready, [], False), Vote()), self.table
        self._retry()
        is_safe = vote.readiness == Readiness.READY and table.newer.step < vote.suspect_since
        if (
            self._frees_older
            and is_safe
            and not (table.older.priority or self._is_poisoned or vote.has_unconfirmed_copy)
        ):
            self._frees_older = False
            if table.newer.verdict is not Verdict.DIVERGED:
                self._forget(1 - table.newer_slot)

    def _is_ready(self, slots_to_wait_for: Sequence[int], awaits_copy: bool) -> bool:
        if self._slots.is_busy and not awaits_copy:
            return False
        began = time.monotonic()
        self._finish_copy()
        self._keeper.collect(slots_to_wait_for)
        self._keeper.reconnect()
        if slots_to_wait_for:
            time.sleep(self._seconds_until_trusted())
            self._copies.join()
        self.copier.stall.seconds -= time.monotonic() - began
        return not (self._seconds_until_trusted() or self._keeper.settling or self._copies.is_busy)

    def _finish_copy(self) -> None:
        was_torn, self._is_torn = self._is_torn, True  # which it stays if the GPU has failed
        self._is_torn = not self._slots.finish() or was_torn

    def _seconds_until_trusted(self) -> float:
        """Until it is older than the margin, a fault could still taint the newer slot."""
        return max(0.0, self._slots.taken_at + self._keeper.poison_margin - time.monotonic())

    @property
    def _outage(self) -> Outage:
        return self._pruner.outage if self._pruner and not self._keeper.outage.error else self._keeper.outage

    def _hold_vote(
        self, is_ready: Callable[[], bool], ours: Vote, urgent: bool = False, gives_up: bool = False
    ) -> Vote:
        job, keeper, stall, began = self._job, self._keeper, self.copier.stall, time.monotonic()
        try:
            if self._pruner:
                self._pruner.look()
            # In this order: the daemon's word must be from after the margin has passed.
            readiness = self._daemon.readiness(urgent) if is_ready() else Readiness.BUSY
            failure, is_judged = None, self._slots.is_finished
        except CheckpointError as error:
            readiness, failure, is_judged = Readiness.FAILED, error, False
        stall.seconds += time.monotonic() - began
        writing = keeper.writing if is_judged else (0, 1)
        writes = [Write.UNDER_WAY if slot in writing else Write(slot in keeper.failed) for slot in (0, 1)]
        ours = job.guard.add_to(ours, job.ranks.identity)._replace(
            readiness=readiness,
            is_judged=is_judged,
            is_settled=not keeper.settling,
            is_protected=not keeper.fallback_reason,
            is_torn=self._is_torn,
            is_withheld=keeper.withheld,
            first_write=writes[0],
            second_write=writes[1],
            has_outage=bool(self._outage.error),
            is_overdue=self._outage.is_overdue or bool(gives_up and self._outage.error),
            has_unconfirmed_copy=self._copies.awaits_confirmation,
            is_copy_refused=self._copies.was_refused,
            is_hook_behind=bool(job.hook and job.hook.is_behind),
        )
        vote = stall.collective(self._daemon.agree, ours)
        if vote.readiness == Readiness.FAILED:
            job.ranks.raise_together(failure)
        job.announcer.note_vote(job.guard, vote)
        self._apply(vote)
        return vote

    def _apply(self, vote: Vote) -> None:
        had_outage, self.table.vote = self.table.vote.has_outage, vote
        if vote.is_torn and vote.is_judged:
            self._forget(self.table.newer_slot)
            self._is_torn = False
        for snapshot, write in zip(self.table.slots, vote.writes, strict=True):
            snapshot.priority *= write != Write.ENDED
        if vote.readiness == Readiness.POISONED and not self._is_poisoned:
            self._is_poisoned = True
            self._job.announcer.warn_once(
                "a GPU fault may have corrupted this job's state, so no more snapshots are taken"
            )
        if vote.is_copy_refused:
            self._job.announcer.note_copies("shared memory for copies on a peer is refused; raise --mem or ulimit -f")
        if not self._is_poisoned:
            if vote.readiness == Readiness.READY:
                self._copies.confirm()
            if vote.is_judged:
                self._apply_verdict(vote)
            if vote.readiness == Readiness.READY:
                self._clean = min(self.last_step, vote.suspect_since - 1)
            self._prune_if_changed()
        if vote.is_overdue or vote.has_outage != had_outage:
            self._report_outage(vote)

    def _apply_verdict(self, vote: Vote) -> None:
        table, latest, older, has_risen = self.table, self.table.latest, self.table.older, False
        if latest.step != NO_STEP and not latest.verdict:
            latest.verdict, has_risen = Verdict(vote.verdict), bool(vote.has_risen)
        if vote.condemned_since != NEVER:
            for snapshot, slot in zip((*table.slots, latest), (0, 1, None), strict=True):
                if snapshot.step >= max(0, vote.condemned_since):
                    snapshot.verdict = Verdict.DIVERGED
                    if slot is not None:
                        self._slots.pair[slot].note_verdict(Verdict.DIVERGED)
                        self._copies.condemn(slot)
            if self._pruner:
                self._pruner.condemn(vote.condemned_since)
        self._label(latest)
        # The older slot is about to be filled again, and may be the last that is better than this one.
        is_first_rise = has_risen and (older.verdict < latest.verdict or older.step < vote.suspect_since)
        if older.is_good and (latest.verdict is Verdict.DIVERGED or is_first_rise) and not self.copier.is_direct:
            self._write(1 - table.newer_slot, SaveRequest(is_last_good=True))
        has_diverged = latest.verdict is Verdict.DIVERGED or vote.condemned_since != NEVER
        self._job.announcer.note_verdict(self._job.guard, latest.step, has_diverged, has_risen)

    def _prune_if_changed(self) -> None:
        """A snapshot alone must cost the folder nothing."""
        saved = self._last_saved
        news = (saved.step, saved.verdict, self._clean >= saved.step, [each.priority for each in self.table.slots])
        if news != self._pruned_at and self._prune():
            self._pruned_at = news

    def _prune(self) -> bool:
        """Asks for a pruning, unless earlier runs' writes are still under way. Returns whether it has."""
        if not (self._pruner and self.table.vote.is_settled):
            return False
        at = partial(Snapshot, self.attempt)
        unwritten = (each for each in self.table.slots if each.priority or not each.is_saved)
        in_memory = frozenset(at(each.step) for each in (*unwritten, self.table.latest))
        self._pruner.prune(Progress(at(self.last_step), in_memory, at(self._clean)))
        return True

    def _report_outage(self, vote: Vote) -> None:
        job, error = self._job, self._outage.error
        if not vote.has_outage:
            job.announcer.say(f"{job.folder.path} can be written again.")
            return
        rank, (cause, code) = job.ranks.first(error and (error.cause, error.errno)) or (0, ("", None))
        cause = f"{cause}, on rank {rank}" if rank else cause
        if vote.is_overdue:
            self._has_raised = True
            self._retry()
            raise job.folder.error(cause, code)
        if job.ranks.rank == 0:
            job.folder.warn_of_outage(cause)

    def _retry(self, but: int | None = None, at_once: bool = False) -> None:
        if self._slots.is_finished and (at_once or not self._keeper.outage.seconds_to_retry):
            for slot in self._keeper.failed - {but}:
                self._keeper.start_write(slot, self.table.slots[slot].step)

    def _forget(self, slot: int) -> None:
        self.copier.invalidate(slot)
        self.table.forget(slot)

    def take(self, step: int, save: SaveRequest | None) -> None:
        """Only after `agree` has said yes."""
        table = self.table
        if save and save.is_periodic and table.has_diverged:
            save = save._replace(is_periodic=False)  # or a run left to itself would pin NaN until the disk is full
        if save and save.priority == SCHEDULED and table.vote.has_outage and table.is_writing:
            save = None  # the file that waits for the folder stands in for it, and snapshots keep the other slot
        if step != self.last_step and (save or not self.copier.is_direct):
            self._take_new(step, save)
        elif save and self.copier.is_direct:
            self._note_save(table.latest, save)
        elif save:
            self._write(table.newer_slot, save)
        if save and self._pruner:
            is_pin = save.priority == IRREPLACEABLE
            self._pruner.await_marks(_SECONDS_FOR_A_PIN if is_pin else _SECONDS_FOR_MARKS * save.is_asked)

    @walking_state()
    def _take_new(self, step: int, save: SaveRequest | None) -> None:
        pending, snapshot, slot = self.copier.prepare(bool(save)), SnapshotState(step), self.table.slot_to_fill()
        if self.copier.is_direct:
            if not (save and self.copier.write_directly(step, pending, must_succeed=save.priority > SCHEDULED)):
                return
            self.table.latest, self._frees_older = snapshot, False
            self._note_save(snapshot, save)
        else:
            if (lost := self.table.slots[slot]).priority > SCHEDULED:
                self._job.announcer.warn_once(f"step {lost.step} could not be written, and step {step} takes its place")
            self._keeper.failed.discard(slot)
            self.table.put(slot, snapshot)
            self._is_torn = True  # until the copy is under way, in case the job catches an error in it and goes on
            if save:
                self._note_save(snapshot, save)
            self.copier.fill(slot, step, pending, is_to_be_written=bool(save))
            self._is_torn, self._frees_older = False, self.copier.is_large
            snapshot.priority = save.priority if save else 0
        self._job.guard.losses.note_snapshot(step)

    def _write(self, slot: int, save: SaveRequest) -> None:
        snapshot = self.table.slots[slot]
        if snapshot.priority or not snapshot.is_saved:
            snapshot.priority = max(snapshot.priority, save.priority)
            self._keeper.start_write(slot, snapshot.step)
        self._note_save(snapshot, save)

    def _note_save(self, snapshot: SnapshotState, save: SaveRequest) -> None:
        snapshot.is_saved, snapshot.is_asked = True, snapshot.is_asked or save.is_asked
        self._last_saved = snapshot if snapshot.step >= self._last_saved.step else self._last_saved
        marks = {Mark.PLANNED: save.is_planned, Mark.PINNED: save.is_pinned or save.is_periodic}
        self._label(snapshot, [mark for mark, is_set in marks.items() if is_set], save.metric)

    def _label(self, snapshot: SnapshotState, marks: Iterable[Mark] = (), metric: Metric | None = None) -> None:
        if self._pruner and snapshot.is_saved:
            verdict = [Mark(snapshot.verdict.word)] if snapshot.verdict else []
            self._pruner.label(snapshot.step, {*marks, *verdict}, metric)

    def check_saved(self, step: int) -> None:
        """Raises if the save that was just asked for is known not to count."""
        if self._is_poisoned:
            raise CheckpointError(_SUSPECT)
        if self.table.has_diverged:  # only then is it worth waiting to know
            self._hold_vote(partial(self._is_ready, [], True), Vote())
            if self.table.has_diverged:
                raise _diverged_error(step)

    def wait(self, seconds: float) -> None:
        """Returns when all saves are durable. A folder that fails is tried for `seconds`, and up to its timeout."""
        deadline, table = time.monotonic() + seconds, self.table

        def collect(is_first: bool) -> bool:
            self._finish_copy()
            self._retry(at_once=is_first)
            self._keeper.collect((0, 1))
            if self._pruner and (is_first or not self._pruner.outage.seconds_to_retry):
                self._pruner.sync()
            return not self._seconds_until_trusted()

        if self.copier.is_direct:  # then only a scheduled file can have failed, and there is no copy to try again
            self._keeper.outage.end()
        for turn in itertools.count():
            was_judged = table.latest.verdict or not table.latest.is_saved
            vote = self._hold_vote(partial(collect, turn == 0), Vote(), gives_up=time.monotonic() > deadline)
            if vote.is_withheld:
                self._is_poisoned = True
                raise CheckpointError(_SUSPECT)
            # The verdict is marked only after the vote, so one more round makes that durable too.
            if (was_judged or self._is_poisoned) and not (vote.has_outage or table.is_writing):
                break
            self.pause()
        self._has_raised = False
        if self._last_saved.is_lost:
            raise CheckpointError(f"Step {self._last_saved.step} could not be copied, and is gone; save a later one.")
        if self._last_saved.verdict is Verdict.DIVERGED and table.has_diverged:
            raise _diverged_error(self._last_saved.step)

    def close(self, failed: bool) -> None:
        """Needs no other rank, since they may be dead."""
        job, pruner = self._job, self._pruner
        seconds = min(job.settings.timeout, _SECONDS_FOR_THE_GPU) if failed else job.settings.timeout
        try:
            try:
                may_follow_an_abort = failed and self._slots.may_follow_an_abort
                self._slots.finish(seconds)
                self._drop_what_is_unwanted(failed, may_follow_an_abort, seconds)
                if not (failed or self.table.latest.verdict) and self.last_step != NO_STEP:
                    job.announcer.note_last_verdict(job.guard, self.last_step)
            finally:
                flush = partial(self._keeper.flush, hold=failed)
                # After an error the restart must not be held up, and the node's keeper tries again.
                flush() if failed or self._has_raised else job.folder.with_retries(flush)
            if pruner and not self._keeper.stuck:
                is_unsafe = failed or self._daemon.readiness(urgent=True) == Readiness.POISONED
                pruner.await_marks(_SECONDS_FOR_A_PIN) if is_unsafe else self._finish_pruning(pruner)
        finally:
            self._slots.close(seconds)
            self._copies.close()
            if pruner:
                pruner.close()

    def _drop_what_is_unwanted(self, failed: bool, may_follow_an_abort: bool, seconds: float) -> None:
        table, latest = self.table, self.table.latest
        if failed and not table.newer.is_saved and (may_follow_an_abort or self._is_newer_blamed(seconds)):
            unwanted = Snapshot(self.attempt, table.newer.step)
            self._forget(table.newer_slot)
            if self._copies.is_on and unwanted.step != NO_STEP:  # a peer may have it already
                with contextlib.suppress(FolderError):
                    self._job.folder.run_io(self._job.folder.revoke, unwanted, self._job.ranks.rank)
        elif latest.is_saved and latest.is_good and not latest.priority:
            time.sleep(self._seconds_until_trusted())
            if self._daemon.readiness(urgent=True) == Readiness.READY:
                for slot, snapshot in enumerate(table.slots):
                    if snapshot is not latest and not snapshot.priority:
                        self.copier.invalidate(slot)

    def _is_newer_blamed(self, seconds: float) -> bool:
        """The job has raised an error after a bad loss that came from that snapshot's weights, and has an older one."""
        losses = self._job.guard.losses
        with contextlib.suppress(RuntimeError):  # its GPU has failed, which says nothing about the snapshot
            if self.table.older.step != NO_STEP and losses.await_gpu(seconds):
                losses.read()
                return losses.blamed_step == self.table.newer.step
        return False

    def _finish_pruning(self, pruner: Pruner) -> None:
        if self._job.ranks.size == 1 and not self.table.latest.verdict:
            self.table.latest.verdict = self._job.guard.finding.verdict
            self._label(self.table.latest)
        self._prune()

        def finish() -> None:
            pruner.finish()
            if pruner.outage.error:
                raise pruner.outage.error

        # A folder that was removed raises another error there.
        finish() if self._has_raised else self._job.folder.with_retries(finish, may_pass=lambda _: True)


def _diverged_error(step: int) -> CheckpointError:
    return CheckpointError(
        f"The run has diverged, so step {step} does not count as a checkpoint; run the job again to resume from "
        "before that, or pass allow_nan=[KEY] for state that may hold such values."
    )
