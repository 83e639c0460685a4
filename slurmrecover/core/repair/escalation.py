"""Chooses a repair from the fault, what has failed, the part's history and the budgets."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.model.faults import SITE, UNKNOWN_GPU, Fault, Gpu, Remedy, Rung
from slurmrecover.core.model.state import Attempt, Incident, NodeState, RecoveryPhase, RepairPhase

NAMES = {Rung.RESET: "a reset", Rung.RELOAD: "a driver reload", Rung.REBOOT: "a reboot"}
AT_WORK = (RepairPhase.RESETTING, RepairPhase.RELOADING, RepairPhase.REBOOTING)
UNTIL_CHECK_PASSES = "it returns once that check passes"
_FOR_A_PERSON = {Remedy.DRAIN: "it needs manual inspection", Remedy.REPLACE: "it must be replaced"}
_FIRST_RUNG = {Remedy.RESET_GPU: Rung.RESET, Remedy.REBOOT: Rung.REBOOT}
_FAILURES = {
    RepairPhase.AWAITING_LINK: "it is unknown whether the link is back",
    RepairPhase.AWAITING_IDLE: "it is unknown whether the GPU is idle",
    RepairPhase.RESETTING: "the reset failed",
    RepairPhase.RELOADING: "the driver reload failed",
    RepairPhase.REBOOTING: "the reboot failed",
    RepairPhase.VERIFYING: "the GPU cannot be verified",
    RepairPhase.TESTING: "repair.check failed",
}
_MAX_ATTEMPTS = 200
_DEGRADED_PROBATIONS = 2
_OUTLAST_A_REBOOT = (
    RecoveryPhase.FOLLOWING,
    RecoveryPhase.STARTING,
    RecoveryPhase.FINISHING,
    RecoveryPhase.EXCLUDING_NODE,
)


def plan(state: NodeState, incident: Incident) -> None:
    """Sets the mildest rung that may cure it. Without one it sets a verdict, unless it only waits for a link."""
    if incident.cause.is_drill:
        return
    relapse = _relapse(state, incident)
    if not incident.quarantined and (verdict := _beyond_repair(state, incident, relapse)):
        incident.verdict, incident.quarantined = verdict, True
    incident.rung = None
    if incident.verdict or (first := _FIRST_RUNG.get(incident.remedy)) is None:
        return
    useless = [rung.rank for rung in (incident.failed_rung, relapse and relapse.rung) if rung]
    left = [rung for rung in Rung if rung.rank >= first.rank and rung.rank > max(useless, default=-1)]
    fitting = [rung for rung in left if not _misfit(state, incident, rung)]
    affordable = [rung for rung in fitting if _is_affordable(state, incident, rung)]
    allowed = [rung for rung in affordable if rung in state.policy.rungs]
    # A reset that the site has switched off is still planned, so that the journal says what would have been done.
    incident.rung = next(iter(allowed), Rung.RESET if Rung.RESET in affordable else None)
    if incident.rung is not None:
        return
    spent = [rung for rung in fitting if rung not in affordable and rung in state.policy.rungs]
    incident.quarantined = bool(relapse or spent)
    incident.verdict = _why_none(state, incident, relapse, spent)


def climb(state: NodeState, incident: Incident, flaw: str, advice: str = "") -> None:
    """The rung that was tried is no cure, so the incident gets the next one, or a verdict."""
    note_result(state, incident, flaw, None)
    incident.flaw, incident.advice = flaw, advice
    if incident.by_hand or incident.rung is None:
        incident.verdict = incident.verdict or "; ".join(filter(None, (flaw, advice)))
        if incident.first_verdict and incident.verdict not in incident.first_verdict:
            incident.verdict = f"{incident.first_verdict}; when tested for release, {incident.verdict}"
        incident.quarantined |= incident.remedy in _FOR_A_PERSON
    else:
        incident.failed_rung = max(incident.rung, incident.failed_rung or incident.rung, key=lambda rung: rung.rank)
        plan(state, incident)


def failure(incident: Incident, detail: str) -> str:
    """Words the failure of its current action."""
    return f"{_FAILURES[incident.phase]} ({detail.rstrip('.')})"


def unmet_need(incident: Incident) -> str:
    """A fault that came during the repair may call for more than it."""
    needed = _FIRST_RUNG.get(incident.remedy)
    is_met = incident.remedy is Remedy.AWAIT_LINK or (needed and incident.rung and incident.rung.rank >= needed.rank)
    return "" if is_met or incident.by_hand else f"{incident.strongest.label} occurred during the repair"


def touched(state: NodeState, incident: Incident) -> tuple[Gpu, ...]:
    """The GPUs that its repair acts on."""
    if incident.is_maintenance:  # a job that has stayed all along is not waited for
        in_use = {index for job in state.jobs.values() for index in job.gpus}
        return tuple(gpu for gpu in state.gpus if in_use.isdisjoint(gpu.indexes()))
    if incident.rung in (Rung.RELOAD, Rung.REBOOT) or (incident.by_hand and incident.gpu is None):
        return state.gpus
    return tuple(gpu for gpu in state.gpus if gpu.pci in (incident.pci, *incident.peers))


def needs_gone(state: NodeState, incident: Incident, job: int, gpus: frozenset[int]) -> bool:
    if incident.rung is Rung.REBOOT or job in incident.blockers:
        return True
    return any(not gpu.indexes().isdisjoint(gpus) for gpu in touched(state, incident))


def waits_for(state: NodeState, incident: Incident, job: int, gpus: frozenset[int]) -> bool:
    """A launcher's idle node is not waited for. The reset is still refused while any process has the GPU open."""
    is_idle = job in state.jobs and state.jobs[job].is_idle and not incident.can_wait
    return needs_gone(state, incident, job, frozenset() if is_idle else gpus)


