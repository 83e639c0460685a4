"""Acts before a job is hit: moves it off a GPU that is getting sick, and turns it away from one that is bad."""

from collections.abc import Iterator

from slurmrecover.core.health.precursors import CHECK_FAILED
from slurmrecover.core.model.actions import Action, CheckAtProlog, Note, Outcome, Result, SeekRoom
from slurmrecover.core.model.events import Scored, Subsided
from slurmrecover.core.model.faults import SITE
from slurmrecover.core.model.job_history import entry_for
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.core.model.state import Incident, Job, NodeState, RepairPhase, RestartReason
from slurmrecover.core.recovery import eligibility
from slurmrecover.core.recovery import machine as recovery
from slurmrecover.core.repair import escalation
from slurmrecover.core.repair import machine as repair
from slurmrecover.core.repair.table import Trigger

_DEGRADED, _AILING = 2, 4  # times as many snapshots
_MAX_TURNS = 5  # after which the fault is more likely ours than that of so many nodes
_FRESH_SECONDS = 60.0
_CLOCK_SLACK = 1.0
_WAITING = (RepairPhase.AWAITING_IDLE, RepairPhase.KEPT_OUT)


def caution(state: NodeState, job: Job) -> int:
    """How many times as often the job should take snapshots."""
    is_ailing = any(each.is_early and each.indexes & job.gpus for each in state.open_repairs())
    return _AILING if is_ailing else _DEGRADED if state.is_degraded else 1


def measures(state: NodeState, acts: bool) -> Iterator[str]:
    """In sentences."""
    for incident in state.open_repairs():
        drain = (
            "is drained" if incident.drained_at is not None else "could not be drained" if acts else "is not drained"
        )
        yield f"The node {drain} for {incident.summary}."
    for job in state.jobs.values():
        if acts and caution(state, job) == _AILING and not job.hit:
            yield (
                f"Job {job.id} keeps running until it can be moved, and is asked to take snapshots {_AILING} times as "
                "often."
            )
    if state.is_degraded and acts:
        yield "Jobs here are asked to take snapshots twice as often, and probation after a repair lasts twice as long."
    elif state.is_degraded:
        yield "With mode: act, jobs here would take snapshots more often."
    if state.site_weight is not None:
        yield "Its Weight in Slurm is raised, so other nodes are used first."


def reason_to_move(state: NodeState, job: Job) -> Incident | None:
    """Only under a drain, so that the budget bounds the moves too."""
    if job.hit or job.ending or job.is_idle or not state.policy.moves_jobs:
        return None
    for incident in (each for each in state.incidents.values() if each.drained_at is not None):
        if job.spared_from == incident.id and incident.phase is RepairPhase.AWAITING_LINK:
            return incident
        if incident.phase in _WAITING and incident.is_early and (incident.gpu or incident.cause.kind == SITE):
            is_due, is_on_it = incident.rung in state.policy.rungs, not incident.gpu or incident.indexes & job.gpus
            if is_on_it or (is_due and escalation.waits_for(state, incident, job.id, job.gpus)):
                return incident
    return None


def seek_room(state: NodeState) -> Iterator[Action]:
    for job in state.jobs.values():
        if not job.seeks_room and reason_to_move(state, job):
            job.seeks_room = True
            yield SeekRoom(job.id)


def can_move(state: NodeState, job: Job, record: JobRecord) -> Result | bool:
    """Whether the job could leave without losing work, given room. It may show only later that it can save."""
    refusal = eligibility.refusal(state.policy, record)
    if refusal and not job.launcher_state and job.pollers:
        return Result(Outcome.BLOCKED, refusal)
    return eligibility.can_save(job, record) and (job.has_spare or not refusal)


def on_room(state: NodeState, job: Job, result: Result, now: float) -> Iterator[Action]:
    incident = reason_to_move(state, job)
    if incident is None or result.outcome is Outcome.GONE:
        job.seeks_room = incident is not None
    elif result.outcome is Outcome.SPARE:
        [local_job] = result.local_jobs
        yield from recovery.begin(state, incident, incident.cause, local_job, now, RestartReason.EARLY, result.spares)
    else:
        text = f"Job {job.id} stays on {incident.place}: {result.detail.rstrip('.')}."
        yield Note("job.not-moved", text, incident.id, job.id, job.uid)


def _barring(state: NodeState, job: Job) -> list[Incident]:
    """An ailing part for which the budget has no room stays in use."""
    return [
        each
        for each in state.faulty_parts()
        if each.phase not in (RepairPhase.WITHHELD, RepairPhase.CLAIMING, RepairPhase.RESUMING)
        and not (each.can_wait or each.ports or (each.is_early and each.over_budget))
        and (each.indexes & job.gpus if each.pci else job.gpus)
    ]


def check_at_prolog(state: NodeState, job: Job) -> Iterator[Action]:
    if not job.hit and _barring(state, job):
        job.waits_at_prolog = True
        yield CheckAtProlog(job.id)


def on_prolog_check(state: NodeState, job: Job, result: Result, now: float) -> Iterator[Action]:
    was_waiting, job.waits_at_prolog = job.waits_at_prolog, False
    local_job = next((each for each in result.local_jobs if each.record.id == job.id), None)
    if not was_waiting or job.hit or local_job is None or not local_job.record.running:
        return
    record = local_job.record
    # Without PrologFlags=Alloc, a prolog can run days into a job.
    if record.started_wall is None or state.epoch + now - record.started_wall > _FRESH_SECONDS:
        return
    # A job that starts after the drain was let in by someone who has resumed the node.
    started = record.started_wall - state.epoch - _CLOCK_SLACK
    barring = [each for each in _barring(state, job) if each.drained_at is None or started <= each.drained_at]
    if not barring:
        return
    previous = entry_for(record.admin_comment, record.restarts - 1)
    refusal = eligibility.refusal(state.policy, record)
    if state.node in local_job.allocation.required:
        refusal = "it asked for this node by name"
    elif previous and previous.turned_away >= _MAX_TURNS:
        refusal = f"{_MAX_TURNS} nodes in a row have rejected it"
    if refusal:
        text = f"Job {record.whole} starts in spite of the fault of {barring[0].place}: {refusal}."
        yield Note("alert.job-admitted", text, barring[0].id, job.id, job.uid)
        return
    yield from recovery.begin(state, barring[0], barring[0].cause, local_job, now, RestartReason.TURNED_AWAY)


def on_score(state: NodeState, event: Scored) -> Iterator[Action]:
    state.is_degraded = event.is_degraded
    yield Note("health.degraded" if event.is_degraded else "health.recovered", event.summary)


def on_subsided(state: NodeState, event: Subsided, now: float) -> Iterator[Action]:
    """A drained GPU falls idle and cools, which proves nothing. Only a check's own drain ends with its cause."""
    for incident in state.open_repairs():
        rules = {(fault.name, fault.part) for fault in incident.faults if fault.diagnosis.needs_repair}
        if incident.pci == event.gpu and rules == {(event.rule, event.part)}:
            is_a_checks = event.rule == CHECK_FAILED or escalation.awaits_check(state, incident)
            if is_a_checks and incident.phase is RepairPhase.KEPT_OUT:
                yield from repair.release(state, incident, True, now)
            else:
                yield from repair.fire(state, incident, Trigger.SUBSIDED, now)
