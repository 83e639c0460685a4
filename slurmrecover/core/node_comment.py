"""What must outlast the journal, which a stateless node loses at each boot. It is kept in the node's Comment in Slurm.

That is the open repairs, and the past ones that still count for a budget or a probation. Every user can read it, so it
has no kernel lines. It is empty again a week after the last fault.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from slurmrecover.core import reconcile
from slurmrecover.core.incidents import pages
from slurmrecover.core.model.actions import Action, Note, OnJobEnd
from slurmrecover.core.model.faults import DRILL, MAINTENANCE, Diagnosis, Fault, Remedy, Restart, Rung
from slurmrecover.core.model.job_history import MarkedList
from slurmrecover.core.model.marks import Mark
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.slurm import NodeRecord
from slurmrecover.core.model.state import Attempt, Incident, NodeState
from slurmrecover.core.repair import escalation, reasons
from slurmrecover.core.repair import machine as repair
from slurmrecover.core.repair.table import Trigger

_MAX_ATTEMPTS, _MAX_MARKS = 32, 8
_DRILL = Fault(DRILL, "Drill", Diagnosis("a drill that was interrupted", remedy=Remedy.RESET_GPU))


class Repair(Struct, frozen=True, omit_defaults=True):
    """An open incident."""

    id: int
    boot: str
    cause: Fault
    strongest: Fault | None = None  # if that is another
    uuid: str = ""
    rung: Rung | None = None
    failed_rung: Rung | None = None
    is_rebooting: bool = False  # at our request
    verdict: str = ""
    quarantined: bool = False
    outlasted_maintenance: bool = False
    is_undrained: bool = False
    drained_by_others: bool = False
    links_up: int | None = None
    serial: str | None = None
    part_number: str | None = None


class Entry(Struct, frozen=True, omit_defaults=True):
    """Each has one field set. The list is flat, since it ends at its first `}]`."""

    repair: Repair | None = None
    attempt: Attempt | None = None
    mark: Mark | None = None
    excluding: tuple[int, int] | None = None  # a requeued job and its next run, whose ExcNodeList we must put back
    paused: bool = False
    site_weight: int | None = None
    offline_pages: tuple[int, ...] = ()


LIST = MarkedList("slurmrecover:v1:", list[Entry])


def entries(state: NodeState, wall: float) -> list[Entry]:
    held = (each for each in state.faulty_parts() if each.drained_at is not None or each.verdict)
    attempts = [each for each in escalation.recent_attempts(state, wall) if each.part != MAINTENANCE]
    marks = [each for each in state.marks if each.kind in ("fault", "unclean-boot")]
    runs = state.recoveries.values()
    found = [
        *(Entry(repair=_repair_of(state, each)) for each in held),
        *(Entry(attempt=replace(each, line="")) for each in attempts[-_MAX_ATTEMPTS:]),
        *(Entry(mark=each) for each in marks[-_MAX_MARKS:] if wall - each.wall < state.policy.budget_window),
        *(Entry(excluding=(it.record.id, it.record.restarts + 1)) for it in runs if it.placement.exclude_node),
        Entry(paused=state.paused),
        Entry(site_weight=state.site_weight),
        Entry(offline_pages=state.offline_pages),
    ]
    return [each for each in found if each != Entry()]


def _repair_of(state: NodeState, incident: Incident) -> Repair:
    reading = incident.last_known or incident.before or Reading()
    return Repair(
        id=incident.id,
        boot=state.boot,
        cause=_past(incident.cause),
        strongest=None if incident.strongest is incident.cause else _past(incident.strongest),
        uuid=incident.uuid,
        rung=incident.rung,
        failed_rung=incident.failed_rung,
        is_rebooting=reconcile.is_our_reboot(incident),
        verdict=incident.verdict,
        quarantined=incident.quarantined,
        outlasted_maintenance=incident.outlasted_maintenance,
        is_undrained=incident.drained_at is None,
        drained_by_others=incident.drained_by_others,
        links_up=reading.links_up,
        serial=reading.serial,
        part_number=reading.part_number,
    )


def _past(fault: Fault) -> Fault:
    """Its jobs have been dealt with, and its clock may be gone."""
    diagnosis = replace(fault.diagnosis, restart=Restart.NONE, taints=False)
    return Fault(fault.kind, fault.name, diagnosis, fault.code, fault.pci, fault.gpu, part=fault.part, wall=fault.wall)


def verdicts(comment: str) -> list[str]:
    """Why the node must stay out, whoever's reason it has."""
    repairs = (each.repair for each in LIST.read(comment) if each.repair and each.repair.verdict)
    return [
        f"{it.cause.label} on {it.cause.place(())}: {it.cause.diagnosis.explanation}; {it.verdict}" for it in repairs
    ]


