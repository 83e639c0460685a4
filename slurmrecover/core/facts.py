"""What a journal's note means in figures, for a fleet's collector."""

from typing import Annotated

from msgspec import Meta, Struct

from slurmrecover.core.model.actions import Note
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.core.model.state import Incident, NodeState, Recovery
from slurmrecover.core.repair import machine as repair

_MAX_LINES, _MAX_LINE = 8, 500
Moment = Annotated[float, Meta(ge=-1e11, le=1e11)]
Amount = Annotated[int, Meta(ge=0, le=10**7)]


class Board(Struct, frozen=True, omit_defaults=True):
    """What a ticket says about a GPU. What is unknown is empty."""

    pci: str = ""
    uuid: str = ""
    slot: str = ""
    serial: str = ""
    part_number: str = ""


class FaultFacts(Struct, frozen=True):
    """An incident as it stands."""

    number: int
    at: Moment
    kind: str
    label: str
    explanation: str
    part: str
    phase: str = ""
    verdict: str = ""
    lines: tuple[str, ...] = ()
    board: Board = Board()  # that had the fault, though another may be in its slot by now

    @property
    def key(self) -> str:
        """A new journal numbers its incidents from 1 again."""
        return f"{self.number}@{self.at!r}"


class RunFacts(Struct, frozen=True):
    """The job that a note is about."""

    target: str
    name: str
    partition: str
    nodes: Amount
    gpus: Amount  # as if each of its nodes had as many as this one
    user: str = ""
    account: str = ""


class Facts(Struct, frozen=True, omit_defaults=True):
    """What is stored with each note."""

    is_out: bool = False  # of service, on our account
    fault: FaultFacts | None = None
    run: RunFacts | None = None
    code: str = ""  # the note's


def of_note(note: Note, before: NodeState, after: NodeState) -> Facts:
    """A recovery that has just closed is found in the state before."""
    runs = [*after.recoveries_of(note.job), *before.recoveries_of(note.job)] if note.job else []
    run = next((each for each in runs if each.incident == note.incident), None)
    incident = after.incident_by_id(note.incident or 0)
    is_counted = incident and (incident.is_a_failure or (run and not incident.cause.is_synthetic))
    fault = of_incident(incident) if incident and is_counted else None
    return Facts(bool(repair.holding(after)), fault, _of_run(run) if run else None, note.code)


def of_incident(incident: Incident) -> FaultFacts:
    cause, lines = incident.cause, [fault.line[:_MAX_LINE] for fault in incident.faults if fault.line]
    words = (cause.kind, cause.label, cause.diagnosis.explanation, incident.place, incident.phase.value)
    evidence = tuple(lines[:_MAX_LINES]), _board(incident)
    return FaultFacts(incident.id, incident.faults[0].wall, *words, incident.verdict, *evidence)


def _board(incident: Incident) -> Board:
    gpu = incident.gpu
    is_swapped = gpu is not None and gpu.uuid != incident.uuid  # the readings are then the new GPU's
    readings = (each for each in (incident.last_known, incident.before) if each and each.serial and not is_swapped)
    reading, slot = next(readings, Reading()), gpu.slot if gpu else None
    return Board(incident.pci or "", incident.uuid, slot or "", reading.serial or "", reading.part_number or "")


def _of_run(run: Recovery) -> RunFacts:
    nodes = len(run.allocation.nodes) or 1
    return of_job(run.record, nodes, nodes * run.allocation.share.gpus.get("", 0))


def of_job(record: JobRecord, nodes: int = 0, gpus: int = 0) -> RunFacts:
    return RunFacts(record.target, record.name, record.partition, nodes, gpus, record.user, record.account)
