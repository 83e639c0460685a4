"""Faults of no device, which hit one named job and have nothing repaired: a drill, and a job's own hang."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.incidents import correlate
from slurmrecover.core.model.actions import Action
from slurmrecover.core.model.events import Drilled, Hung
from slurmrecover.core.model.faults import DRILL, HANG, Culprit, Diagnosis, Fault, Remedy, Restart, Scope
from slurmrecover.core.model.state import Incident, Job, NodeState


def begin_drill(state: NodeState, event: Drilled, now: float) -> Iterator[Action]:
    diagnosis = Diagnosis(
        "a fake fault to test recovery; nothing is broken",
        scope=Scope.NODE,
        culprit=Culprit.HARDWARE,
        remedy=Remedy.RESET_GPU if event.drains else Remedy.RESTART_APP,
        restart=Restart.ALL,
    )
    yield from correlate.begin(state, Fault(DRILL, "Drill", diagnosis, job=event.job, at=now, wall=event.wall), None)


def begin_hang(state: NodeState, event: Hung, now: float) -> Iterator[Action]:
    diagnosis = Diagnosis(event.finding, scope=Scope.NODE, remedy=Remedy.RESTART_APP, restart=Restart.ALL)
    yield from correlate.begin(state, Fault(HANG, "Hang", diagnosis, job=event.job, at=now, wall=event.wall), None)


def of_job(state: NodeState, kind: str, name: str, explanation: str, job: Job, now: float, part: str = "") -> Incident:
    """Only for its number. The job is known, and nothing is repaired."""
    diagnosis = Diagnosis(explanation, scope=Scope.NODE, remedy=Remedy.RESTART_APP, restart=Restart.NONE)
    fault = Fault(kind, name, diagnosis, part=part, job=job.id, at=now, wall=state.epoch + now)
    return state.new_incident(fault)


def spend(incident: Incident) -> None:
    """After its one survey, so that no later one stops the job again."""
    if (cause := incident.cause).is_synthetic:
        incident.faults = (replace(cause, diagnosis=replace(cause.diagnosis, restart=Restart.NONE)),)