def would_cut_a_recovery_short(state: NodeState, incident: Incident) -> bool:
    """A job that has left this node may still be ending on its others, and need its requeue."""
    return incident.rung is Rung.REBOOT and any(
        each.phase not in _OUTLAST_A_REBOOT for each in state.recoveries.values()
    )


def may_reset_early(state: NodeState, gpu: Gpu, now: float) -> bool:
    """A reset that can wait leaves the last of the budget to one that cannot."""
    resets = used(state, Rung.RESET, gpu.uuid, state.epoch + now)
    return not gpu.amd and resets < max(state.policy.resets - 1, min(state.policy.resets, 1))


def note_attempt(state: NodeState, incident: Incident, now: float) -> None:
    cause, wall = incident.cause, state.epoch + now
    rung = incident.rung or Rung.RESET
    attempt = Attempt(incident.part, incident.id, rung, wall, incident.summary, cause.line, incident.by_hand)
    attempt = replace(attempt, could_wait=incident.can_wait, was_degraded=incident.was_degraded)
    state.attempts = (*recent_attempts(state, wall), attempt)[-_MAX_ATTEMPTS:]


def recent_attempts(state: NodeState, wall: float) -> list[Attempt]:
    oldest = wall - max(state.policy.budget_window, state.policy.probation * _DEGRADED_PROBATIONS)
    return [each for each in state.attempts if each.wall >= oldest]


def forget_attempt(state: NodeState, incident: Incident) -> None:
    state.attempts = tuple(each for each in state.attempts if each.incident != incident.id or each.result)


def note_cure(state: NodeState, incident: Incident, now: float) -> None:
    if incident.by_hand and incident.rung is None:  # released, so its history begins again
        state.attempts = tuple(each for each in state.attempts if each.part != incident.part or not each.result)
    note_result(state, incident, "verified", state.epoch + now)
    incident.quarantined, incident.first_verdict = False, ""
    forget_put_off(state, incident)


def forget_put_off(state: NodeState, incident: Incident) -> None:
    done = {gpu.pci for gpu in touched(state, incident)}
    state.put_off = {pci: fault for pci, fault in state.put_off.items() if pci not in done}


def probation_ends(state: NodeState, part: str) -> float | None:
    cure = _last_cure(state, part)
    if cure is None or cure.cured_wall is None:
        return None
    return cure.cured_wall + state.policy.probation * (_DEGRADED_PROBATIONS if cure.was_degraded else 1)


def note_result(state: NodeState, incident: Incident, result: str, cured_wall: float | None) -> None:
    state.attempts = tuple(
        replace(each, result=result, cured_wall=cured_wall)
        if each.incident == incident.id and not each.result
        else each
        for each in state.attempts
    )


def _last_cure(state: NodeState, part: str) -> Attempt | None:
    cures = [each for each in state.attempts if each.part == part and each.cured_wall is not None]
    return next((each for each in reversed(cures) if not each.could_wait), None)


def _relapse(state: NodeState, incident: Incident) -> Attempt | None:
    """The repair on whose probation this fault came."""
    return None if incident.can_wait or incident.remedy not in _FIRST_RUNG else _on_probation(state, incident)


