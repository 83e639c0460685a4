"""What a fresh look at a job's record means for its recovery. The daemon's actions look and act, and decide nothing.

A function that returns None says: look again.
"""

import math

from msgspec.structs import replace

from slurmrecover.core.model.actions import AmendHistory, Outcome
from slurmrecover.core.model.job_history import Interruption, entry_for, owners_exclusions, read_history
from slurmrecover.core.model.launch import LauncherState
from slurmrecover.core.model.options import parse_options
from slurmrecover.core.model.slurm import JobOutcome, JobRecord, job_outcome
from slurmrecover.core.model.state import NodeState, Policy, Recovery, RecoveryPhase

# A node refuses a job whose new credential dates from the whole second in which the old one was revoked.
_CREDENTIAL_SECONDS = 1.05
# Past this, the controller may have sent a node the revocation again, with a later date.
_RESEND_SECONDS = 5.0
_AFTER_A_STEP = (LauncherState.ENDED, LauncherState.FAILED)
_CALLS_A_STAGE = 10  # that a leader makes, at most


def outcome_of(recovery: Recovery, job: JobRecord | None) -> JobOutcome:
    attempt = recovery.record.restarts
    if job and recovery.continuation and job.has_timed_out and job.restarts == attempt:
        return JobOutcome.FAILED
    return job_outcome(job, attempt, recovery.acknowledged if recovery.save.may_finish else recovery.told_to_stop)


def has_moved_on(recovery: Recovery, job: JobRecord) -> bool:
    """It ran again, and has been requeued since by something else."""
    return job.restarts > recovery.record.restarts + 1


def is_forgotten(recovery: Recovery, job: JobRecord | None) -> bool:
    """After its requeue. Slurm would show the dead run as RUNNING until its batch host next registers."""
    return job is not None and job.restarts <= recovery.record.restarts


class Follower:
    """Watches another node's recovery of the same run, for a stage at which it has stalled."""

    def __init__(self, policy: Policy, recovery: Recovery, now: float) -> None:
        asked = parse_options(recovery.record.comment).grace
        self._grace = min(policy.default_grace if asked is None else asked, policy.max_grace)
        self._recovery, self._takeover, self._since = recovery, policy.takeover, now
        self._stage: tuple[bool, bool] | None = None

    def see(self, job: JobRecord | None, now: float, latency: float) -> Outcome | None:
        """A controller that took `latency` to answer is as slow for the leader."""
        attempt = self._recovery.record.restarts
        if job is None or outcome_of(self._recovery, job) is JobOutcome.ENDED:
            return Outcome.DONE
        entry, is_requeued = entry_for(job.admin_comment, attempt), job.restarts > attempt
        if (entry and entry.outcome) or (job.running and is_requeued):
            return Outcome.DONE
        if (is_requeued, job.completing) != self._stage:
            self._stage, self._since = (is_requeued, job.completing), now
        patience = self._takeover + _CALLS_A_STAGE * latency + (self._grace if entry and not is_requeued else 0)
        is_late = now - self._since > patience
        return Outcome.TIMEOUT if is_late and not (is_requeued and job.completing) else None


def with_suspicion(job: JobRecord, story: Interruption) -> Interruption | None:
    """The leader's entry, if ours distrusts more. It knows only its own node's fault, which may be the milder one."""
    entry, suspect = entry_for(job.admin_comment, story.attempt), story.suspect_since or math.inf
    return replace(entry, suspect_since=suspect) if entry and (entry.suspect_since or math.inf) > suspect else None


def saved(state: NodeState, recovery: Recovery, job: JobRecord | None) -> Outcome | None:
    entry = entry_for(job.admin_comment, recovery.record.restarts) if job else None
    if state.recoveries.get(recovery.key, recovery).acknowledged or (entry and entry.acknowledged):
        return Outcome.DONE
    here = state.jobs.get(recovery.record.id)
    # A launcher's own step outlives the one that has saved and exited.
    exits = not (recovery.save.script_saves or recovery.save.is_optional)
    has_exited = exits and here and here.launcher_state in _AFTER_A_STEP
    return None if outcome_of(recovery, job) is JobOutcome.RUNNING and not has_exited else Outcome.GONE


