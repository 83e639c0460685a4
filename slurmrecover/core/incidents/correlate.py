"""Merges faults into incidents, and starts what each calls for."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.health import history
from slurmrecover.core.incidents import app_errors, attribution
from slurmrecover.core.model.actions import Action, Note, Survey
from slurmrecover.core.model.faults import UNKNOWN_GPU, Culprit, Fault, Remedy, Restart, Rung
from slurmrecover.core.model.state import Incident, NodeState
from slurmrecover.core.model.state import RepairPhase as Phase
from slurmrecover.core.repair import escalation
from slurmrecover.core.repair import machine as repair
from slurmrecover.core.repair.table import Trigger

_MAX_FAULTS = 32
_MAX_INCIDENTS = 64
_REPEAT_SECONDS = 50.0  # hung firmware times out every 6 or 45 s
_NOISE_SECONDS = 3600.0
_AFTERMATH_SECONDS = 600.0


def on_fault(state: NodeState, fault: Fault) -> Iterator[Action]:
    for each in traced(state, fault):
        yield from _take(state, each)
        _take_over_unnamed(state, each)
        if each.diagnosis.remedy is Remedy.RESET_WHEN_IDLE and each.gpu:
            state.put_off = state.put_off | {each.gpu: each}
        if implied := app_errors.across_users(state, each) or _confirmed(state, each):
            yield from _take(state, implied)


def start_resets_that_can_wait(state: NodeState, now: float) -> Iterator[Action]:
    """Called when a GPU may have become idle. One GPU at a time, and never beside another repair."""
    if Rung.RESET not in state.policy.rungs or any(map(_holds_node, state.open_repairs())):
        return
    in_use = {index for job in state.jobs.values() if not job.ending for index in job.gpus}
    for gpu in state.gpus:
        # A repair that is only withheld must not give way to one that can wait.
        # Nor must an incident that may yet explain a job's failure.
        others = [*state.open_repairs(), *(each for each in state.incidents.values() if each.surveying)]
        fault = None if any(each.pci == gpu.pci for each in others) else state.put_off.get(gpu.pci)
        if fault and gpu.index is not None and gpu.index not in in_use and escalation.may_reset_early(state, gpu, now):
            due = replace(fault.diagnosis, remedy=Remedy.RESET_GPU, symptom=True, can_wait=True)
            due = replace(due, explanation=f"{due.explanation}, and the GPU is idle")
            yield from _take(state, replace(fault, diagnosis=due, at=now, again=0.0, wall=state.epoch + now))
            return


def _holds_node(incident: Incident) -> bool:
    return incident.drained_at is not None or repair.is_active(incident) or incident.can_wait


def traced(state: NodeState, fault: Fault) -> list[Fault]:
    """A PCIe error is a fault of each GPU at or beneath its port. Other devices' drivers speak for themselves."""
    if fault.kind != "pcie":
        return [fault]
    beneath = [gpu for gpu in state.gpus if gpu.pci == fault.pci or fault.part in gpu.bridges]
    return [replace(fault, gpu=gpu.pci) for gpu in beneath] or [replace(fault, diagnosis=fault.diagnosis.disarmed())]


def _confirmed(state: NodeState, fault: Fault) -> Fault | None:
    incident = state.incidents.get(fault.subject)
    for doubtful in incident.faults if incident and fault.confirms is not None else ():
        fits = fault.confirms == doubtful.code and fault.at - doubtful.latest <= _REPEAT_SECONDS
        if fits and doubtful.escalation and doubtful.diagnosis.culprit is not Culprit.USER:
            return replace(doubtful, diagnosis=doubtful.escalation, escalation=None, at=fault.at, wall=fault.wall)
    return None


def _take(state: NodeState, fault: Fault) -> Iterator[Action]:
    incident = state.incidents.get(fault.subject)
    if incident is not None and _belongs(state, incident, fault):
        yield from _merge(state, incident, fault)
    elif origin := _origin(state, fault):
        incident, fault = origin, replace(fault, diagnosis=fault.diagnosis.disarmed())
        yield from _merge(state, incident, fault)
    else:
        yield from begin(state, fault, incident)
        incident = state.incidents[fault.subject]
    if fault.diagnosis.restart is not Restart.NONE:
        yield from attribution.ask_about_failures(state)
        yield from attribution.ask_about_ranks(state, incident, fault)
    if fault.diagnosis.taints:
        yield from attribution.poison(state, incident, fault)
    for hit in state.recoveries.values():
        if hit.incident == incident.id:
            hit.codes = incident.codes


