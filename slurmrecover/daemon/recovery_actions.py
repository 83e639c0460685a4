"""The work of each recovery phase. Each looks before it acts, so it can be repeated after a crash."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from msgspec.structs import replace

from slurmrecover.config import Config
from slurmrecover.core.jobs import Fate, JobRecord, Room, fate, find_room
from slurmrecover.core.messages import AmendTrail, Outcome, RecoveryAction, Result
from slurmrecover.core.state import Recovery
from slurmrecover.core.state import RecoveryPhase as Phase
from slurmrecover.core.trail import entry_for, with_entry
from slurmrecover.daemon.waiting import Bell, looks
from slurmrecover.node.processes import signal_handlers
from slurmrecover.permission import Permission
from slurmrecover.slurm.protocol import TOP_PRIORITY, Slurm

# The fence is a lease: if this daemon dies, the nodes are free again this soon.
_LEASE_MINUTES = 2
_RENEW_SECONDS = 45.0
# A node refuses a job whose new credential dates from the whole second in which the old one was revoked.
_CREDENTIAL_SECONDS = 1.05
# Past this, the controller may have sent a node the revocation again, with a later date.
_RESEND_SECONDS = 5.0
_KILL_SECONDS = 120.0
_ROOM = {Room.SPARE: Outcome.SPARE, Room.OWN_NODES: Outcome.OWN_NODES, Room.NONE: Outcome.NO_ROOM}


class RecoveryActions:
    def __init__(self, config: Config, slurm: Slurm, permission: Permission, changed: Bell) -> None:
        self._settings = config.jobs
        self._may_nudge = config.slurm.nudge
        self._slurm = slurm
        self._permission = permission
        self._changed = changed
        self.by_phase: dict[Phase, Callable[[RecoveryAction], Awaitable[Result]]] = {
            Phase.FENCING: self._fence,
            Phase.NOTIFYING: self._notify,
            Phase.GRACE: self._await_save,
            Phase.REQUEUEING: self._requeue,
            Phase.SETTLING: self._await_final_state,
            Phase.FLUSHING: self._await_pending,
            Phase.PLACING: self._place,
            Phase.HOLDING: self._await_room,
            Phase.RELEASING: self._release,
            Phase.STARTING: self._await_start,
            Phase.FINISHING: self._finish,
        }

    async def _fence(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        self._require(recovery)
        won = await self._slurm.create_fence(_fence_name(recovery), recovery.allocation.nodes, _LEASE_MINUTES)
        return Result(Outcome.DONE if won or action.repeated else Outcome.FOREIGN)

    async def _notify(self, action: RecoveryAction) -> Result:
        recovery, options = action.recovery, action.recovery.options
        self._require(recovery)
        job, steps = await self._look_with_steps(recovery)
        if job is None or _fate(recovery, job) is not Fate.RUNNING:
            return Result(Outcome.GONE, "it has ended already.")
        await self._slurm.set_admin_comment(job, with_entry(job.admin_comment, action.story))
        if options.signal is None:
            return Result(Outcome.DONE, f"Job {job.target}'s stop notice is up.", steps=steps)
        if options.to_batch_shell or steps:
            await self._slurm.signal(job, options.signal, options.to_batch_shell)
        elif not signal_handlers(await self._slurm.local_pids(job, recovery.node), job.uid, options.signal):
            return Result(Outcome.GONE, f"none of its processes here is alive and handles SIG{options.signal}.")
        return Result(Outcome.DONE, f"Sent SIG{options.signal} to job {job.target}.", steps=steps)

    async def _await_save(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        told = set(recovery.saving_steps)
        async for job in self._watch(recovery, recovery.grace, longest=1.0):
            if job and (entry := entry_for(job.admin_comment, action.story.attempt)) and entry.acknowledged:
                return Result(Outcome.DONE)
            if _fate(recovery, job) is not Fate.RUNNING:
                return Result(Outcome.GONE)
            if told and told.isdisjoint(await self._slurm.steps(recovery.record)):
                return Result(Outcome.GONE)
        return Result(Outcome.TIMEOUT)

    async def _requeue(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        if not recovery.told_to_stop:  # a job that we have stopped is brought back in any mode
            self._require(recovery)
        job, steps = await self._look_with_steps(recovery)
        if job is None or _fate(recovery, job) is not Fate.RUNNING:
            return await self._requeue_ended(recovery, job)
        if not job.requeueable:
            return Result(Outcome.FAILED, "its owner has switched requeueing off.")
        # Once requeued, its steps cannot be signalled, and one that ignores SIGTERM would take KillWait.
        await self._slurm.kill_steps(steps)
        await self._slurm.requeue(job, only_if_running=True)
        result = await self._requeue_ended(recovery, await self._look(recovery))
        return Result(Outcome.DONE) if result.outcome is Outcome.ALREADY else result

    async def _requeue_ended(self, recovery: Recovery, job: JobRecord | None) -> Result:
        match _fate(recovery, job):
            case Fate.FAILED if job:
                await self._slurm.requeue(job, only_if_running=False)
                return Result(Outcome.DONE)
            case Fate.REQUEUED:
                return Result(Outcome.ALREADY)
            case Fate.UNCLEAR:
                return Result(Outcome.UNCLEAR)
            case Fate.RUNNING:
                return Result(Outcome.FAILED, "Slurm accepted the request, but it runs on.")
        return Result(Outcome.GONE)

    async def _await_final_state(self, action: RecoveryAction) -> Result:
        async for job in self._watch(action.recovery, self._settings.flush_timeout + _KILL_SECONDS):
            if _fate(action.recovery, job) is not Fate.UNCLEAR:
                return await self._requeue_ended(action.recovery, job)
        return Result(Outcome.TIMEOUT, "it is stuck in COMPLETING.")

    async def _await_pending(self, action: RecoveryAction) -> Result:
        async for job in self._watch(action.recovery, self._settings.flush_timeout + _KILL_SECONDS):
            if job and _waits(job):
                return Result(Outcome.DONE)
            if job is None or not job.completing:
                return Result(Outcome.ALREADY if job and job.running else Outcome.GONE)
        return Result(Outcome.TIMEOUT, "it is stuck in COMPLETING.")

    async def _place(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        cluster = await self._slurm.capacity(recovery.record.partition)
        needs = replace(recovery.allocation, excluded=tuple(_owners_exclusions(recovery)))
        return Result(_ROOM[find_room(cluster, recovery.node, needs)])

    async def _await_room(self, action: RecoveryAction) -> Result:
        async for job in self._watch(action.recovery, self._settings.hold_limit):
            if job is None or not job.pending:
                return Result(Outcome.GONE)
            if (result := await self._place(action)).outcome is not Outcome.NO_ROOM:
                return result
        return Result(Outcome.TIMEOUT)

    async def _release(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        requeued, pending = recovery.entered[Phase.FLUSHING], recovery.entered[Phase.PLACING]
        revoked = requeued if pending - requeued < _RESEND_SECONDS else pending
        nudges = self._may_nudge and recovery.exclude_node
        async with self._slurm.nudge(recovery.record.partition) if nudges else contextlib.nullcontext():
            await asyncio.sleep(revoked + _CREDENTIAL_SECONDS - time.monotonic())
            job = await self._look(recovery)
            if job is None or not (_waits(job) or job.running):
                return Result(Outcome.GONE)
            if not job.running:
                excluded = _owners_exclusions(recovery) + ([recovery.node] if recovery.exclude_node else [])
                await self._slurm.make_eligible(
                    job,
                    excluded if excluded != list(recovery.allocation.excluded) else None,
                    boost=self._settings.boost and job.priority > 0,  # 0 is someone's hold
                    admin_comment=with_entry(job.admin_comment, action.story),
                )
            await self._lift_fence(recovery)
        return Result(Outcome.DONE)

    async def _await_start(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        async for job in self._watch(replace(recovery, fenced=False), self._settings.start_timeout):
            if job and _has_moved_on(recovery, job):
                return Result(Outcome.ALREADY)
            if job and job.node_list and not _waits(job):
                return Result(Outcome.DONE, job.node_list)
            if job is None or not _waits(job):
                return Result(Outcome.GONE)
        return Result(Outcome.TIMEOUT)

    async def _finish(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        await self._lift_fence(recovery)
        if not recovery.fenced and Phase.FLUSHING not in recovery.entered:
            self._require(recovery)
        if (job := await self._look(recovery)) is None:
            return Result(Outcome.GONE)
        if job.priority == TOP_PRIORITY and recovery.record.priority != TOP_PRIORITY:
            await self._slurm.restore_priority(job, recovery.record.nice)
        if job.pending and recovery.exclude_node and not _has_moved_on(recovery, job):
            # The spare went to another job. The drain is enough to keep this one off a bad node.
            await self._slurm.set_excluded(job, _owners_exclusions(recovery))
        await self._slurm.set_admin_comment(job, with_entry(job.admin_comment, action.story))
        return Result(Outcome.DONE)

    async def amend_trail(self, amendment: AmendTrail) -> Result:
        self._permission.require("requeue")
        resumed = amendment.resumed_step is not None
        async for _ in looks(time.monotonic() + 30):
            job = await self._slurm.job(amendment.job)
            entry = entry_for(job.admin_comment, job.restarts - resumed) if job else None
            if job is None or (entry is None and not amendment.entry_is_due):
                return Result(Outcome.GONE)
            # A restarted job waits for the leader's last word, which could otherwise overwrite its own.
            if entry and (entry.outcome or not resumed):
                entry = replace(entry, acknowledged=amendment.acknowledged, resumed_step=amendment.resumed_step)
                await self._slurm.set_admin_comment(job, with_entry(job.admin_comment, entry))
                self._changed.ring()
                return Result(Outcome.DONE)
        return Result(Outcome.TIMEOUT)

    def _require(self, recovery: Recovery) -> None:
        self._permission.require("requeue", recovery.record.partition.split(","))

    async def _look(self, recovery: Recovery) -> JobRecord | None:
        return await self._slurm.job(recovery.record.target)

    async def _look_with_steps(self, recovery: Recovery) -> tuple[JobRecord | None, tuple[str, ...]]:
        return await asyncio.gather(self._look(recovery), self._slurm.steps(recovery.record))

    async def _watch(
        self, recovery: Recovery, seconds: float, longest: float = 15.0
    ) -> AsyncIterator[JobRecord | None]:
        """The job's record, again and again, for as long as this phase may last. Keeps the fence up."""
        renewed = recovery.entered[Phase.FENCING]
        async for _ in looks(recovery.entered[recovery.phase] + seconds, self._changed, longest):
            if recovery.fenced and time.monotonic() - renewed > _RENEW_SECONDS:
                await self._slurm.extend_fence(_fence_name(recovery), _LEASE_MINUTES)
                renewed = time.monotonic()
            yield await self._look(recovery)

    async def _lift_fence(self, recovery: Recovery) -> None:
        if recovery.fenced and Phase.STARTING not in recovery.entered:
            await self._slurm.delete_fence(_fence_name(recovery))


def _fence_name(recovery: Recovery) -> str:
    return f"slurmrecover-{recovery.key}"


def _fate(recovery: Recovery, job: JobRecord | None) -> Fate:
    return fate(job, recovery.record.restarts, recovery.told_to_stop)


def _has_moved_on(recovery: Recovery, job: JobRecord) -> bool:
    """It ran again, and has been requeued since by something else."""
    return job.restarts > recovery.record.restarts + 1


def _waits(job: JobRecord) -> bool:
    return job.pending or job.state in ("REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT")


def _owners_exclusions(recovery: Recovery) -> list[str]:
    """Slurm refuses to change a running job's list, so the node that we added last time is still in it."""
    previous = entry_for(recovery.record.admin_comment, recovery.record.restarts - 1)
    ours = previous.node if previous and previous.excluded else None
    return [node for node in recovery.allocation.excluded if node != ours]
