"""Waits until a job that is to leave an evacuated node can save."""

import math

from slurmrecover.core.model.actions import LocalJob, Outcome, Result
from slurmrecover.core.model.options import parse_options
from slurmrecover.core.model.slurm import maintenance_holds
from slurmrecover.core.recovery import eligibility, evacuation
from slurmrecover.daemon.context import Context
from slurmrecover.daemon.local_jobs import LocalJobs
from slurmrecover.daemon.waiting import looks
from slurmrecover.slurm.room import deadline_obstacle

_MAX_PAUSE = 60.0


async def await_save(context: Context, local_jobs: LocalJobs, job_id: int) -> Result:
    """A job that is still starting shows only later that it can. Slurm is not asked meanwhile."""
    local_job = await local_jobs.one(job_id)

    def is_ready() -> bool:
        job = context.state().jobs.get(job_id)
        return job is None or local_job is None or (not job.hit and evacuation.can_save(job, local_job.record))

    async for _ in looks(math.inf, context.changed, is_ready, 1.0, _MAX_PAUSE):
        if not is_ready():
            continue
        job, local_job = context.state().jobs.get(job_id), await local_jobs.one(job_id)
        if not (job and job.evacuation and local_job and local_job.record.running):
            break
        if not await _is_evacuated(context, job.evacuation.node):
            return Result(Outcome.GONE, f"{job.evacuation.node} is in service again")
        if obstacle := obstacle_for(context, local_job):
            return Result(Outcome.BLOCKED, obstacle)
        if local_job.record.state == "RUNNING":  # a suspended job cannot answer
            return Result(Outcome.DONE, local_jobs=(local_job,))
    return Result(Outcome.GONE)


def obstacle_for(context: Context, local_job: LocalJob) -> str:
    """A launcher's spare is no way out, since the job would still hold the node."""
    record = local_job.record
    refusal = eligibility.refusal(context.state().policy, record)
    if not refusal and record.whole != record.target and not parse_options(record.comment).signal:
        return "a heterogeneous job needs --recover=signal= so that all its components save together"
    return refusal or deadline_obstacle(local_job.allocation.demands)


async def _is_evacuated(context: Context, node: str) -> bool:
    held = (each for _, each, _ in maintenance_holds(await context.gate.reservations(0)))
    return node in held or (await context.slurm.node(node)).is_evacuated
