"""Runs a job again although no fault has hit it: after a failure (`retry=N`), and at its time limit (`continue=N`).

Both are recoveries at the owner's request, which get no fence and no priority. Without a fence there is no lock, so
one node alone begins them: the job's first, or under a launcher the one with rank 0. A launcher retries its step by
itself, and only has that recorded here.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.incidents import synthetic_faults
from slurmrecover.core.model.actions import (
    Action,
    AwaitTimeLimit,
    LocalJob,
    Note,
    Outcome,
    RecordFailure,
    Result,
    ReviewEnd,
)
from slurmrecover.core.model.anomalies import plain
from slurmrecover.core.model.events import StepReported
from slurmrecover.core.model.faults import FAILURE, TIME_LIMIT
from slurmrecover.core.model.job_history import Interruption, continuations_of, last_failure
from slurmrecover.core.model.options import parse_options
from slurmrecover.core.model.retry import Failure, Verdict, judge
from slurmrecover.core.model.slurm import JobOutcome, JobRecord, RunLimits, job_outcome
from slurmrecover.core.model.state import Job, NodeState, Policy, RestartReason
from slurmrecover.core.recovery import eligibility
from slurmrecover.core.recovery import machine as recovery

_REQUEUE_SECONDS = 10.0  # that are left after the grace
_LONGEST_DEFAULT_GRACE = 300.0


def watch_time_limits(state: NodeState) -> Iterator[Action]:
    for job in state.jobs.values():
        if job.continuations and not (job.awaits_limit or job.ending) and (job.is_first_node or job.has_rank_0):
            job.awaits_limit = True
            yield AwaitTimeLimit(job.id)


def grace_before_limit(policy: Policy, record: JobRecord, limits: RunLimits) -> float:
    """A step must end and be written in it. That ends it early, so by default it is long."""
    asked, limit = parse_options(record.comment).grace, limits.seconds or 0.0
    usual = max(policy.default_grace, min(limit / 10, _LONGEST_DEFAULT_GRACE))
    return max(0.0, min(usual if asked is None else asked, policy.max_grace, limit / 2 - _REQUEUE_SECONDS))


def seconds_until_save(policy: Policy, record: JobRecord, limits: RunLimits) -> float:
    """Infinite while that is open, as for a job that is suspended, whose end will move."""
    if record.state != "RUNNING" or limits.seconds_left is None or not limits.seconds or limits.is_preempted:
        return math.inf
    return limits.seconds_left - grace_before_limit(policy, record, limits) - _REQUEUE_SECONDS


def can_be_asked_to_save(job: Job, record: JobRecord) -> bool:
    """From this node. Any other job runs up to its limit, and is requeued from its epilog."""
    leads = job.has_rank_0 and not job.is_idle if job.launcher_state else job.is_first_node
    return leads and not (job.hit or job.ending) and eligibility.can_save(job, record)


def on_time_limit(state: NodeState, job: Job, result: Result, now: float) -> Iterator[Action]:
    if result.outcome is not Outcome.DONE or result.limits is None:
        return
    [local_job] = result.local_jobs
    if job.attempt in (None, local_job.record.restarts) and can_be_asked_to_save(job, local_job.record):
        grace = grace_before_limit(state.policy, local_job.record, result.limits)
        yield from _continue(state, job, local_job, now, grace)
    else:
        job.awaits_limit = False


def on_epilog(job: Job) -> Iterator[Action]:
    """It waits there for the review, since a job's dependents start once it has left."""
    may_retry = job.retries and job.failed_at is not None and not job.launch
    if (
        job.is_first_node
        and (may_retry or job.continuations)
        and not (job.hit or job.is_under_review or job.may_have_lost_a_node)
    ):
        job.is_under_review = True
        yield ReviewEnd(job.id)


def may_be_retried(job: Job, record: JobRecord) -> bool:
    """Its script has failed. One that exits with 0 has dealt with its step's failure, as a launcher has."""
    outcome = job_outcome(replace(record, step_failed=False), _attempt(job, record), told_to_stop=False)
    return bool(job.retries and not job.launch and outcome is JobOutcome.FAILED)


def on_review(state: NodeState, job: Job, result: Result, now: float) -> Iterator[Action]:
    was_under_review, job.is_under_review = job.is_under_review, False
    if result.outcome is not Outcome.DONE or job.hit or not was_under_review:
        return
    [local_job] = result.local_jobs
    record = local_job.record
    if record.has_timed_out and job.continuations and record.restarts == _attempt(job, record):
        yield from _continue(state, job, local_job, now, grace=0.0)
    elif result.failure and may_be_retried(job, record) and _is_leader(record):
        limit = min(job.retries, max(state.policy.most_restarts, state.policy.restarts))
        failure = judge(result.failure, last_failure(record.admin_comment), limit, record)
        incident = synthetic_faults.of_job(state, FAILURE, "Failure", failure.cause, job, now)
        yield from recovery.begin(
            state, incident, incident.cause, local_job, now, RestartReason.FAILED, failure=failure
        )


def _continue(state: NodeState, job: Job, local_job: LocalJob, now: float, grace: float) -> Iterator[Action]:
    record, number = local_job.record, continuations_of(local_job.record) + 1
    if not _is_leader(record):
        return
    is_spent = number > job.continuations
    refusal = f"it has reached its limit of continuations ({job.continuations})" * is_spent or eligibility.refusal(
        state.policy, record
    )
    if refusal:
        job.continuations = 0
        text = f"Job {record.whole} ends at its time limit: {refusal}."
        yield Note("job.not-continued", text, job=job.id, uid=job.uid)
        return
    incident = synthetic_faults.of_job(
        state, TIME_LIMIT, "Time limit", f"continuation {number} of {job.continuations}", job, now
    )
    reason = RestartReason.TIME_LIMIT
    yield from recovery.begin(state, incident, incident.cause, local_job, now, reason, continuation=(number, grace))


def _is_leader(record: JobRecord) -> bool:
    """Each component of a heterogeneous job has a first node."""
    return "+" not in record.target.removesuffix("+0")


def _attempt(job: Job, record: JobRecord) -> int:
    return record.restarts if job.attempt is None else job.attempt


def on_step_report(state: NodeState, job: Job, event: StepReported, now: float) -> Iterator[Action]:
    """A launcher's failure is a user's word, so it is only recorded."""
    job.has_rank_0 = event.has_rank_0
    if event.failure and is_unrecorded(job, event.launch):
        job.recorded_launch, job.is_under_review = event.launch, True
        story = _story(state, job, event.launch, event.failure, state.epoch + now)
        text = f"In job {job.id}, {story.headline}: {story.cause}. {story.outcome}"
        yield Note("job.step-failed", text, job=job.id, uid=job.uid, story=story)
        yield RecordFailure(job.id, story)


def is_unrecorded(job: Job, launch: int) -> bool:
    return job.recorded_launch < launch == job.launch


def _story(state: NodeState, job: Job, launch: int, failure: Failure, wall: float) -> Interruption:
    failure = replace(failure, node=plain(failure.node), error=plain(failure.error))
    return Interruption(
        attempt=job.attempt or 0,
        node=state.node,
        gpu="the node",
        codes=("Failure",),
        cause=failure.cause,
        at=round(wall, 3),
        doubtful=True,
        stopped_at=round(wall, 3) if failure.verdict is Verdict.RETRY else None,
        outcome=f"The step {failure.decision}.",
        launch=launch,
        failure=failure,
    )