def may_expedite(recovery: Recovery) -> bool:
    is_whole = recovery.record.whole == recovery.record.target
    return is_whole and not recovery.restarts.held


def flushed(state: NodeState, recovery: Recovery, job: JobRecord | None, now: float) -> Outcome | None:
    if is_forgotten(recovery, job):
        return Outcome.FORGOTTEN
    if job and (job.running or has_moved_on(recovery, job)):
        return Outcome.ALREADY
    if job is None or not job.completing:
        return Outcome.DONE if job and job.queued else Outcome.GONE
    # Its prolog was heard, so a missing epilog means that its processes live.
    lives = (here := state.jobs.get(recovery.record.id)) and here.since and not here.ending
    is_late = now - recovery.requeued_at > state.policy.stuck_timeout
    return Outcome.STUCK if lives and is_late and RecoveryPhase.UNSTICKING not in recovery.entered else None


def exclusions(recovery: Recovery) -> list[str]:
    """Its owner's own."""
    return owners_exclusions(recovery.record, recovery.allocation)


def earliest_release(recovery: Recovery) -> float:
    return recovery.requeued_at + _CREDENTIAL_SECONDS


def may_start_at(recovery: Recovery) -> float:
    """From 25.11, which alone expedites, each run has credentials of its own."""
    requeued, pending = recovery.requeued_at, recovery.entered[RecoveryPhase.KEEPING_OUTPUT]
    revoked = requeued if pending - requeued < _RESEND_SECONDS else pending
    return 0.0 if recovery.is_expedited else revoked + _CREDENTIAL_SECONDS


def started(recovery: Recovery, job: JobRecord | None) -> Outcome | None:
    if is_forgotten(recovery, job):
        return Outcome.FORGOTTEN
    if job is None or has_moved_on(recovery, job):
        return Outcome.ALREADY if job else Outcome.GONE
    if job.completing and job.node_count == 1 and recovery.is_expedited:  # in our own epilog
        return None
    if not job.queued:
        return Outcome.DONE if job.node_list else Outcome.GONE
    return Outcome.FOREIGN if job.priority == 0 else None


def has_led(recovery: Recovery) -> bool:
    return recovery.fenced or recovery.has_requeued


def is_anothers(recovery: Recovery, job: JobRecord) -> bool:
    """The run's entry and its boost belong to another node's daemon."""
    known = entry_for(job.admin_comment, recovery.record.restarts)
    return known is not None and known.node != recovery.node and not has_led(recovery)


def keeps_our_boost(recovery: Recovery, job: JobRecord) -> bool:
    """Not one that the next run's recovery has inherited."""
    later, placement = entry_for(job.admin_comment, recovery.record.restarts + 1), recovery.placement
    return placement.boosted and job.shows_boost(placement.nice) and not (later and later.boosted and not later.outcome)


def excludes_us(recovery: Recovery, job: JobRecord | None) -> bool:
    return bool(job and job.pending and recovery.placement.exclude_node and not has_moved_on(recovery, job))


def entry_of_requeue(job: JobRecord) -> Interruption | None:
    """Of our requeue that led to this run. For a heterogeneous job, only the first component has it."""
    entry = entry_for(job.admin_comment, job.restarts - 1)
    return entry if entry and "requeue" in entry.phases and "+" not in job.target.removesuffix("+0") else None


def entry_to_amend(job: JobRecord, amendment: AmendHistory) -> Interruption | None:
    if not amendment.launch:
        return entry_for(job.admin_comment, job.restarts - (amendment.resumed_step is not None))
    in_place = [each for each in read_history(job.admin_comment) if each.attempt == job.restarts and each.launch]
    return next((each for each in reversed(in_place) if each.launch == amendment.launch - 1), None)


def is_being_recovered(job: JobRecord) -> bool:
    return any(not each.outcome for each in read_history(job.admin_comment) if each.attempt == job.restarts)
