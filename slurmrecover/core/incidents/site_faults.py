"""Makes a fault of what a site's own check has found. From there on it is treated as an Xid is."""

from slurmrecover.core.model.faults import SITE, Culprit, Diagnosis, Fault, Gpu, Remedy, Restart, Scope, Severity
from slurmrecover.core.model.state import Incident, NodeState


def fault(name: str, part: Gpu | str, remedy: Remedy, reason: str, still_works: bool, now: float, wall: float) -> Fault:
    """A `part` that is no GPU stands for the whole node. While it still works, only jobs that lose nothing leave."""
    pci = part.pci if isinstance(part, Gpu) else None
    diagnosis = Diagnosis(
        reason,
        severity=Severity.WARNING if remedy is Remedy.NONE else Severity.ERROR,
        scope=Scope.GPU if pci else Scope.NODE,
        culprit=Culprit.HARDWARE,
        remedy=remedy,
        restart=Restart.NONE if still_works or remedy is Remedy.NONE else Restart.ALL,
        early=still_works,
    )
    other = "" if isinstance(part, Gpu) else part
    return Fault(SITE, name, diagnosis, pci=pci, gpu=pci, part=other, source="the site's check", at=now, wall=wall)


def open_for(state: NodeState, repeat: Fault, of_any_gravity: bool) -> Incident | None:
    """A check runs every few minutes, and words its finding anew each time."""
    for incident in state.open_repairs():
        same = (each for each in incident.faults if (each.kind, each.name) == (SITE, repeat.name))
        if incident.subject == repeat.subject and any(
            of_any_gravity or _covers(each.diagnosis, repeat.diagnosis) for each in same
        ):
            return incident
    return None


def _covers(known: Diagnosis, new: Diagnosis) -> bool:
    return known.remedy.rank >= new.remedy.rank and known.restart.rank >= new.restart.rank
