"""Moves a job off nodes that an admin has drained for maintenance: its ranks save at one step, and it is requeued.

One of the job's daemons is asked, on whichever of its nodes. The nodes' own daemons keep nothing about it.
"""

from collections.abc import Iterator

from slurmrecover.core.incidents import synthetic_faults
from slurmrecover.core.model.actions import Action, AwaitSave, Note, Outcome, Result
from slurmrecover.core.model.faults import EVACUATION
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.core.model.state import Evacuation, Job, NodeState, RestartReason
from slurmrecover.core.recovery import eligibility
from slurmrecover.core.recovery import machine as recovery


def can_save(job: Job, record: JobRecord) -> bool:
    """On a word from this node."""
    return not job.is_idle and eligibility.can_save(job, record)


def on_request(job: Job, evacuation: Evacuation) -> Iterator[Action]:
    job.evacuation = evacuation
    yield AwaitSave(job.id)


def on_ready(state: NodeState, job: Job, result: Result, now: float) -> Iterator[Action]:
    if (evacuation := job.evacuation) is None or job.ending:
        return
    if result.outcome is Outcome.DONE and job.hit:  # since that look. After a restart in place it is still here.
        yield AwaitSave(job.id)
        return
    job.evacuation = None
    if result.outcome is Outcome.DONE:
        incident = synthetic_faults.of_job(
            state, EVACUATION, "Maintenance", evacuation.reason, job, now, evacuation.node
        )
        yield from recovery.begin(state, incident, incident.cause, result.local_jobs[0], now, RestartReason.EVACUATED)
    elif result.detail:
        yield Note("job.not-moved", f"Job {job.id} is not moved: {result.detail}.", job=job.id, uid=job.uid)
