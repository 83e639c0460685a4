"""Whether a job may be restarted, and how often."""

from slurmrecover.core.model.faults import Fault
from slurmrecover.core.model.job_history import entry_for
from slurmrecover.core.model.launch import is_progress
from slurmrecover.core.model.options import Options, parse_options
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.core.model.state import Job, Policy, RestartCount, RestartReason


def refusal(policy: Policy, record: JobRecord, job: Job | None = None) -> str | None:
    """Why not. With `job`, its launcher counts as consent."""
    if job and job.launcher_state:
        return None
    options = parse_options(record.comment)
    if not record.batch:
        return "Slurm can requeue only jobs from sbatch"
    if not record.requeueable:
        return "requeueing is off for it (--no-requeue, or the cluster's default)"
    if policy.needs_opt_in and not options.asked:
        return "this cluster restarts only jobs submitted with --recover or --comment=recover"
    if restart_limit(policy, options, watched=True) == 0:
        return "its restart limit is 0"
    return None


def can_save(job: Job, record: JobRecord) -> bool:
    """It polls this node's daemon, or has asked for a signal."""
    return bool(job.pollers or parse_options(record.comment).signal)


def restart_limit(policy: Policy, options: Options, watched: bool) -> int:
    if options.restarts is not None:
        return min(options.restarts, max(policy.most_restarts, policy.restarts))
    return policy.restarts if watched else min(policy.restarts, policy.blind_restarts)


def count_restart(policy: Policy, job: Job, record: JobRecord, reason: RestartReason, cause: Fault) -> RestartCount:
    """With this one. A job that was held and runs again has been given a new start by a person."""
    options, previous = parse_options(record.comment), entry_for(record.admin_comment, record.restarts - 1)
    counts = reason is RestartReason.HIT and not cause.is_drill
    before = previous.restarts_without_progress if previous and not (previous.acknowledged or previous.held) else 0
    lasted = cause.at - job.since if job.since else cause.wall - (record.started_wall or cause.wall)
    without_progress = 0 if is_progress(job.has_saved, lasted) else before + counts
    is_launched = job.launch and cause.is_synthetic  # a spare, or a node that the launcher has left, sees no progress
    watched = bool(is_launched or job.pollers or job.has_keeper or options.signal or (previous and previous.watched))
    held = counts and without_progress > restart_limit(policy, options, watched)
    turned_away = 1 + (previous.turned_away if previous else 0) if reason is RestartReason.TURNED_AWAY else 0
    return RestartCount(without_progress, watched, held, turned_away)
