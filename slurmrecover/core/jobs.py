"""Follows each job on this node from its prolog to its epilog."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.health import history
from slurmrecover.core.incidents import attribution, correlate, dead_nodes
from slurmrecover.core.model.actions import (
    Action,
    AmendHistory,
    Note,
    OnJobEnd,
    OnJobRestart,
    Recheck,
)
from slurmrecover.core.model.events import (
    JobEnded,
    JobReported,
    JobSeen,
)
from slurmrecover.core.model.options import parse_options
from slurmrecover.core.model.state import Incident, Job, NodeState, RepairPhase
from slurmrecover.core.queries import asked_to_stand_still, asked_to_stop
from slurmrecover.core.recovery import machine as recovery
from slurmrecover.core.recovery import migration, reruns, summary
from slurmrecover.core.repair import machine as repair


def on_seen(state: NodeState, event: JobSeen, now: float) -> Iterator[Action]:
    job = state.jobs.get(event.job)
    if job is None or event.attempt not in (None, job.attempt):
        job = state.jobs[event.job] = Job(event.job, event.uid, event.gpus, event.attempt, now * event.starting)
        job.is_first_node, job.node_list, job.prolog_at = event.is_first_node, event.node_list, job.since
        if event.starting:
            history.count(state, "allocations")
            for fault in event.known_bad:
                yield from correlate.on_fault(state, replace(fault, at=now))
            yield from _on_job_start(state, job)
        if job.attempt and job.is_first_node:  # also where Slurm has skipped its prolog
            yield OnJobRestart(job.id)
    if event.options:
        options, job.is_first_node = parse_options(event.options), event.is_first_node
        job.retries, job.continuations = options.retries, options.continuations
        job.node_list = job.node_list or event.node_list
    if event.failed and job.failed_at is None:
        job.failed_at = now
        yield from attribution.ask_about_failures(state)
    if event.ending:
        job.ending = True
        yield from dead_nodes.on_epilog(job, now)
        yield from reruns.on_epilog(job)
        yield from correlate.start_resets_that_can_wait(state, now)


def on_report(state: NodeState, event: JobReported) -> Iterator[Action]:
    job = state.jobs.get(event.job)
    if event.stands_still and not asked_to_stand_still(state, event.job):
        return
    if job and (event.stands_still or (job.launcher_state and event.acknowledged)):
        job.acknowledged = True  # the launcher hears of it at once
        for each in state.recoveries_of(job.id):
            each.acknowledged = True
        if job.continuations and event.acknowledged and not state.recoveries_of(job.id):
            yield AmendHistory(job.id, True, None, False)  # the node with rank 0 may be waiting for it
    else:
        is_due = event.in_place or asked_to_stop(state, event.job) is not None
        launch = job.launch if job and event.in_place else 0
        yield AmendHistory(event.job, event.acknowledged, event.resumed_step, is_due, launch)


def _on_job_start(state: NodeState, job: Job) -> Iterator[Action]:
    for incident in _parked_under(state, job):
        if incident.phase is RepairPhase.CLOSED:
            # A recent one may yet explain the failure of another job.
            if incident.pci is not None and job.since - incident.last_at > state.policy.blame_window:
                del state.incidents[incident.subject]
        elif incident.drained_at is not None:  # without PrologFlags=Alloc, a prolog can run days after a drain
            yield Recheck(incident.id)
    yield from migration.check_at_prolog(state, job)


def _forget_what_a_job_has_disproved(state: NodeState, job: Job) -> None:
    """A repair that was withheld is no longer due once a later job has run on the part to a good end."""
    # A launcher is refused such a part, so its job has only been idle there.
    has_done_well = job.ending and job.failed_at is None and not (job.hit or job.launch)
    for incident in _parked_under(state, job) if has_done_well else ():
        if incident.phase is RepairPhase.WITHHELD and incident.drained_at is None and incident.last_at < job.since:
            del state.incidents[incident.subject]


def _parked_under(state: NodeState, job: Job) -> list[Incident]:
    parked = (each for each in state.incidents.values() if repair.is_parked(each) and not each.surveying)
    return [each for each in parked if each.pci is None or not each.indexes.isdisjoint(job.gpus)]


def on_end(state: NodeState, event: JobEnded, now: float) -> Iterator[Action]:
    job = state.jobs.pop(event.job, None)
    problem = recovery.flush_remark(state, event.flush_problem)
    remarks = (problem,) if problem else ()
    if job:
        _forget_what_a_job_has_disproved(state, job)
        history.on_job_end(state, job, now)
    if job and job.attempt and job.is_first_node and not job.hit:
        yield OnJobEnd(job.id, job.attempt)
    story, incident, name = None, None, str(event.job)
    if job and job.story:
        story = replace(job.story, saved_step=event.saved_step, remarks=job.story.remarks + remarks)
        name = job.name or name
    elif job and job.hit and (under_way := state.recoveries_of(event.job)):
        under_way[-1].saved_step = event.saved_step
        under_way[-1].remarks += remarks
        story, incident, name = summary.story(under_way[-1]), under_way[-1].incident, under_way[-1].record.whole
    if problem or (story and event.saved_step is not None):
        text = problem or f"Flushed job {name}'s snapshot of step {event.saved_step}."
        code = "job.not-flushed" if problem else "job.flushed"
        yield Note(code, text, incident, event.job, job.uid if job else None, story)
