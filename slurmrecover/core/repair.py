"""The node's side of an incident: drain, reset, verify, resume.

Each phase has one action. Its outcome, refined by `_judge`, picks a row of the table.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.faults import UNKNOWN_GPU, Remedy
from slurmrecover.core.jobs import REASON_PREFIX
from slurmrecover.core.messages import Action, Note, Outcome, RepairAction, Result
from slurmrecover.core.readings import describe_offlining, flaw_after_repair, lasting_flaw
from slurmrecover.core.state import Incident, NodeState
from slurmrecover.core.state import RepairPhase as Phase

_RETURNED = "Someone has put the node back in service, so {gpu} is not reset."
_STAYS_OUT = "The node stays out of service: {verdict}."

# None stands for any other outcome. An empty sentence is not worth a line in the journal.
# fmt: off
TABLE: dict[Phase, dict[Outcome | None, tuple[Phase, str]]] = {
    Phase.DRAINING: {
        Outcome.DONE:      (Phase.SURVEYING, "Drained the node, so that no new job lands on {target}."),
        Outcome.ALREADY:   (Phase.SURVEYING, "The node is drained already."),
        Outcome.FOREIGN:   (Phase.SURVEYING, "Someone else has taken the node out, and their reason stays."),
        Outcome.WITHHELD:  (Phase.SURVEYING, "Would have drained the node, but {detail}."),
        None:              (Phase.SURVEYING, "Could not drain the node: {detail}"),
    },
    Phase.SURVEYING: {
        Outcome.HARMLESS:  (Phase.CLOSED, "{gpu} needs no repair."),
        Outcome.WITHHELD:  (Phase.WITHHELD, "Would have kept the node out until {gpu} has {remedy}."),
        Outcome.CONDEMNED: (Phase.KEEPING_OUT, _STAYS_OUT),
        Outcome.LINK_DOWN: (Phase.AWAITING_LINK, "The node stays out until its link is back."),
        None:              (Phase.INSPECTING, ""),
    },
    Phase.AWAITING_LINK: {
        Outcome.DONE:      (Phase.VERIFYING, ""),
        None:              (Phase.KEEPING_OUT, _STAYS_OUT),
    },
    Phase.INSPECTING: {
        Outcome.DONE:      (Phase.AWAITING_IDLE, "{detail}"),
        Outcome.CONDEMNED: (Phase.KEEPING_OUT, _STAYS_OUT),
        None:              (Phase.AWAITING_IDLE, "{gpu} cannot be read before its reset: {detail}"),
    },
    Phase.AWAITING_IDLE: {
        Outcome.DONE:      (Phase.RESETTING, "No job holds {gpu} any more."),
        None:              (Phase.KEEPING_OUT, _STAYS_OUT),
    },
    Phase.RESETTING: {
        Outcome.DONE:      (Phase.VERIFYING, "Reset {gpu}."),
        Outcome.ALREADY:   (Phase.VERIFYING, "{gpu} has been reset already."),
        Outcome.BUSY:      (Phase.AWAITING_IDLE, "A job holds {gpu} again."),
        Outcome.FOREIGN:   (Phase.CLOSED, _RETURNED),
        Outcome.WITHHELD:  (Phase.WITHHELD, "Would have reset {gpu}, but {detail}."),
        None:              (Phase.KEEPING_OUT, _STAYS_OUT),
    },
    Phase.VERIFYING: {
        Outcome.DONE:      (Phase.RESUMING, "Verified {gpu}: {detail}."),
        Outcome.SHARED:    (Phase.CLOSED, "Verified {gpu}: {detail}. The node stays out for another fault."),
        None:              (Phase.KEEPING_OUT, _STAYS_OUT),
    },
    Phase.RESUMING: {
        Outcome.DONE:      (Phase.CLOSED, "The node is back in service."),
        Outcome.ALREADY:   (Phase.CLOSED, "The node is in service already."),
        Outcome.FOREIGN:   (Phase.CLOSED, "The node stays out, because its drain is not ours to undo."),
        Outcome.WITHHELD:  (Phase.WITHHELD, "Would have resumed the node, but {detail}."),
        None:              (Phase.WITHHELD, "Could not resume the node: {detail}"),
    },
    Phase.KEEPING_OUT: {
        Outcome.FAILED:    (Phase.KEPT_OUT, "Could not put that into the node's drain reason: {detail}"),
        None:              (Phase.KEPT_OUT, ""),
    },
}
# fmt: on

_AWAITED = {
    Remedy.AWAIT_LINK: "its link back",
    Remedy.RESET_GPU: "had a reset",
    Remedy.REBOOT: "had a reboot",
    Remedy.DRAIN: "been looked at",
    Remedy.REPLACE: "been replaced",
}
_VERDICTS = {
    Remedy.REBOOT: "it needs a reboot of the node",
    Remedy.DRAIN: "a person must look at it",
    Remedy.REPLACE: "it must be replaced",
}
_FAILURES = {
    Phase.AWAITING_LINK: "it is unknown whether the link is back",
    Phase.AWAITING_IDLE: "it is unknown whether the GPU is idle",
    Phase.RESETTING: "the reset failed",
    Phase.VERIFYING: "the GPU cannot be verified",
}


def is_active(incident: Incident) -> bool:
    return incident.phase in TABLE


def expects_return(state: NodeState, incident_id: int) -> bool:
    """Whether the node should come back by itself, which makes it worth a job's wait."""
    return not any(
        (incident.verdict and incident.phase is not Phase.CLOSED)
        or (incident.phase is Phase.WITHHELD and incident.drained_at is not None)
        or (incident.id == incident_id and incident.drained_by_others)
        for incident in state.incidents.values()
    )


