"""Runs a repair by its table: notes what each result shows, takes the row that fits, and starts the next action."""

from collections.abc import Iterator
from enum import Enum

from msgspec.structs import replace

from slurmrecover.core.model.actions import Action, AwaitRelease, Note, Outcome, RepairAction, Result
from slurmrecover.core.model.faults import ADOPTED, MAINTENANCE, Diagnosis, Fault, Remedy, Rung, Scope
from slurmrecover.core.model.readings import describe_offlining, lasting_flaw
from slurmrecover.core.model.slurm import EVACUATED_PREFIX, NodeRecord
from slurmrecover.core.model.state import Incident, NodeState
from slurmrecover.core.model.state import RepairPhase as Phase
from slurmrecover.core.model.table import Transition
from slurmrecover.core.repair import escalation, reasons, verification
from slurmrecover.core.repair.table import TABLE, Trigger, is_test_due

_LOST_RECORD = Diagnosis(
    "drained by slurmrecover, but the record of why is lost", scope=Scope.NODE, remedy=Remedy.DRAIN
)
_MAX_DRAIN_MARKS = 8
CHECKING = (Phase.VERIFYING, Phase.TESTING)


def is_active(incident: Incident) -> bool:
    """Whether an action of its is under way."""
    return incident.phase not in (Phase.CLOSED, Phase.KEPT_OUT, Phase.WITHHELD)


def is_parked(incident: Incident) -> bool:
    """Nothing happens to it until the hardware or a person acts."""
    return not is_active(incident) or incident.phase is Phase.AWAITING_LINK


def holding(state: NodeState) -> list[Incident]:
    """Those for which the node is out of service, also under another's drain."""
    return [each for each in state.open_repairs() if each.drained_at is not None and each.phase is not Phase.RESUMING]


def is_unguarded(state: NodeState) -> bool:
    """A part is at fault, but the node could not be drained."""
    return any(each.drained_at is None and each.over_budget for each in state.faulty_parts())


def is_under_repair(state: NodeState) -> bool:
    """Also before its drain, when Slurm would still give the node away."""
    return any(is_active(each) and not each.over_budget for each in state.open_repairs())


def expects_return(state: NodeState, incident_id: int) -> bool:
    """Whether the node should come back by itself and soon, which makes it worth a job's wait."""
    return not any(
        ((incident.verdict or incident.rung is Rung.REBOOT) and incident.phase is not Phase.CLOSED)
        or (incident.phase is Phase.WITHHELD and incident.drained_at is not None)
        or (incident.id == incident_id and incident.drained_by_others)
        for incident in state.incidents.values()
    )


def another_keeps_node_out(state: NodeState, incident_id: int) -> Incident | None:
    others = (each for each in state.faulty_parts() if each.id != incident_id and each.phase is not Phase.RESUMING)
    return next((it for it in others if it.drained_at is not None or is_active(it) or it.phase is Phase.KEPT_OUT), None)


def fire(state: NodeState, incident: Incident, trigger: Enum, now: float, detail: str = "") -> Iterator[Action]:
    """The only place where an incident's phase changes."""
    if (row := TABLE.choose(incident.phase, trigger, state, incident)) is None:
        return
    if row.to is Phase.KEEPING_OUT and not incident.verdict:
        retry = ", and is tried again once the GPU is free" if incident.held_rung else ""
        incident.verdict = escalation.failure(incident, detail) + retry
    if row.to is Phase.WITHHELD:
        incident.withheld_in = incident.phase
    if row.to in escalation.AT_WORK:
        escalation.note_attempt(state, incident, now)
    if row.to not in (Phase.KEEPING_OUT, Phase.KEPT_OUT):
        incident.held_rung = None
    if trigger is not Trigger.UNSETTLED:
        incident.settles_at = None
    yield Transition(incident.id, incident.phase, trigger, row.to)
    incident.phase = row.to
    if row.text and (sentence := _worded(row.text, state, incident, detail)):
        yield Note(row.code, sentence[:1].upper() + sentence[1:], incident.id)
    yield from start_action(incident)


def start_action(incident: Incident) -> Iterator[Action]:
    if incident.phase in (Phase.DRAINING, Phase.KEEPING_OUT, Phase.CLAIMING):
        incident.drain_marks = tuple(dict.fromkeys((reasons.mark(incident), *incident.drain_marks)))[:_MAX_DRAIN_MARKS]
    if is_active(incident):
        yield RepairAction(replace(incident))
    elif _is_held(incident):
        yield AwaitRelease(replace(incident, rung=incident.held_rung))


def _is_held(incident: Incident) -> bool:
    return incident.phase is Phase.KEPT_OUT and incident.held_rung is not None and not incident.quarantined


def on_holder_gone(state: NodeState, incident: Incident, now: float) -> Iterator[Action]:
    if _is_held(incident):
        incident.verdict = ""
        escalation.plan(state, incident)
        yield from fire(state, incident, Trigger.HOLDER_GONE, now)