def begin(state: NodeState, fault: Fault, earlier: Incident | None) -> Iterator[Action]:
    incident = _open(state, fault, earlier)
    yield _announce(state, incident, fault)
    yield from _respond(state, incident)


def _belongs(state: NodeState, incident: Incident, fault: Fault) -> bool:
    diagnosis, gap = fault.diagnosis, fault.at - incident.last_at
    if diagnosis.is_urgent and _after_reset(incident, fault):
        return incident.phase in repair.CHECKING and diagnosis.remedy is not Remedy.AWAIT_LINK
    is_over = incident.phase in (Phase.RESUMING, Phase.CLOSED) and incident.needs_repair
    if diagnosis.needs_repair and is_over and (incident.can_wait or not _is_repeat(incident, fault)):
        return False
    if repair.is_active(incident):
        return True
    if diagnosis.is_urgent and _has_newcomer(state, incident, fault):
        return False
    if gap <= state.policy.burst_window:
        return True
    if incident.phase is not Phase.CLOSED:
        return diagnosis.symptom or not diagnosis.is_urgent or (gap <= _REPEAT_SECONDS and _is_repeat(incident, fault))
    if incident.strongest.diagnosis.is_urgent:
        return False
    if fault.confirms is not None and any(each.escalation for each in incident.faults):
        return gap <= _REPEAT_SECONDS
    is_noise = diagnosis.restart is Restart.NONE and diagnosis.culprit is not Culprit.USER
    return is_noise and gap <= _NOISE_SECONDS and _is_repeat(incident, fault)


def _has_newcomer(state: NodeState, incident: Incident, fault: Fault) -> bool:
    """A job has started since the incident was dealt with, and now meets the same trouble."""
    began = incident.faults[0].at
    newcomers = (job for job in state.jobs.values() if began < job.since <= fault.at and not job.hit)
    return incident.strongest.diagnosis.is_urgent and any(
        attribution.reaches(state, fault, job.gpus) for job in newcomers
    )


def _is_repeat(incident: Incident, fault: Fault) -> bool:
    return any((known.name, known.part) == (fault.name, fault.part) for known in incident.faults)


def _origin(state: NodeState, fault: Fault) -> Incident | None:
    """The open incident of another part that explains this fault, as one GPU's hang stalls the whole driver."""
    if fault.gpu == UNKNOWN_GPU and fault.diagnosis.needs_repair:
        return next((each for each in state.open_repairs() if _covers(each, fault.diagnosis.remedy)), None)
    if not fault.diagnosis.collateral:
        return None
    for incident in state.incidents.values():
        is_recent = fault.diagnosis.is_urgent or fault.at - incident.last_at <= _AFTERMATH_SECONDS
        is_open = incident.phase is not Phase.CLOSED and incident.needs_repair
        if is_open and is_recent and (incident.pci or incident.subject == "sxid"):
            return incident
    return None


def _covers(incident: Incident, remedy: Remedy) -> bool:
    """Whether it is the repair of a known GPU, and does at least as much."""
    is_sure = not (incident.can_wait or incident.is_early)
    return incident.pci not in (None, UNKNOWN_GPU) and is_sure and incident.remedy.rank >= remedy.rank


def _take_over_unnamed(state: NodeState, fault: Fault) -> None:
    """The driver often complains without an address just before an Xid or NVML names the GPU, which is then reset.

    If the complaint was about another GPU after all, the driver repeats it after the repair.
    """
    unnamed, named = state.incidents.get(UNKNOWN_GPU), state.incidents.get(fault.subject)
    if not (unnamed and named and fault.diagnosis.needs_repair and repair.is_active(named)):
        return
    is_waiting = unnamed.needs_repair and unnamed.reset_at is None and unnamed.phase not in escalation.AT_WORK
    is_recent = fault.at - unnamed.last_at <= _AFTERMATH_SECONDS and unnamed.phase is not Phase.CLOSED
    if is_waiting and is_recent and not unnamed.quarantined and _covers(named, unnamed.remedy):
        named.drain_marks += unnamed.drain_marks
        named.drained_at = named.drained_at or unnamed.drained_at
        state.marks = tuple(each for each in state.marks if each.incident != unnamed.id)  # it is one failure
        del state.incidents[UNKNOWN_GPU]


def _after_reset(incident: Incident, fault: Fault) -> bool:
    return incident.reset_at is not None and fault.at > incident.reset_at


