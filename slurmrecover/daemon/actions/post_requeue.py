"""Looks after a job once it has been requeued, on whichever node it then runs."""

import asyncio
import random
from functools import reduce

from msgspec.structs import replace

from slurmrecover.core.model.actions import AmendHistory, OnJobEnd, Outcome, RecordAnomalies, RecordFirstStep, Result
from slurmrecover.core.model.anomalies import read_anomalies, with_anomalies
from slurmrecover.core.model.job_history import Interruption, entry_for, notice_of, with_entry
from slurmrecover.core.model.slurm import TOP_PRIORITY, JobRecord, fence_name
from slurmrecover.core.recovery import checks, first_step
from slurmrecover.daemon.context import Context
from slurmrecover.daemon.waiting import looks, now

_HISTORY_SECONDS = 30.0
_WRITES = 5
_HOOK_SECONDS = 1200.0  # a site's own prolog or epilog can be slow


class PostRequeue:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._slurm = context.slurm

    async def amend_history(self, amendment: AmendHistory) -> Result:
        self._context.gate.check("requeue", is_asked=True)
        resumed = amendment.resumed_step is not None
        async for _ in looks(now() + _HISTORY_SECONDS, shortest=0.02, longest=2.0):
            job = await self._slurm.job(amendment.job)
            entry = checks.entry_to_amend(job, amendment) if job else None
            if job is None or (entry is None and not amendment.entry_is_due):
                return Result(Outcome.GONE)
            # A leader that has taken its boost back is about to write, and would be overwritten.
            if entry is None or (resumed and entry.boosted and not entry.outcome and job.priority != TOP_PRIORITY):
                continue
            self._context.gate.check("requeue", is_asked=entry.was_asked)
            if resumed and entry.resumed_step == amendment.resumed_step:
                return Result(Outcome.DONE)
            said = replace(entry, acknowledged=amendment.acknowledged, resumed_step=amendment.resumed_step)
            await self._context.write_history(job, said)
            self._context.changed.notify()
            if entry.outcome or not resumed:  # or the leader may have written at the same moment
                return Result(Outcome.DONE)
        return Result(Outcome.TIMEOUT)

    async def record_first_step(self, action: RecordFirstStep) -> Result:
        """It looks again after a write, since another node may have written at the same moment."""
        self._context.gate.check("requeue", is_asked=True)
        stories: tuple[Interruption, ...] = ()
        name = ""
        async for _ in looks(now() + _HISTORY_SECONDS, shortest=0.2, longest=5.0):
            job = await self._slurm.job(action.job)
            entries = first_step.entries_for(job.admin_comment, action) if job else []
            if job is None or not (entries or action.launch):  # a restart in place is recorded after it
                break
            if entries and all(each.outcome for each in entries):
                name = job.whole
                stories = tuple(first_step.timed(each, action) for each in entries if each.is_restart)
                if all(each in entries for each in stories):
                    break
                self._context.gate.check("requeue", is_asked=stories[0].was_asked)
                if first_step.may_write(job, action):
                    await self._slurm.set_admin_comment(job, reduce(with_entry, stories, job.admin_comment))
            if not (job.running or job.queued or job.completing):
                break
        return Result(Outcome.DONE if stories else Outcome.GONE, name, stories=stories)

    async def record_anomalies(self, action: RecordAnomalies) -> Result:
        """All of a job's nodes may write at once, and the last wins. So each looks again, until its own are there."""
        await self._context.gate.require("requeue")
        for turn in range(_WRITES):
            if (job := await self._slurm.job(action.job)) is None:
                return Result(Outcome.GONE)
            self._context.gate.check("requeue", job.partition.split(","))
            comment = with_anomalies(job.admin_comment, action.anomalies)
            if read_anomalies(comment) == read_anomalies(job.admin_comment):
                return Result(Outcome.DONE)
            # A recovery's own entries count for more, and could be overwritten.
            if not checks.is_being_recovered(job):
                await self._slurm.set_admin_comment(job, comment)
            await asyncio.sleep(random.uniform(0.2, 0.5) * 2**turn)
        return Result(Outcome.TIMEOUT)

    async def on_job_restart(self, job_id: int) -> Result:
        job = await self._slurm.job(job_id)
        if job is None or (entry := checks.entry_of_requeue(job)) is None:
            return Result(Outcome.GONE)
        if not self._context.may_finish(entry.was_asked):
            return Result(Outcome.WITHHELD)
        try:
            await self._settle_output(job, entry)
        finally:
            if not entry.outcome:
                await self._stand_in_for_the_leader(job_id, entry.attempt)
        return Result(Outcome.DONE)

    async def _settle_output(self, job: JobRecord, entry: Interruption) -> None:
        context, files = self._context, await self._slurm.output_files(job)
        # Slurm has opened the files, and emptied them if it does, by the time that the script runs.
        async for _ in looks(now() + _HOOK_SECONDS, shortest=0.05, longest=1.0):  # this asks no controller
            here = context.state().jobs.get(job.id)
            if here is None or here.ending or await self._slurm.local_pids(job, context.node, "batch"):
                break
        await context.host.handle_output("settle", files, entry.attempt + 1, notice_of(entry, job.whole))

    async def _stand_in_for_the_leader(self, job_id: int, attempt: int) -> None:
        await asyncio.sleep(self._context.config.jobs.takeover)
        job = await self._slurm.job(job_id)
        if job is None or (entry := entry_for(job.admin_comment, attempt)) is None or entry.outcome:
            return
        await self._slurm.delete_reservation(fence_name(replace(job, restarts=attempt).run))
        if entry.boosted and job.shows_boost(entry.nice) and job.restarts == attempt + 1:
            await self._slurm.restore_priority(job, entry.nice)
        job = await self._slurm.job(job_id) or job
        entry = replace(entry, outcome=f"Job {job.whole} restarted.")
        await self._context.write_history(job, entry)

    async def on_job_end(self, action: OnJobEnd) -> Result:
        if not self._context.may_finish(is_asked=False):
            return Result(Outcome.WITHHELD)
        async for _ in looks(now() + _HOOK_SECONDS, longest=5.0):
            job = await self._slurm.job(action.job)
            entry = entry_for(job.admin_comment, action.attempt - 1) if job else None
            ours = (*action.excluded, *(entry.exclusions if entry else ()))
            if job is None or not ours or not (job.queued or job.completing):
                break
            if job.queued:
                # A recovery of this run sets the list itself, and may need that node in it again.
                is_recovered = fence_name(replace(job, restarts=action.attempt).run) in await self._slurm.reservations()
                job = await self._slurm.job(action.job)
                if job and not is_recovered and not entry_for(job.admin_comment, action.attempt):
                    excluded = await self._slurm.excluded(job)
                    await self._slurm.set_excluded(job, [node for node in excluded if node not in ours])
                break
        return Result(Outcome.DONE)