def _worded(template: str, state: NodeState, incident: Incident, detail: str) -> str:
    rung = incident.rung and escalation.NAMES[incident.rung]
    awaited = f" until {incident.place} has {f'had {rung}' if rung else 'its link back'}"
    return template.format(
        gpu=incident.place,
        target=incident.place if incident.pci else "it",
        peers=f" and its NVLink peers ({', '.join(incident.peers)})" if incident.peers else "",
        plan=f": {incident.verdict}" if incident.verdict else awaited,
        offlining=describe_offlining(incident.before) if incident.gpu and incident.before else "",
        evidence=verification.evidence(incident),
        rung=rung,
        node=state.node,
        detail=detail,
        service=detail or "back in service",
        it=incident,
    )


def reconsider(state: NodeState, incident: Incident, now: float) -> Iterator[Action]:
    """After a further fault. The plan of a rung that is under way stays."""
    if incident.phase not in (*escalation.AT_WORK, *CHECKING, Phase.RESUMING, Phase.CLOSED):
        rung, incident.withheld_in = incident.rung, Phase.DRAINING
        escalation.plan(state, incident)
        if incident.verdict or incident.rung is not rung:
            yield from fire(state, incident, Trigger.WORSENED, now)


def demand_reboot(state: NodeState, why: str, now: float) -> Iterator[Action]:
    """No reset is safe under processes that cannot be killed."""
    for incident in state.faulty_parts():
        incident.flaw, incident.advice, incident.failed_rung = why, "", Rung.RELOAD
        yield from reconsider(state, incident, now)


def release(state: NodeState, incident: Incident, is_drained: bool, now: float) -> Iterator[Action]:
    """A person has repaired the part, so it is only verified."""
    if is_drained and incident.drained_at is None:
        incident.drained_at = now
    if incident.drained_at is not None and incident in state.faulty_parts():
        incident.by_hand, incident.rung, incident.reset_at = True, None, now
        incident.first_verdict = incident.first_verdict or incident.verdict * incident.quarantined
        incident.verdict = incident.flaw = ""
        escalation.note_attempt(state, incident, now)
    yield from fire(state, incident, Trigger.RELEASED, now)


def adopt_drain(state: NodeState, now: float) -> Iterator[Action]:
    """For a drain with our prefix that the journal does not know, as after the journal was damaged."""
    yield from _adopt(state, Fault(ADOPTED, "earlier-drain", _LOST_RECORD, at=now, wall=state.epoch + now), now)


def end_maintenance(state: NodeState, node: NodeRecord, now: float) -> Iterator[Action]:
    """Only the evacuation is released. A part that is quarantined takes a release of its own."""
    if not any(each.is_maintenance for each in state.open_repairs()):
        diagnosis = replace(_LOST_RECORD, explanation=node.reason.removeprefix(EVACUATED_PREFIX).strip())
        yield from _adopt(state, Fault(MAINTENANCE, "Maintenance", diagnosis, at=now, wall=state.epoch + now), now)
    if not is_active(incident := state.incidents[MAINTENANCE]):
        incident.drain_marks, incident.verdict, incident.first_verdict = (node.drain_id,), "", ""
        yield from release(state, incident, True, now)


def _adopt(state: NodeState, fault: Fault, now: float) -> Iterator[Action]:
    incident = state.incidents[fault.subject] = state.new_incident(fault)
    incident.drained_at = now
    escalation.plan(state, incident)
    yield from fire(state, incident, Trigger.ADOPTED, now)


def advance(state: NodeState, incident: Incident, result: Result, now: float) -> Iterator[Action]:
    """Takes the result of the current phase's action."""
    outcome = result.outcome
    trigger: Enum = outcome
    if incident.was_interrupted and outcome is Outcome.FOREIGN:  # so it counts against the budget
        escalation.note_result(state, incident, "the daemon stopped during the attempt", None)
    incident.was_interrupted = False
    match incident.phase:
        case _ if result.seen_out_at is not None and _has_faulted_since(state, incident, result.seen_out_at):
            trigger = Trigger.FAULTED_SINCE
            _start_over(state, incident)
        case Phase.DRAINING | Phase.KEEPING_OUT:
            yield from _note_drain(state, incident, result, now)
        case Phase.CLAIMING if outcome is Outcome.DONE:
            incident.drained_at, state.has_drained = now, True
        case Phase.SURVEYING:
            incident.last_known = incident.last_known or result.reading
            if incident.drained_at is not None:
                escalation.plan(state, incident)
        case Phase.INSPECTING:
            _note_inspection(state, incident, result)
        case Phase.AWAITING_IDLE if outcome is Outcome.DONE:
            incident.flaw, incident.reset_at = "", None
        case Phase.AWAITING_LINK if outcome is Outcome.DONE:
            incident.reset_at = now
        case Phase.RESETTING | Phase.RELOADING | Phase.REBOOTING:
            _note_rung(state, incident, result, now)
        case Phase.VERIFYING | Phase.TESTING if outcome in (Outcome.DONE, Outcome.FAILED, Outcome.SKIPPED):
            trigger = _note_check(state, incident, result, now)
        case Phase.RESUMING:
            incident.drained_by_others |= outcome is Outcome.FOREIGN
            state.has_drained &= outcome is not Outcome.DONE
    yield from fire(state, incident, trigger, now, result.detail)
    if trigger is Outcome.SHARED and incident.is_maintenance:
        yield from _take_over_drain(state, now)