def _open(state: NodeState, fault: Fault, earlier: Incident | None) -> Incident:
    if len(state.incidents) >= _MAX_INCIDENTS:
        over = [each for each in state.incidents.values() if each.phase is Phase.CLOSED and not each.surveying]
        for each in sorted(over, key=lambda each: each.last_at)[: _MAX_INCIDENTS // 2]:
            del state.incidents[each.subject]
    incident = state.incidents[fault.subject] = state.new_incident(fault)
    incident.was_degraded = state.is_degraded
    incident.drain_marks = earlier.drain_marks if earlier else ()
    if earlier is not None and earlier.phase is not Phase.CLOSED:
        # What the part was waiting for, it still needs.
        incident.verdict, incident.quarantined = earlier.verdict, earlier.quarantined
        incident.outlasted_maintenance = earlier.outlasted_maintenance
        incident.uuid, incident.last_known = incident.uuid or earlier.uuid, earlier.last_known
        if not (incident.pci and fault.diagnosis.needs_repair):
            waiting = (each for each in earlier.faults if each.diagnosis.needs_repair)
            incident.faults += tuple(each for each in waiting if each.identity != fault.identity)[:_MAX_FAULTS]
    return incident


def _announce(state: NodeState, incident: Incident, fault: Fault) -> Note:
    text = f"{fault.label} on {fault.place(state.gpus)}: {fault.diagnosis.explanation}."
    if fault.diagnosis.culprit is Culprit.USER and fault.gpu and not fault.diagnosis.is_urgent:
        text += " That is usually a bug in the application, so no action is taken for it alone."
    return Note("fault.synthetic" if fault.is_synthetic else "fault.seen", text, incident=incident.id)


def _merge(state: NodeState, incident: Incident, fault: Fault) -> Iterator[Action]:
    incident.last_at = max(incident.last_at, fault.at)
    incident.count += 1
    if fault.diagnosis.is_urgent and _after_reset(incident, fault):
        if not incident.flaw:  # which also has it journalled, as a mere repeat is not
            yield Note("node.relapsed", f"{fault.label} occurred again after the repair.", incident=incident.id)
        incident.flaw = f"it faulted again after its repair ({fault.label})"
    if incident.phase is Phase.AWAITING_BUDGET and fault.diagnosis.hits_jobs and not incident.surveying:
        # Without a drain, new jobs land on it.
        yield from attribution.survey_again(incident) if _has_newcomer(state, incident, fault) else ()
    faults, identity = incident.faults, fault.identity
    for place, known in enumerate(faults):
        if known.identity == identity:
            incident.faults = (*faults[:place], replace(known, again=fault.at), *faults[place + 1 :])
            return
    before = incident.strongest.diagnosis
    if (
        len(faults) >= _MAX_FAULTS * (1 + fault.diagnosis.is_urgent)
        and fault.diagnosis.remedy.rank <= before.remedy.rank
    ):
        return
    if fault.label not in incident.codes or fault.diagnosis.is_urgent > before.is_urgent:
        yield _announce(state, incident, fault)
    widens = attribution.widens(state, incident, fault)
    incident.faults += (fault,)
    now = incident.strongest.diagnosis
    if now.needs_repair > before.needs_repair or (widens and incident.phase is Phase.CLOSED and not now.needs_repair):
        yield from _respond(state, incident)
        return
    if fault.diagnosis.needs_repair:
        yield from repair.reconsider(state, incident, fault.at)
    if fault.diagnosis.remedy is Remedy.AWAIT_LINK and incident.phase in (Phase.AWAITING_LINK, Phase.VERIFYING):
        incident.reset_at = None
        yield from repair.fire(state, incident, Trigger.PORT_LOST, fault.at)  # for this port too
    if widens:
        yield from attribution.survey_again(incident)


def _respond(state: NodeState, incident: Incident) -> Iterator[Action]:
    history.on_incident(state, incident)
    if incident.needs_repair:
        escalation.plan(state, incident)
        # The fence comes first, so the jobs are not looked for only after the drain, whose budget takes a count.
        if not incident.cause.is_synthetic and any(fault.diagnosis.hits_jobs for fault in incident.faults):
            incident.surveying = True
            yield Survey(incident.id)
        yield from repair.fire(state, incident, Trigger.NEEDS_REPAIR, incident.last_at)
    elif any(fault.diagnosis.hits_jobs for fault in incident.faults):
        yield from repair.fire(state, incident, Trigger.HITS_JOBS, incident.last_at)