def _on_probation(state: NodeState, incident: Incident) -> Attempt | None:
    if (ends := probation_ends(state, incident.part)) is None or not state.policy.probation:
        return None
    cure = _last_cure(state, incident.part)
    began = min(fault.wall for fault in _urgent(incident))
    return cure if cure and cure.incident != incident.id and began < ends else None


def awaits_check(state: NodeState, incident: Incident) -> bool:
    """It ends when the site's check passes again. One that flaps, or whose release has failed, is for a person."""
    return _is_a_checks(incident) and not (incident.by_hand or _on_probation(state, incident))


def _is_a_checks(incident: Incident) -> bool:
    return incident.remedy is Remedy.DRAIN and all(fault.kind == SITE for fault in _urgent(incident))


def _beyond_repair(state: NodeState, incident: Incident, relapse: Attempt | None) -> str:
    if _is_a_checks(incident) and _on_probation(state, incident):
        return "it failed again on probation, so it is quarantined"
    if _is_a_checks(incident) and incident.cause.diagnosis.is_rechecked:
        return UNTIL_CHECK_PASSES
    if verdict := _FOR_A_PERSON.get(incident.remedy):
        return _with_reason(incident, verdict)
    if relapse and any(fault.diagnosis.memory and not fault.diagnosis.can_wait for fault in _urgent(incident)):
        return f"its memory failed again on probation, after {NAMES[relapse.rung]}, so it is quarantined"
    return ""


def _urgent(incident: Incident) -> list[Fault]:
    return [fault for fault in incident.faults if fault.diagnosis.needs_repair]


def _with_reason(incident: Incident, verdict: str) -> str:
    why = incident.strongest.diagnosis.explanation
    return verdict if why == incident.cause.diagnosis.explanation else f"{why}, so {verdict}"


def _misfit(state: NodeState, incident: Incident, rung: Rung) -> str:
    if rung is Rung.REBOOT:  # Slurm would add to the other's reason
        return "someone else has drained the node" if incident.drained_by_others else ""
    if incident.pci == UNKNOWN_GPU:
        return "the log does not say which GPU to reset; reboot the node"
    if incident.gpu is None:
        return "the driver does not list this GPU; reboot the node"
    if incident.gpu.amd:
        return "slurmrecover cannot reset an AMD GPU; reboot the node"
    if any(gpu.instances for gpu in touched(state, replace(incident, rung=rung))):
        return "a reset would remove its MIG instances; reset it and recreate them, or reboot the node"
    return ""


def _counted(state: NodeState, rung: Rung, wall: float) -> list[Attempt]:
    since = wall - state.policy.budget_window
    return [each for each in state.attempts if each.rung is rung and not each.by_hand and each.wall > since]


def limit(state: NodeState, rung: Rung) -> int:
    return state.policy.resets if rung is Rung.RESET else state.policy.reboots


def used(state: NodeState, rung: Rung, part: str, wall: float) -> int:
    """Resets count for each part, and the others for the node."""
    return sum(rung is not Rung.RESET or each.part == part for each in _counted(state, rung, wall))


def budgets(state: NodeState, wall: float) -> Iterator[tuple[str, Gpu | None, int, int]]:
    """Each one's name, its GPU unless it is the node's, what is used and what is allowed."""
    for rung in Rung:
        for gpu in state.gpus if rung is Rung.RESET else (None,):
            yield f"{rung.value}s", gpu, used(state, rung, gpu.uuid if gpu else "", wall), limit(state, rung)
    yield "pages", None, len(state.offline_pages), state.policy.pages


def _is_affordable(state: NodeState, incident: Incident, rung: Rung) -> bool:
    return used(state, rung, incident.part, state.epoch + incident.last_at) < limit(state, rung)


def _why_none(state: NodeState, incident: Incident, relapse: Attempt | None, spent: list[Rung]) -> str:
    if spent:
        whose = "it" if spent[0] is Rung.RESET else "the node"
        return f"{whose} has used its budget of {spent[0].value}s ({limit(state, spent[0])}), so it is quarantined"
    if relapse:
        return f"it failed again on probation, after {NAMES[relapse.rung]}, so it is quarantined"
    if incident.flaw:
        advice = incident.advice or ("" if incident.failed_rung is Rung.REBOOT else "reboot the node")
        return "; ".join(filter(None, (incident.flaw, advice)))
    if incident.remedy is Remedy.RESET_GPU:
        return _misfit(state, incident, Rung.RESET) or "it needs a reset, but the reset budget is 0"
    return _with_reason(incident, "it needs a reboot of the node")
