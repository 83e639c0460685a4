"""The life of a Checkpointer: restore, begin an attempt at the first snapshot, save, and close."""

import contextlib
import math
import sys
from collections.abc import Collection
from typing import Any

from slurmrecover.checkpoint.context import JobContext
from slurmrecover.checkpoint.folder import Snapshot
from slurmrecover.checkpoint.load.resume import resume
from slurmrecover.checkpoint.peers.forecast import why_no_copies
from slurmrecover.checkpoint.runtime.lock import Origin
from slurmrecover.checkpoint.runtime.loop_watch import LoopWatch
from slurmrecover.checkpoint.save.slot_table import NO_STEP, SaveRequest
from slurmrecover.checkpoint.save.snapshotter import Snapshotter
from slurmrecover.checkpoint.save.vote import Vote
from slurmrecover.checkpoint.state.fingerprint import Fingerprint
from slurmrecover.checkpoint.state.jax_resume import IgnoredRestore
from slurmrecover.errors import CheckpointError

SLOW_SECONDS = 3600.0
_SECONDS_THAT_WAIT_RETRIES = 10.0
_SECONDS_FOR_RENEWAL = 0.5
_SECONDS_FOR_UPLOADS = 86400.0


class Session:
    """Knows which step the state is at, and begins and ends attempts. `Checkpointer` and its loops use it."""

    def __init__(self, job: JobContext) -> None:
        self.job = job
        self.snapshotter: Snapshotter | None = None  # while an attempt is under way
        self.watch: LoopWatch | None = None  # of the last `StepLoop`
        self.next_step: int | None = None  # while the state is known to be that before this step
        self.latest_step: int | None = None  # that was restored or taken; -1 if there was none to restore
        self.in_step: int | None = None  # that a `StepLoop` has begun last, until it has run to its end
        self.steps_run = -1  # by the last loop that did
        self.quiet_until: float = 0  # the next step at whose end the loop has anything to do
        self.generators: dict[str, Any] | None = None  # as they were restored
        self.is_partial = False  # the last restore loaded only some keys
        self._is_unused = True
        self._seconds_for_renewal = _SECONDS_FOR_RENEWAL

    def restore(self, only: Collection[object] | None, step: int | str | None, to_write: bool) -> int | None:
        """A restore alone takes no lock, so that an evaluation can read a live job's folder."""
        job = self.job
        if self._is_unused:
            job.fingerprint = Fingerprint(job.state)  # it may have been filled since we were made
        job.ranks.together(self._end_attempt)
        if to_write:
            job.owner.lock()
        job.ignored_restore = IgnoredRestore(job.state) if "jax" in sys.modules else None
        restored, self.generators = resume(job, only, step, is_first=self._is_unused, goes_on=to_write)
        if job.ignored_restore and restored is not None:
            job.ignored_restore.note_restore()
        self.steps_run, self.in_step, self.latest_step, self.is_partial = -1, None, None, job.owner.origin is None
        if not self.is_partial:
            self.latest_step = NO_STEP if restored is None else restored
            self.next_step, self._is_unused = self.latest_step + 1, False
        job.progress.note_restore()
        return restored

    def begin_at(self, step: int, origin: Origin) -> None:
        """The state before that step has come from elsewhere. The folder's later steps are pinned."""
        job = self.job
        job.ranks.together(job.keeper.settle)
        job.owner.origin = origin
        job.owner.pin_after(step - 1)
        job.guard.begin(job.state)
        job.announcer.start(job.keeper, f"saving in {job.folder.path}", why_no_copies(job))
        self.latest_step, self.next_step, self._is_unused = step - 1, step, False

    def default_step(self) -> int:
        if self.in_step is not None:
            return self.in_step
        return 0 if self.latest_step is None else self.latest_step + 1

    def planned(self, step: int) -> SaveRequest:
        """With `keep_every`, `steps()` counts the steps that are done. Another loop reaches or passes a multiple."""
        if not (every := self.job.settings.keep_every):
            is_kept = False
        elif self.in_step is not None:
            is_kept = (step + 1) % every == 0
        else:
            is_kept = step % every == 0 or step // every > max(0, self.latest_step or 0) // every
        return SaveRequest(is_planned=True, is_periodic=is_kept)

    def is_renewing_copies(self) -> bool:
        """On any rank, so that an attempt would have to wait. Only the first call gives them a little time."""
        if self.snapshotter or not self.job.network.makes_copies:
            return False
        (renewal := self.job.network.renewal).join(self._seconds_for_renewal)
        self._seconds_for_renewal = 0.0
        return not self.job.ranks.all(not renewal.is_busy)

    def begin_attempt(self) -> Snapshotter:
        """Returns the attempt under way, or begins one."""
        job = self.job
        if self.snapshotter is None:
            job.network.renewal.join()  # the keepers are about to write and free what they hold
            if is_new := job.owner.origin is None:
                if job.settings.init_from and self.latest_step is None and not self.is_partial:
                    raise CheckpointError("init_from has not been loaded; call restore() before the first step.")
                job.ranks.together(job.keeper.settle)  # what a dead run has left in memory is a run too
            attempt = job.owner.begin_attempt()
            if is_new:
                job.guard.begin(job.state)
                job.announcer.start(job.keeper, f"saving in {job.folder.path}", why_no_copies(job))
            self.snapshotter, self._is_unused = Snapshotter(job, attempt), False
        return self.snapshotter

    def snapshot(self, step: int, to_file: bool = False) -> None:
        save = self.planned(step)
        self._take_now(step, save if to_file or save.is_periodic else None)

    def save(self, step: int, save: SaveRequest) -> None:
        self._take_now(step, save._replace(is_asked=True)).check_saved(step)

    def _take_now(self, step: int, save: SaveRequest | None) -> Snapshotter:
        snapshotter, self.next_step, self.quiet_until = self.begin_attempt(), None, 0
        is_ready = snapshotter.agree(step, save, Vote(lowest_step=step, highest_step=step), waits=True)
        vote, latest = snapshotter.table.vote, snapshotter.table.latest
        if vote.lowest_step != vote.highest_step:
            named = f"from {vote.lowest_step} to {vote.highest_step}"
            raise CheckpointError(f"The ranks passed different steps, {named}; pass the same on all.")
        if step < latest.step:
            raise CheckpointError(f"Step {step} comes before step {latest.step}; step numbers must increase.")
        if is_ready and step == latest.step and (latest.is_asked or snapshotter.copier.has_state_changed()):
            # Within an attempt a step has one state, or ranks could be left with different ones.
            self.job.ranks.together(self._end_attempt)
            return self._take_now(step, save)
        if is_ready:
            if latest.step == NO_STEP:
                self.job.owner.pin_after(step)
            self.take(snapshotter, step, save)
        return snapshotter

    def take(self, snapshotter: Snapshotter, step: int, save: SaveRequest | None) -> None:
        if save and save.is_planned and snapshotter.table.vote.is_hook_behind:
            with self.slow(_SECONDS_FOR_UPLOADS):
                self.job.announcer.warn_once(
                    "on_durable cannot keep up, so each save now waits for it, or the disk would fill; save less often"
                )
                self.job.ranks.together(self.job.hook.await_room if self.job.hook else lambda: None)
        snapshotter.take(step, save)
        self.latest_step = step if snapshotter.last_step == step else self.latest_step

    def wait(self, is_last: bool = False) -> None:
        """A folder that fails is tried for a few seconds, and at a run's end for its whole timeout."""
        if self.snapshotter:
            self.quiet_until = 0
            self.snapshotter.wait(math.inf if is_last else min(_SECONDS_THAT_WAIT_RETRIES, self.job.folder.timeout))

    def stop_if_asked(self, step: int) -> None:
        """The step is on disk before the daemon is told, so that a move can lose nothing."""
        job = self.job
        if not job.daemon.must_stop:
            return
        with self.slow():
            try:
                if not (self.snapshotter and self.snapshotter.is_being_saved(step)):
                    self.save(step, SaveRequest())
                self.wait()
            except CheckpointError as error:
                job.daemon.has_declined = True
                job.announcer.warn_once(f"this job is asked to move, but step {step} cannot be saved: {error}")
                return
            job.announcer.say(f"saved step {step}, and waiting to be restarted.")
            job.daemon.stand_still()

    def slow(self, seconds: float = SLOW_SECONDS) -> contextlib.AbstractContextManager[None]:
        return self.watch.slow(seconds) if self.watch else contextlib.nullcontext()

    def warn_of_finished_run(self, loop: str, step: int) -> None:
        finished = f"the run in {self.job.folder.path} has finished step {step}"
        self.job.announcer.warn_once(f"{loop} has nothing to do, since {finished}; give a new run a new folder")

    def await_hook(self) -> None:
        if hook := self.job.hook:
            with self.slow(_SECONDS_FOR_UPLOADS):
                if (origin := self.job.owner.origin) and origin.parent and not origin.other_jobs_newest:
                    hook.add_left_over()  # a run that has nothing to do begins no attempt, which would
                hook.finish()

    def close(self, failed: bool) -> None:
        self.job.ranks.close(failed)
        try:
            self._end_attempt(failed)
            if not failed:
                self.await_hook()
        finally:
            self.job.owner.unlock()

    def _end_attempt(self, failed: bool = False) -> None:
        ended, self.snapshotter, self.next_step, owner = self.snapshotter, None, None, self.job.owner
        try:
            if ended:
                if ended.last_step != NO_STEP:  # the state descends from that, so it may be saved without a restore
                    owner.origin = Origin(Snapshot(ended.attempt, ended.last_step), ended.attempt)
                elif owner.origin:
                    owner.origin = Origin(owner.origin.parent, ended.attempt)
                ended.close(failed)
        finally:
            self.job.disconnect()
