"""The reasons that we give Slurm for a drain, which are all that other nodes can see of a repair."""

from slurmrecover.core.model.faults import Rung
from slurmrecover.core.model.slurm import REASON_PREFIX, NodeRecord
from slurmrecover.core.model.state import Incident
from slurmrecover.core.repair.escalation import UNTIL_CHECK_PASSES

DRILL = f"{REASON_PREFIX} drill; nothing is broken, and the node returns in a moment"
_VERIFYING = "being verified"
_PLANS = {
    None: "returns when the link does",
    Rung.RESET: "to be reset once it is idle",
    Rung.RELOAD: "the driver is to be reloaded once the GPUs are idle",
    Rung.REBOOT: "to be rebooted once the node is idle",
}


def of(incident: Incident) -> str:
    """`sinfo -R` shows 20 characters by default, which is just enough for the prefix and the Xid."""
    plan = _VERIFYING if incident.is_unclaimed else _PLANS[incident.rung]
    return DRILL if incident.cause.is_drill else f"{mark(incident)} {incident.verdict or plan}"


def mark(incident: Incident) -> str:
    """How its reason begins."""
    return DRILL if incident.cause.is_drill else f"{REASON_PREFIX} {incident.summary};"


def is_drain_of(incident: Incident, node: NodeRecord) -> bool:
    """By the marks that were journalled before the drain, so the wording can change in between."""
    return node.out_of_service and node.drain_id.startswith(incident.drain_marks)


def may_lift(incident: Incident, node: NodeRecord) -> bool:
    """An evacuation's drain is only for the incident that was opened to release it."""
    return node.ours or is_drain_of(incident, node)


def awaits_reboot(reason: str) -> bool:
    return reason.endswith(("reboot the node", "a reboot of the node"))


def promises_return(reason: str) -> bool:
    """Slurm adds its own words at a reboot, after a colon."""
    plan = reason.rpartition("; ")[2].partition(" : ")[0]
    return reason == DRILL or plan in (_VERIFYING, UNTIL_CHECK_PASSES, *_PLANS.values())
