"""Judges whether a repair has cured the part. The daemon only gathers the readings."""

from typing import NamedTuple

from slurmrecover.core.model.actions import Outcome, Result
from slurmrecover.core.model.faults import Gpu, Rung
from slurmrecover.core.model.readings import FABRIC_FIX, Reading, fabric_flaw, lasting_flaw
from slurmrecover.core.model.state import Incident, NodeState
from slurmrecover.core.repair import escalation

_RESET_STILL_ADVISED = (1, 2, 3, 4, 6, 7)
_FABRIC_SETTLES = 3  # a registration can take minutes


class Flaw(NamedTuple):
    """Why the part may not return to service."""

    text: str
    advice: str = ""  # for a person, where a reboot is not the next thing to try
    settles: int = 0  # times repair.settle in which it may pass, as the driver and the links come up
    is_lasting: bool = False  # no rung cures it


def scope(state: NodeState, incident: Incident) -> tuple[list[Gpu], bool]:
    """The GPUs that its repair has touched and no other incident answers for, and whether the whole node counts."""
    others = [each for each in state.open_repairs() if each.id != incident.id]
    gpus = [gpu for gpu in escalation.touched(state, incident) if all(each.pci != gpu.pci for each in others)]
    return gpus, not others and (incident.rung is Rung.REBOOT or (incident.gpu is None and incident.by_hand))


def judge(incident: Incident, result: Result) -> Flaw | None:
    """A result's detail is the first failure on the checklist, or why the GPU cannot be read."""
    if result.outcome is not Outcome.DONE or (reading := result.reading) is None:
        return Flaw(escalation.failure(incident, result.detail), settles=1)
    for pci, other in result.other_readings.items():
        if lasting := lasting_flaw(other):
            return Flaw(escalation.failure(incident, f"on GPU {pci}, {lasting}"))
    if lasting := lasting_flaw(reading):
        return Flaw(lasting, is_lasting=True)
    if (missing := ((incident.last_known and incident.last_known.links_up) or 0) - (reading.links_up or 0)) > 0:
        return Flaw(f"{missing} of its NVLinks did not come up", settles=1)
    if flaw := flaw_in(incident.before, reading, incident.is_of_memory):
        return flaw
    for pci, each in (("", reading), *result.other_readings.items()):
        if text := fabric_flaw(each):
            return Flaw(f"on GPU {pci}, {text}" if pci else text, FABRIC_FIX, _FABRIC_SETTLES)
    return Flaw(result.detail, settles=1) if result.detail else None


def flaw_in(before: Reading | None, after: Reading, memory_fault: bool) -> Flaw | None:
    if after.recovery_action in _RESET_STILL_ADVISED:
        return Flaw("the driver still advises a reset or a reboot")
    if after.banks_out_of_rows:
        return Flaw("a memory bank has no spare row left")
    if after.remap_pending:
        return Flaw("a row remap is still pending")
    if after.retirement_pending:
        return Flaw("a page retirement is still pending")
    if memory_fault and after.remap_pending is None and after.retirement_pending is None:
        return Flaw("the GPU does not report whether its memory was repaired", "check it with nvidia-smi -q")
    if after.uncorrected_errors and not (before and after.uncorrected_errors == before.uncorrected_errors):
        return Flaw("it has new uncorrectable memory errors since its repair")
    if before and (after.remapped_rows or 0) < (before.remapped_rows or 0):
        return Flaw("its repair lost a row remap instead of applying it")
    return None


def evidence(incident: Incident) -> str:
    """What a verification that has passed shows."""
    return "; ".join(filter(None, (_own_evidence(incident), incident.diagnostic)))


def _own_evidence(incident: Incident) -> str:
    if incident.is_maintenance:
        return "every idle GPU without a fault of its own responds"
    if incident.gpu is None:
        return "its link has stayed up" if incident.ports else "every GPU responds"
    if incident.gpu.amd:
        return "its driver has initialised it"
    remapped = incident.before is not None and incident.before.remap_pending
    return "the bad row is remapped" if remapped else "it responds, and no memory repair is pending"
