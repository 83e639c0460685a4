"""Leaves a mark in the node's state for each fault, crash and failed allocation, and counts them."""

from slurmrecover.core.model.faults import Fault, Rung
from slurmrecover.core.model.marks import Kind, Mark, with_mark
from slurmrecover.core.model.state import Incident, Job, NodeState, RepairPhase

_BY_RULE: dict[str, Kind] = {"kernel-crash": "crash", "hard-lockup": "crash", "oom-node": "oom"}
_ONE_EVENT_SECONDS = 5.0  # the kernel prints several lines for one
_QUICK_FAILURE_SECONDS = 300.0


def count(state: NodeState, what: str) -> None:
    state.counts = state.counts | {what: state.counts.get(what, 0) + 1}


def on_fault(state: NodeState, fault: Fault) -> None:
    kind = _BY_RULE.get(fault.name)
    if not kind and fault.name != "oom-job":
        return
    what = "crashes" if kind == "crash" else "oom-kills"
    if abs(fault.at - state.counted_at.get(what, -_ONE_EVENT_SECONDS)) >= _ONE_EVENT_SECONDS:
        state.counted_at = state.counted_at | {what: fault.at}
        count(state, what)
        if kind:  # a job that outgrows its own limit says nothing about the node
            state.marks = with_mark(state.marks, Mark(kind, fault.wall))


def on_incident(state: NodeState, incident: Incident) -> None:
    if incident.is_a_failure and all(each.incident != incident.id for each in state.marks):
        is_uncorrected = incident.is_of_memory and not incident.is_early
        mark = Mark("fault", incident.cause.wall, incident.uuid, None, incident.id, is_uncorrected)
        state.marks = with_mark(state.marks, mark)
        count(state, "faults")


def on_boot(state: NodeState, wall: float) -> bool:
    """Before the last boot's state is cleared. Returns whether it was unclean: an orderly shutdown stops the daemon."""
    is_ours = any(each.rung is Rung.REBOOT and each.phase is RepairPhase.REBOOTING for each in state.incidents.values())
    if is_unclean := bool(state.boot) and not (state.has_stopped or is_ours):
        on_unclean_boot(state, wall)
    state.counted_at = {}
    return is_unclean


def on_unclean_boot(state: NodeState, wall: float) -> None:
    state.marks = with_mark(state.marks, Mark("unclean-boot", wall))
    count(state, "unclean-boots")


def unclean_boots(state: NodeState, wall: float) -> int:
    """Within the budgets' window."""
    return sum(each.kind == "unclean-boot" and wall - each.wall < state.policy.budget_window for each in state.marks)


def on_retry(state: NodeState, incident: Incident, now: float) -> None:
    """A job has to start again because of this node."""
    state.marks = with_mark(state.marks, Mark("retry", state.epoch + now, incident.uuid))
    count(state, "retried-allocations")


def on_job_end(state: NodeState, job: Job, now: float) -> None:
    """Jobs fail by their own bugs all the time. So only the users count who failed at once since the last success."""
    parts = {gpu.uuid for gpu in state.gpus if not gpu.indexes().isdisjoint(job.gpus)}
    if job.hit or not job.ending:
        return
    if job.failed_at is None:
        state.marks = tuple(each for each in state.marks if each.kind != "failure" or each.part not in parts)
        return
    count(state, "failed-allocations")
    for part in sorted(parts) if job.since and job.failed_at - job.since < _QUICK_FAILURE_SECONDS else ():
        others = (each for each in state.marks if (each.kind, each.part, each.uid) != ("failure", part, job.uid))
        state.marks = with_mark(tuple(others), Mark("failure", state.epoch + now, part, job.uid))


def confirms_straggler(state: NodeState, uuid: str, uid: int, wall: float) -> bool:
    """Notes a job's word that it has slowed down on this GPU. One user's is never enough."""
    others = tuple(each for each in state.marks if (each.kind, each.part, each.uid) != ("straggler", uuid, uid))
    state.marks = with_mark(others, Mark("straggler", wall, uuid, uid))
    recent = [each for each in state.marks if each.kind == "straggler"]
    recent = [each for each in recent if 0 <= wall - each.wall <= state.policy.suspect_window]
    elsewhere = {each.uid for each in recent if each.part != uuid}
    return len({each.uid for each in recent} - elsewhere) >= state.policy.suspect_users
