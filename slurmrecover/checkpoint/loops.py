"""The two loops that take snapshots by themselves: over a job's steps, and over the pauses of a long kernel."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from slurmrecover.checkpoint.runtime.loop_watch import LoopWatch
from slurmrecover.checkpoint.save.schedule import Costs, Schedule, Timers
from slurmrecover.checkpoint.save.slot_table import NO_STEP, SaveRequest
from slurmrecover.checkpoint.save.vote import Need, Vote
from slurmrecover.checkpoint.session import Session
from slurmrecover.checkpoint.state.fingerprint import walk
from slurmrecover.checkpoint.state.stateful import GlobalGenerators, is_module, own_tensors
from slurmrecover.errors import CheckpointError
from slurmrecover.monitor.heartbeat import STEP

_SECONDS_BETWEEN_VOTES = 0.5  # of a kernel's ranks


class StepLoop:
    """Restores, and then snapshots between steps. Whoever runs the steps calls `begin_step` and `end_step` in turn.

    With a `total`, the last step is saved, and waited for.
    """

    def __init__(self, session: Session, total: float = math.inf) -> None:
        self._session, self._last, self._job = session, total - 1, (job := session.job)
        if session.is_partial:
            job.announcer.warn_once("restore(only=...) has loaded a part of the state, so steps() now loads all of it")
        if session.next_step is None:
            session.restore(None, None, to_write=True)
        elif session.generators:
            GlobalGenerators().load_state_dict(session.generators)  # a loader's new iterator has drawn from them
        elif session.latest_step == NO_STEP:
            job.guard.begin(job.state)  # the script may have loaded its first weights since
        self.first, session.next_step, session.generators = session.next_step or 0, None, None
        if self.first >= max(1, total):
            session.warn_of_finished_run(f"steps({total})", self.first - 1)
            job.ranks.together(session.await_hook)
        self._schedule = Schedule(job.settings, job.ranks.size, self.first - 1, not job.keeper.fallback_reason)
        self.watch = session.watch = LoopWatch(job, self.first)
        self.counter = job.progress.begin_loop(self.first)
        session.quiet_until = self.first
        job.ranks.clear_timer()

    def begin_step(self, step: int) -> None:
        self._session.in_step = self.watch.cells[STEP] = self.counter[0] = step

    def end_step(self, step: int) -> None:
        session, ranks, schedule, watch = self._session, self._job.ranks, self._schedule, self.watch
        if ranks.is_due:
            ranks.settle()
            session.quiet_until = min(session.quiet_until, ranks.vote_step)
        if step < session.quiet_until:
            return
        watch.stopwatch.end_step()
        self._job.progress.note_step()
        if step == self._last:
            session.save(step, session.planned(step))
            session.wait(is_last=True)
            # Together, or the other ranks would wait for rank 0 in a collective of the job's, which has a timeout.
            ranks.together(session.await_hook)
        else:
            self._between_steps(step)
        next_vote = min(schedule.next_step, self._job.daemon.next_step, self._last)
        due = min(watch.after_step(step, next_vote), next_vote)
        if next_vote > step + 1:
            ranks.set_timer(min(schedule.deadline, self._job.daemon.deadline), lambda: watch.cells[STEP])
        is_busy = session.snapshotter and session.snapshotter.has_pending_work
        session.quiet_until = step if is_busy else min(due, ranks.vote_step, schedule.slowdown.last_step)

    def _between_steps(self, step: int) -> None:
        job, schedule, snapshotter = self._job, self._schedule, self._session.snapshotter
        if snapshotter and step == snapshotter.last_step and snapshotter.copier.has_state_changed():
            job.announcer.warn_once(
                "the state has changed after a save in the same step; make that the step's last call"
            )
        if step == schedule.slowdown.last_step:
            schedule.slowdown.end_last_step(step, time.monotonic())
        is_late = step >= job.ranks.vote_step
        listens = is_late or step >= job.daemon.next_step
        seeks_daemon = listens and not job.announcer.is_protected
        if is_late or step >= schedule.next_step:
            self._snapshot_on_schedule(step)
            job.ranks.clear_timer()
        elif snapshotter and (seeks_daemon or (snapshotter.has_pending_work and schedule.is_time_to_look(step))):
            snapshotter.look()
        if listens:
            job.daemon.listen(step)
        self._session.stop_if_asked(step)
        schedule.set_caution(step, job.daemon.caution)

    def _snapshot_on_schedule(self, step: int) -> None:
        """Skips a snapshot rather than stall the job, unless it is one to persist."""
        session, schedule = self._session, self._schedule
        if step < schedule.persist_step and session.is_renewing_copies():
            schedule.next_step = step + 1
            return
        snapshotter, save = session.begin_attempt(), session.planned(step)
        is_due, by_steps = step >= schedule.persist_step, bool(self._job.settings.snapshot_every.steps)
        ours = schedule.propose(step, snapshotter.copier.costs)
        is_ready = snapshotter.agree(step, save if is_due else None, ours, waits=is_due, awaits_copy=by_steps)
        vote = snapshotter.table.vote
        persists = is_due or vote.persist_overdue_by >= 0
        if is_taken := is_ready and step >= snapshotter.last_step and (persists or not vote.too_early):
            session.take(snapshotter, step, save if persists else None)
        schedule.advance(step, vote, is_taken, persists and snapshotter.is_being_saved(step))


def run_steps(session: Session, total: int) -> Iterator[int]:
    """A `StepLoop` as a generator."""
    if not hasattr(total, "__index__"):
        raise CheckpointError(f"steps() takes the run's total number of steps as an integer, not {total!r}.")
    if total <= session.steps_run or session.in_step is not None:
        raise CheckpointError(
            f"steps({total}) cannot follow the steps() before it, since it counts the whole run; call it once "
            "with all epochs' steps and take the epoch from the step, or call restore() first to roll back."
        )
    loop, ranks = StepLoop(session, total), session.job.ranks
    with contextlib.closing(loop.watch) as watch:
        cells, counter = watch.cells, loop.counter
        for step in range(loop.first, total):
            # After a step the caches are cold, and each call costs microseconds. So a quiet step makes none.
            session.in_step = cells[STEP] = counter[0] = step
            yield step
            if step >= session.quiet_until or ranks.is_due:
                loop.end_step(step)
    session.job.progress.end_loop()
    session.steps_run, session.next_step, session.in_step = total, max(loop.first, total), None


class KernelLoop:
    """When a long kernel pauses for a snapshot, which counts as a step. The ranks vote while their GPUs work on."""

    def __init__(self, session: Session) -> None:
        job = session.job
        self._session, self.daemon = session, job.daemon
        self._timers = Timers(job.settings, job.ranks.size, not job.keeper.fallback_reason)
        self._costs = Costs(0.0, 0.0, direct=False)
        self._need, self._is_over, self._voted_at = Need.NOTHING, False, time.monotonic()
        self._timers.note_taken(persisted=False)

    @classmethod
    def of(cls, session: Session, last: "KernelLoop | None") -> "KernelLoop":
        """The last one goes on within an attempt, so that many short kernels add up."""
        settings = session.job.settings
        if session.in_step is not None:
            raise CheckpointError(
                "A kernel cannot be saved inside a step of steps(); loop on the kernel's runs instead."
            )
        if session.latest_step is None:
            raise CheckpointError("The state has not been restored; call restore() before the loop over the kernel.")
        if settings.snapshot_every.steps or settings.persist_every.steps:
            raise CheckpointError(
                'A kernel has no steps; give snapshot_every and persist_every as durations, like "1m".'
            )
        return last if last and last.daemon is session.job.daemon else cls(session)

    def contents(self) -> list[Any]:
        """All that the state holds, with its modules' tensors."""
        found = [value for _, value in walk(self._session.job.state)]
        return found + [tensor for each in found if is_module(each) for tensor in own_tensors(each).values()]

    def is_time_to_stop(self, has_ended: bool, heeds_timer: bool, is_asked: bool) -> bool:
        """Whether to pause, or all ranks' work has ended. A rank that has ended votes on until then."""
        need = Need.FILE if is_asked else self._timed_need() if heeds_timer else Need.NOTHING
        if not (has_ended or need) and time.monotonic() < self._voted_at + _SECONDS_BETWEEN_VOTES:
            return False
        vote = self.daemon.poll_and_agree(Vote(has_kernel_ended=has_ended, kernel_need=need))
        self._need = Need.ANSWER if self.daemon.awaits_answer else Need(vote.kernel_need)
        self._is_over, self._voted_at = bool(vote.has_kernel_ended), time.monotonic()
        self._timers.caution = self.daemon.caution
        return bool(self._need or self._is_over)

    def _timed_need(self) -> Need:
        if self._timers.seconds_to_persist(self._costs, self._costs.stall + _SECONDS_BETWEEN_VOTES) <= 0:
            return Need.FILE
        return Need.SNAPSHOT if self._timers.seconds_left(self._costs) <= 0 else Need.NOTHING

    def take(self) -> bool:
        """Does what the ranks have stopped for. Returns whether some may have work left."""
        if self._need:
            session, step, wait_for_blocks = (
                self._session,
                self._session.default_step(),
                time.monotonic() - self._voted_at,
            )
            if self._need < Need.ANSWER:
                session.snapshot(step, to_file=self._need is Need.FILE)
            elif not self.daemon.must_stop:
                self._save_for_restart(step)
            session.stop_if_asked(step)
            costs = session.begin_attempt().copier.costs
            self._costs = costs._replace(stall=costs.stall + wait_for_blocks)
            self._timers.note_taken(self._need >= Need.FILE)
        return not self._is_over

    def _save_for_restart(self, step: int) -> None:
        try:
            self._session.save(step, SaveRequest())
            self._session.wait()
        except CheckpointError as error:
            self._session.job.announcer.warn_once(f"this job is about to be restarted, and cannot save: {error}")
        self.daemon.acknowledge()
