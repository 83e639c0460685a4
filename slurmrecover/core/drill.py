"""A rehearsal: a marked fault of no device, which hits one named job and never reaches the repair ladder."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core import incidents
from slurmrecover.core.faults import DRILL, Culprit, Diagnosis, Fault, Remedy, Restart, Scope
from slurmrecover.core.messages import Action, Drilled
from slurmrecover.core.state import Incident, NodeState


def begin(state: NodeState, event: Drilled, now: float) -> Iterator[Action]:
    diagnosis = Diagnosis(
        "a rehearsal, in which nothing is broken",
        scope=Scope.NODE,
        culprit=Culprit.HARDWARE,
        remedy=Remedy.RESET_GPU if event.drains else Remedy.RESTART_APP,
        restart=Restart.ALL,
    )
    yield from incidents.begin(state, Fault(DRILL, "Drill", diagnosis, job=event.job, at=now, wall=event.wall), None)


def spend(incident: Incident) -> None:
    """After its one survey, so that no later one stops the job again."""
    if incident.cause.is_drill:
        cause = incident.cause
        incident.faults = (replace(cause, diagnosis=replace(cause.diagnosis, restart=Restart.NONE)),)
