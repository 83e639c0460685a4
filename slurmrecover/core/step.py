"""The core's entry point, and the questions that the daemon asks of its state."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core import attribution, incidents, recovery, repair
from slurmrecover.core.faults import Remedy
from slurmrecover.core.messages import (
    Action,
    AmendTrail,
    Answered,
    Event,
    FaultSeen,
    Finished,
    JobEnded,
    JobPolled,
    JobReported,
    JobSeen,
    Note,
    Outcome,
    PauseSet,
    Poison,
    RecoveryAction,
    Result,
    SourceChanged,
    Started,
    Survey,
)
from slurmrecover.core.state import Incident, Job, NodeState, Recovery, RecoveryPhase, RepairPhase

_LATE_PROLOG_SECONDS = 60.0


def step(state: NodeState, event: Event, now: float) -> tuple[NodeState, list[Action]]:
    state = state.copy()
    return state, [*_handle(state, event, now), *_end_hopeless_holds(state, now)]


def holds_epilog(state: NodeState, job_id: int) -> bool:
    """Whether it is still open if this job will be requeued."""
    gpus = job.gpus if (job := state.jobs.get(job_id)) else frozenset()
    unattributed = attribution.is_undecided(state, gpus)
    return unattributed or any(each.phase in recovery.UNDECIDED for each in state.recoveries_of(job_id))


def asked_to_stop(state: NodeState, job_id: int) -> Recovery | None:
    told = (RecoveryPhase.NOTIFYING, RecoveryPhase.GRACE, RecoveryPhase.REQUEUEING)
    return next((each for each in state.recoveries_of(job_id) if each.phase in told and each.grace), None)


def _handle(state: NodeState, event: Event, now: float) -> Iterator[Action]:
    match event:
        case Started():
            yield from _on_start(state, event, now)
        case FaultSeen(fault):
            yield from incidents.on_fault(state, fault)
        case Finished(action, result):
            yield from _on_result(state, action, result, now)
        case JobSeen():
            yield from _on_job(state, event, now)
        case JobPolled(job_id, poller) if job := state.jobs.get(job_id):
            job.pollers |= {poller}
        case JobReported(job_id, acknowledged, resumed_step):
            yield AmendTrail(job_id, acknowledged, resumed_step, asked_to_stop(state, job_id) is not None)
        case JobEnded():
            yield from _on_job_end(state, event)
        case PauseSet(paused):
            yield from _on_pause(state, paused)
        case SourceChanged(text):
            yield Note("source", text)


def _on_start(state: NodeState, event: Started, now: float) -> Iterator[Action]:
    rebooted = state.boot != event.boot
    state.node, state.boot, state.policy, state.gpus = event.node, event.boot, event.policy, event.gpus
    if rebooted:
        yield from _after_reboot(state, now)
        return
    for incident in state.incidents.values():
        yield from repair.enter(incident, incident.phase)
        if incident.surveying:
            yield Survey(incident.id)
    for each in state.recoveries.values():
        yield recovery.action(each, repeated=True)
    for job in state.jobs.values():
        if job.suspect_since is not None:
            yield Poison(job.id, job.suspect_since)


def _after_reboot(state: NodeState, now: float) -> Iterator[Action]:
    """The clock has started again, every job here is dead, and every GPU has been reset."""
    state.jobs.clear()
    for each in list(state.recoveries.values()):
        each.entered = {}
        sentence = f"The node rebooted, so job {each.record.target} is left to Slurm."
        yield from recovery.enter(state, each, RecoveryPhase.FINISHING, sentence, now)
    for incident in list(state.incidents.values()):
        if incident.phase is RepairPhase.CLOSED or incident.drained_at is None:
            del state.incidents[incident.subject]
            continue
        incident.faults = tuple(replace(fault, at=0.0, again=0.0) for fault in incident.faults)
        incident.surveying, incident.last_at, incident.drained_at = False, 0.0, 0.0
        gpu = next((gpu for gpu in state.gpus if gpu.pci == incident.pci), None)
        is_swapped = gpu is not None and (incident.gpu is None or gpu.uuid != incident.gpu.uuid)
        if incident.remedy.rank > Remedy.REBOOT.rank and not is_swapped:
            yield from repair.enter(incident, RepairPhase.KEPT_OUT)  # a reboot is not what it waits for
            continue
        if gpu != incident.gpu:
            incident.gpu, incident.before = gpu, None
        incident.verdict, incident.reset_at = "", None if incident.ports else 0.0
        check = RepairPhase.AWAITING_LINK if incident.ports else RepairPhase.VERIFYING
        yield from repair.enter(incident, check, f"The node has rebooted, so {incident.place} is checked again.")


def _on_result(state: NodeState, action: Answered, result: Result, now: float) -> Iterator[Action]:
    """The result of a phase that has been left in the meantime is dropped."""
    if isinstance(action, RecoveryAction):
        current = state.recoveries.get(action.recovery.key)
        if current and current.phase is action.recovery.phase:
            yield from recovery.advance(state, current, result, now)
        return
    if isinstance(action, Survey):
        if incident := state.incident_by_id(action.incident):
            incident.surveying = False
            yield from _on_survey(state, incident, result, now)
        return
    incident = state.incident_by_id(action.incident.id)
    if incident is None or incident.phase is not action.incident.phase:
        return
    if incident.phase is RepairPhase.SURVEYING:
        yield from _on_survey(state, incident, result, now)
    yield from repair.advance(state, incident, result, now)


def _on_survey(state: NodeState, incident: Incident, result: Result, now: float) -> Iterator[Action]:
    if result.outcome is Outcome.DONE:
        yield from attribution.on_survey(state, incident, result.occupants, now)
    else:
        yield Note("node", f"Could not find this node's jobs: {result.detail}", incident=incident.id)


def _on_job(state: NodeState, event: JobSeen, now: float) -> Iterator[Action]:
    job = state.jobs.get(event.job)
    if job is None or event.attempt not in (None, job.attempt):
        job = state.jobs[event.job] = Job(event.job, event.uid, event.gpus, event.attempt, now * event.starting)
        if event.starting:
            state.incidents = {key: each for key, each in state.incidents.items() if not _is_over(state, each, job)}
    if event.failed and job.failed_at is None:
        job.failed_at = now
        yield from attribution.ask_about_failures(state)


def _is_over(state: NodeState, incident: Incident, started: Job) -> bool:
    """Slurm hands this part out, so its earlier trouble is over, or a person has overruled us."""
    if incident.surveying or (repair.is_active(incident) and incident.phase is not RepairPhase.AWAITING_LINK):
        return False
    if incident.pci is not None and incident.indexes.isdisjoint(started.gpus):
        return False
    if incident.phase is RepairPhase.CLOSED:
        # A recent one may yet explain the failure of another job.
        return incident.pci is not None and started.since - incident.last_at > state.policy.blame_window
    # A job that Slurm placed just before the drain runs its prolog after it.
    return incident.drained_at is None or started.since - incident.drained_at > _LATE_PROLOG_SECONDS


def _on_job_end(state: NodeState, event: JobEnded) -> Iterator[Action]:
    job = state.jobs.pop(event.job, None)
    problem = f"Snapshots on {state.node} were not flushed: {event.flush_problem}" if event.flush_problem else ""
    remarks = (problem,) if problem else ()
    story, incident = None, None
    if job and job.story:
        story = replace(job.story, saved_step=event.saved_step, remarks=job.story.remarks + remarks)
    elif job and job.hit and (under_way := state.recoveries_of(event.job)):
        under_way[-1].saved_step = event.saved_step
        under_way[-1].remarks += remarks
        story, incident = recovery.story(under_way[-1]), under_way[-1].incident
    if problem or (story and event.saved_step is not None):
        text = problem or f"Flushed job {event.job}'s snapshot of step {event.saved_step}."
        yield Note("job", text, incident, event.job, job.uid if job else None, story)


def _on_pause(state: NodeState, paused: bool) -> Iterator[Action]:
    if paused != state.paused:
        yield Note("daemon", "Paused." if paused else "No longer paused.")
    state.paused = paused
    if paused:
        return
    for job in state.jobs.values():
        if not state.recoveries_of(job.id):
            job.hit, job.story = False, None
    for incident in state.incidents.values():
        if incident.phase is RepairPhase.WITHHELD:
            yield from repair.enter(incident, incident.withheld_in)


def _end_hopeless_holds(state: NodeState, now: float) -> Iterator[Action]:
    for each in list(state.recoveries.values()):
        if each.phase is RecoveryPhase.HOLDING and not repair.expects_return(state, each.incident):
            yield from recovery.advance(state, each, Result(Outcome.NO_ROOM), now)