def verdict_from_faults(incident: Incident) -> str:
    if verdict := _VERDICTS.get(incident.remedy):
        why = incident.strongest.diagnosis.explanation
        return verdict if why == incident.cause.diagnosis.explanation else f"{why}, so {verdict}"
    if incident.remedy is not Remedy.RESET_GPU:
        return ""
    if incident.pci == UNKNOWN_GPU:
        return "the log does not say which GPU to reset; reboot the node"
    if incident.gpu is None:
        return "the driver does not list this GPU; reboot the node"
    if incident.gpu.amd:
        return "slurmrecover cannot reset an AMD GPU; reboot the node"
    if incident.gpu.instances:
        return "a reset would remove its MIG instances; reset it and make them again, or reboot the node"
    return ""


def drain_reason(incident: Incident) -> str:
    """`sinfo -R` shows 20 characters by default, which is just enough for the prefix and the Xid."""
    plan = "returns when the link does" if incident.ports else "to be reset once it is idle"
    return f"{REASON_PREFIX} {incident.summary}; {incident.verdict or plan}"


def enter(incident: Incident, phase: Phase, sentence: str = "") -> Iterator[Action]:
    incident.phase = phase
    if sentence:
        yield Note("node", sentence, incident=incident.id)
    if is_active(incident):
        yield RepairAction(replace(incident))


def condemn(incident: Incident, verdict: str) -> Iterator[Action]:
    """Stops a repair that has not touched the GPU yet. Otherwise the verdict counts at verification."""
    incident.verdict = verdict
    if incident.phase in (Phase.INSPECTING, Phase.AWAITING_IDLE, Phase.AWAITING_LINK):
        yield from enter(incident, Phase.KEEPING_OUT, _STAYS_OUT.format(verdict=verdict))


def advance(state: NodeState, incident: Incident, result: Result, now: float) -> Iterator[Action]:
    outcome, detail = _judge(state, incident, result, now)
    rows = TABLE[incident.phase]
    phase, sentence = rows.get(outcome) or rows[None]
    if phase is Phase.KEEPING_OUT and not incident.verdict:
        incident.verdict = f"{_FAILURES[incident.phase]} ({detail.rstrip('.')})"
    if phase is Phase.WITHHELD:
        incident.withheld_in = Phase.DRAINING if incident.phase is Phase.SURVEYING else incident.phase
    words = {"gpu": incident.place, "remedy": _AWAITED.get(incident.remedy), "verdict": incident.verdict}
    target = incident.place if incident.pci else "it"
    yield from enter(incident, phase, sentence.format(detail=detail, target=target, **words))


def _judge(state: NodeState, incident: Incident, result: Result, now: float) -> tuple[Outcome, str]:
    match incident.phase, result.outcome, result.reading:
        case Phase.DRAINING, Outcome.DONE | Outcome.ALREADY | Outcome.FOREIGN, _:
            incident.drained_at, incident.drained_by_others = now, result.outcome is Outcome.FOREIGN
            if result.outcome is Outcome.DONE:
                _forget_overruled_verdicts(state, incident)
        case Phase.RESUMING, Outcome.FOREIGN, _:
            incident.drained_by_others = True
        case Phase.SURVEYING, _, _:
            return _judge_need(incident), result.detail
        case Phase.INSPECTING, Outcome.DONE, reading if reading:
            incident.before = reading
            if not (flaw := lasting_flaw(reading)):
                return Outcome.DONE, describe_offlining(reading)
            incident.verdict = flaw
            return Outcome.CONDEMNED, ""
        case Phase.RESETTING | Phase.AWAITING_LINK, Outcome.DONE | Outcome.ALREADY, _:
            incident.reset_at = now
        case Phase.VERIFYING, Outcome.DONE, reading if reading:
            memory_fault = incident.gpu is not None and any(fault.diagnosis.memory for fault in incident.faults)
            incident.verdict = incident.verdict or flaw_after_repair(incident.before, reading, memory_fault) or ""
            if incident.verdict:
                return Outcome.CONDEMNED, ""
            return Outcome.SHARED if _another_keeps_node_out(state, incident) else Outcome.DONE, _evidence(incident)
    return result.outcome, result.detail


def _evidence(incident: Incident) -> str:
    if incident.gpu is None:
        return "its link has stayed up" if incident.ports else "it has had its reboot"
    if incident.gpu and incident.gpu.amd:
        return "its driver has brought it up"
    remapped = incident.before is not None and incident.before.remap_pending
    return "the bad row is remapped" if remapped else "it answers, and no memory awaits repair"


def _judge_need(incident: Incident) -> Outcome:
    if not incident.strongest.diagnosis.needs_repair:
        return Outcome.HARMLESS
    if incident.drained_at is None:
        return Outcome.WITHHELD
    if incident.verdict:
        return Outcome.CONDEMNED
    return Outcome.LINK_DOWN if incident.ports else Outcome.DONE


def _forget_overruled_verdicts(state: NodeState, incident: Incident) -> None:
    """The node was in service, so a person has overruled whatever kept it out before."""
    incident.verdict = verdict_from_faults(incident)
    for other in state.incidents.values():
        if other.phase in (Phase.KEPT_OUT, Phase.AWAITING_LINK):
            other.phase = Phase.CLOSED


def _another_keeps_node_out(state: NodeState, incident: Incident) -> bool:
    return any(
        other.id != incident.id
        and other.strongest.diagnosis.needs_repair
        and other.phase not in (Phase.CLOSED, Phase.RESUMING)
        and (other.drained_at is not None or is_active(other))
        for other in state.incidents.values()
    )