def recall(state: NodeState, node: NodeRecord, now: float) -> Iterator[Action]:
    """Into a new journal, which may have numbered some incidents of its own by now."""
    found, offset = LIST.read(node.comment), state.incident_count
    state.is_new = False
    attempts = [replace(it.attempt, incident=it.attempt.incident + offset) for it in found if it.attempt]
    marks = [replace(it.mark, incident=it.mark.incident and it.mark.incident + offset) for it in found if it.mark]
    repairs = [replace(it.repair, id=it.repair.id + offset) for it in found if it.repair]
    numbers = [*(it.incident for it in attempts), *(it.incident or 0 for it in marks), *(it.id for it in repairs)]
    state.incident_count = max([offset, *numbers])
    state.attempts, state.marks = (*attempts, *state.attempts), (*marks, *state.marks)
    for each in found:
        yield from [OnJobEnd(*each.excluding, (state.node,))] if each.excluding else ()
        state.paused |= each.paused
        state.site_weight = each.site_weight if state.site_weight is None else state.site_weight
        state.offline_pages = tuple(dict.fromkeys(state.offline_pages + each.offline_pages))
    if found:
        state.comment_digest = None
        yield Note(
            "daemon.recalled",
            "The daemon's journal is empty, so the repair history was restored from the node's Comment in Slurm.",
        )
        yield from pages.apply_again(state)
    if node.ours and node.reason == reasons.DRILL:
        repairs += [] if state.open_repairs() else [Repair(state.incident_count + 1, "", _DRILL)]
        state.incident_count += 1
    if repairs:
        state.has_drained |= node.ours
    elif node.ours and not state.open_repairs():
        yield from repair.adopt_drain(state, now)
    for was in repairs:
        yield from _take_up(state, replace(was, is_undrained=was.is_undrained and not node.ours), now)


def _take_up(state: NodeState, was: Repair, now: float) -> Iterator[Action]:
    faults = (was.cause, *filter(None, [was.strongest]))
    incident = Incident(was.id, was.cause.subject, None, faults, 0.0, uuid=was.uuid)
    incident.drained_at = None if was.is_undrained else 0.0
    incident.gpu = next((gpu for gpu in state.gpus if gpu.pci == incident.pci), None)
    incident.last_known = Reading(links_up=was.links_up, serial=was.serial, part_number=was.part_number)
    incident.rung, incident.failed_rung, incident.drained_by_others = was.rung, was.failed_rung, was.drained_by_others
    incident.verdict, incident.quarantined = was.verdict, was.quarantined
    incident.outlasted_maintenance, incident.drain_marks = was.outlasted_maintenance, (reasons.mark(incident),)
    if again := next((each for each in state.open_repairs() if each.subject == incident.subject), None):
        yield from _add_past(state, again, incident, was, now)
        return
    state.incidents[incident.subject] = incident
    yield from repair.fire(state, incident, Trigger.ADOPTED, now)
    if was.boot != state.boot:
        yield from reconcile.check_after_reboot(state, incident, was.is_rebooting, now)
    elif was.is_undrained or not was.verdict:
        yield from repair.fire(state, incident, Trigger.RECALLED, now)


def _add_past(state: NodeState, again: Incident, earlier: Incident, was: Repair, now: float) -> Iterator[Action]:
    """The part has faulted since the daemon started, as a lost GPU does at each boot."""
    if again.uuid and again.uuid != was.uuid:
        return  # it was swapped
    again.uuid, again.last_known, again.drain_marks = (
        was.uuid,
        earlier.last_known,
        again.drain_marks + earlier.drain_marks,
    )
    if was.quarantined:
        again.verdict, again.quarantined = was.verdict, True
    elif was.is_rebooting and was.boot != state.boot:
        again.failed_rung, again.flaw = Rung.REBOOT, f"it faulted again after its repair ({again.cause.label})"
        escalation.note_result(state, earlier, again.flaw, None)
    yield from repair.reconsider(state, again, now)
