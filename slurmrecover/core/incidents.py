"""Merges a GPU's faults into incidents, and finds the jobs that they hit."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core import recovery, repair
from slurmrecover.core.faults import Culprit, Fault, gpu_name
from slurmrecover.core.jobs import JobRecord
from slurmrecover.core.messages import Action, Note, Occupant, Poison
from slurmrecover.core.state import Incident, Job, NodeState
from slurmrecover.core.state import RepairPhase as Phase

_MOST_CODES = 32
_CLOCK_SLACK = 1.0  # Slurm gives start times in whole seconds


def on_fault(state: NodeState, fault: Fault) -> Iterator[Action]:
    incident = state.incidents.get(fault.pci)
    if incident is not None and _belongs(state, incident, fault):
        yield from _merge(state, incident, fault)
    else:
        incident = _open(state, fault, incident)
        yield _announce(incident, fault)
        yield from _respond(incident)
    if fault.diagnosis.taints:
        yield from _poison(state, incident, fault)
    for hit in state.recoveries.values():
        if hit.incident == incident.id:
            hit.codes = incident.codes


def _belongs(state: NodeState, incident: Incident, fault: Fault) -> bool:
    if fault.diagnosis.hits_jobs and _after_reset(incident, fault):
        return incident.phase is Phase.VERIFYING
    if repair.is_active(incident) or fault.at - incident.last_at <= state.policy.burst_window:
        return True
    return incident.phase is not Phase.CLOSED and not fault.diagnosis.hits_jobs


def _after_reset(incident: Incident, fault: Fault) -> bool:
    return incident.reset_at is not None and fault.at > incident.reset_at


def _open(state: NodeState, fault: Fault, earlier: Incident | None) -> Incident:
    state.incident_count += 1
    gpu = next((gpu for gpu in state.gpus if gpu.pci == fault.pci), None)
    incident = state.incidents[fault.pci] = Incident(state.incident_count, fault.pci, gpu, (fault,), fault.at)
    if earlier is not None and earlier.phase is not Phase.CLOSED and earlier.cause.diagnosis.needs_repair:
        # What the GPU was waiting for, it still needs.
        incident.verdict = earlier.verdict
        if not fault.diagnosis.needs_repair:
            incident.faults += (earlier.cause,)
    return incident


def _announce(incident: Incident, fault: Fault) -> Note:
    text = f"{fault.label} on {gpu_name(incident.gpu, fault.pci)}: {fault.diagnosis.explanation}."
    if fault.diagnosis.culprit is Culprit.USER:
        text += " That is usually the application's own bug, and by itself calls for nothing."
    return Note("fault", text, incident=incident.id)


def _merge(state: NodeState, incident: Incident, fault: Fault) -> Iterator[Action]:
    incident.last_at = max(incident.last_at, fault.at)
    if fault.diagnosis.hits_jobs and _after_reset(incident, fault):
        yield from repair.condemn(incident, f"it faulted again after its reset ({fault.label})")
    # NVML gives a code alone, so the log's line for the same code may still say more.
    if any((known.label, known.diagnosis) == (fault.label, fault.diagnosis) for known in incident.faults):
        return
    if len(incident.faults) >= _MOST_CODES and not fault.diagnosis.hits_jobs:
        return
    if fault.label not in incident.codes:
        yield _announce(incident, fault)
    before = incident.cause.diagnosis
    incident.faults += (fault,)
    now = incident.cause.diagnosis
    if now.needs_repair > before.needs_repair or now.hits_jobs > before.hits_jobs:
        yield from _respond(incident)
    elif now.needs_repair and (verdict := repair.verdict_from_faults(incident)) and not incident.verdict:
        yield from repair.condemn(incident, verdict)


def _respond(incident: Incident) -> Iterator[Action]:
    diagnosis = incident.cause.diagnosis
    if diagnosis.needs_repair:
        incident.verdict = incident.verdict or repair.verdict_from_faults(incident)
        yield from repair.enter(incident, Phase.DRAINING)
    elif diagnosis.hits_jobs:
        yield from repair.enter(incident, Phase.SURVEYING)


def _poison(state: NodeState, incident: Incident, fault: Fault) -> Iterator[Action]:
    since = fault.at - state.policy.poison_margin
    for job in state.jobs.values():
        if incident.gres_index in job.gpus and job.since <= fault.at and job.suspect_since is None:
            job.suspect_since = since
            for hit in state.recoveries_of(job.id):
                hit.suspect_since = since
            yield Poison(job.id, since)
            text = f"Job {job.id}'s state from just before this fault on is suspect, and will not be resumed from."
            yield Note("job", text, incident.id, job.id, job.uid)


def on_survey(state: NodeState, incident: Incident, occupants: tuple[Occupant, ...], now: float) -> Iterator[Action]:
    """Slurm's list of the node's jobs is the truth: the hooks miss those that start while we are down."""
    fault = max((each for each in incident.faults if each.diagnosis.hits_jobs), key=lambda each: each.at)
    found = False
    for occupant in occupants:
        record = occupant.record
        job = state.jobs.get(record.id)
        if job and is_later_run(record, job):
            job = None
        gpus = occupant.allocation.gpus or (job.gpus if job else frozenset())
        if incident.gres_index not in gpus or not _ran_at(fault, job, occupant):
            continue
        found = True
        job = state.jobs[record.id] = job or Job(record.id, record.uid, gpus, record.restarts)
        if not job.hit:
            job.hit = True
            if job.suspect_since is None and any(each.diagnosis.taints for each in incident.faults):
                job.suspect_since = incident.cause.at - state.policy.poison_margin
            # A requeue raises the count at once, but the run that was hit is still the one that is ending here.
            run = record if job.attempt is None else replace(record, restarts=job.attempt)
            yield from recovery.begin(state, incident, job, replace(occupant, record=run), now)
    if not found:
        yield Note("node", f"No job from before the fault is left on {incident.gpu_name}.", incident=incident.id)


def is_later_run(record: JobRecord, job: Job) -> bool:
    """The job ended and started again while no daemon heard its hooks."""
    return record.running and job.attempt not in (None, record.restarts)


def _ran_at(fault: Fault, job: Job | None, occupant: Occupant) -> bool:
    """A fault from the log's backlog must not touch a job that started after it."""
    if job is not None and 0 < job.since <= fault.at:
        return True
    started = occupant.record.started_wall
    return started is not None and started <= fault.wall + (_CLOCK_SLACK if job is None else 0.0)