def _take_over_drain(state: NodeState, now: float) -> Iterator[Action]:
    """An evacuation's drain has become ours, so it no longer forbids a reboot."""
    for incident in (each for each in state.faulty_parts() if each.drained_by_others):
        incident.drained_by_others = False
        if incident.verdict and not (incident.rung or incident.quarantined or incident.by_hand):
            escalation.plan(state, planned := replace(incident, verdict=""))
            if planned.rung is Rung.REBOOT:
                incident.verdict, incident.rung = "", planned.rung
                yield from fire(state, incident, Trigger.TAKEN_OVER, now)


def _has_faulted_since(state: NodeState, incident: Incident, moment: float) -> bool:
    """Whoever resumed the node has overruled only what they could know of."""
    known_until = max(moment, incident.faults[0].at + state.policy.burst_window)
    return any(fault.diagnosis.needs_repair and fault.latest > known_until for fault in incident.faults)


def _start_over(state: NodeState, incident: Incident) -> None:
    if incident.reset_at is None or incident.phase in escalation.AT_WORK:
        escalation.forget_attempt(state, incident)
    else:  # the rung was carried out, and counts against its budget
        escalation.note_result(state, incident, "it faulted again", None)
    incident.by_hand, incident.reset_at, incident.drained_at = False, None, None


def _note_drain(state: NodeState, incident: Incident, result: Result, now: float) -> Iterator[Action]:
    outcome = result.outcome
    incident.over_budget = outcome is Outcome.OVER_BUDGET
    if incident.over_budget:
        incident.drained_at = None
    if outcome not in (Outcome.DONE, Outcome.ALREADY, Outcome.FOREIGN):
        return
    if result.node and not (
        state.has_drained or any(reasons.is_drain_of(each, result.node) for each in state.open_repairs())
    ):
        yield from adopt_drain(state, now)
    state.has_drained |= outcome is not Outcome.FOREIGN
    if incident.phase is Phase.DRAINING or incident.drained_at is None:
        incident.drained_at, incident.drained_by_others = now, outcome is Outcome.FOREIGN
        for each in state.recoveries.values():
            each.drained_at = each.drained_at or (now if each.incident == incident.id else None)
    if outcome is Outcome.DONE and incident.phase is Phase.DRAINING:
        # The node was in service, so a person has overruled whatever kept it out before.
        incident.verdict, incident.quarantined = "", False
        escalation.plan(state, incident)
        for other in state.incidents.values():
            yield from fire(state, other, Trigger.DRAINED_ANEW, now)


def _note_inspection(state: NodeState, incident: Incident, result: Result) -> None:
    reading = incident.before = result.reading if result.outcome is Outcome.DONE else None
    incident.peers = result.peers
    if reading and (flaw := lasting_flaw(reading)):
        incident.verdict, incident.quarantined = flaw, True
    elif incident.has_nothing_pending:
        escalation.forget_put_off(state, incident)


def _note_rung(state: NodeState, incident: Incident, result: Result, now: float) -> None:
    if result.outcome in (Outcome.DONE, Outcome.ALREADY):
        incident.reset_at = now
    elif result.outcome is Outcome.FAILED:
        escalation.climb(state, incident, escalation.failure(incident, result.detail))
    else:
        escalation.forget_attempt(state, incident)  # nothing was done
        if incident.can_wait and result.outcome is Outcome.BLOCKED:
            escalation.forget_put_off(state, incident)  # or the node would be drained after every job
        elif not incident.can_wait and result.outcome is Outcome.BUSY:
            incident.blockers, incident.peers = incident.blockers | result.blockers, result.peers or incident.peers
            escalation.plan(state, incident)
        elif result.outcome is Outcome.BLOCKED and incident.phase is not Phase.REBOOTING:
            incident.held_rung, incident.times_held = incident.rung, incident.times_held + 1


def _note_check(state: NodeState, incident: Incident, result: Result, now: float) -> Enum:
    flaw = None
    if incident.phase is Phase.VERIFYING:
        flaw = verification.judge(incident, result)
        incident.settles_at = incident.settles_at or now + state.policy.settle
        incident.diagnostic = result.diagnostic
        if flaw and flaw.settles and now < incident.settles_at + (flaw.settles - 1) * state.policy.settle:
            return Trigger.UNSETTLED
    elif result.outcome is Outcome.FAILED:
        flaw = verification.Flaw(escalation.failure(incident, result.detail))
    if flaw and flaw.is_lasting:
        incident.verdict, incident.quarantined = flaw.text, True
    elif other := incident.flaw or escalation.unmet_need(incident) or (not flaw and incident.verdict):
        flaw = verification.Flaw(other)
    if flaw:
        escalation.climb(state, incident, flaw.text, flaw.advice)
    elif incident.phase is Phase.TESTING or not is_test_due(state, incident):
        escalation.note_cure(state, incident, now)
    return result.outcome
