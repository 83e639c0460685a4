"""A recovery as an entry of the job's history, which `explain`, the job itself and other nodes read."""

from itertools import pairwise
from operator import itemgetter

from slurmrecover.core.model.faults import EVACUATION, HANG, LAUNCHER, RETURNED_HOST, Culprit
from slurmrecover.core.model.job_history import Interruption
from slurmrecover.core.model.state import Recovery, RestartReason
from slurmrecover.core.model.state import RecoveryPhase as Phase
from slurmrecover.core.model.suspicion import MAX_NODES

_STAGES = {
    Phase.CONSULTING: "attribute",
    Phase.RELAUNCHING: "relaunch",
    Phase.FENCING: "fence",
    Phase.FOLLOWING: "fence",
    Phase.NOTIFYING: "grace",
    Phase.GRACE: "grace",
    Phase.REQUEUEING: "requeue",
    Phase.SETTLING: "requeue",
    Phase.SETTING_DOWN: "down",
    Phase.AWAITING_DOWN: "down",
    Phase.EXPEDITING: "flush",
    Phase.FLUSHING: "flush",
    Phase.UNSTICKING: "flush",
    Phase.KEEPING_OUTPUT: "release",
    Phase.PLACING: "release",
    Phase.AWAITING_REPAIR: "repair",
    Phase.RELEASING: "release",
    Phase.STARTING: "schedule",
}


def story(recovery: Recovery) -> Interruption:
    cause, is_hang = recovery.cause, recovery.cause.kind == HANG

    def wall(moment: float | None) -> float | None:
        return None if moment is None else round(cause.wall_time(moment), 3)

    return Interruption(
        attempt=recovery.record.restarts,
        node=cause.nodes[0]
        if cause.nodes
        else cause.part
        if cause.kind in (RETURNED_HOST, EVACUATION)
        else recovery.node,
        gpu=recovery.place,
        codes=recovery.codes,
        cause=cause.diagnosis.explanation,
        at=round(cause.wall, 3),
        doubtful=is_hang
        or not (cause.is_asked or cause.diagnosis.is_urgent or cause.diagnosis.culprit is Culprit.HARDWARE),
        suspect_since=wall(recovery.suspect_since),
        stopped_at=wall(recovery.entered.get(Phase.KEEPING_OUTPUT) or recovery.entered.get(Phase.RECORDING)),
        saved_step=recovery.saved_step,
        restarts_without_progress=0 if recovery.in_place else recovery.restarts.without_progress,
        acknowledged=recovery.acknowledged,
        excluded=recovery.placement.exclude_node,
        watched=recovery.restarts.watched,
        held=recovery.restarts.held and not recovery.in_place,
        moved=recovery.reason is RestartReason.IN_THE_WAY,
        early=recovery.reason is RestartReason.EARLY,
        turned_away=recovery.restarts.turned_away,
        bad_nodes=recovery.placement.bad_nodes if recovery.placement.exclude_node else (),
        drill=cause.is_drill,
        evacuated=cause.kind == EVACUATION,
        boosted=recovery.placement.boosted and not recovery.in_place,
        nice=recovery.placement.nice,
        phases=_durations(recovery),
        remarks=recovery.remarks,
        outcome=recovery.outcome,
        outcome_code=recovery.outcome_code,
        launch=recovery.launch if recovery.in_place else 0,
        hang=is_hang,
        failure=recovery.failure,
        continuation=recovery.continuation,
        dead_nodes=cause.nodes[:MAX_NODES],
        was_batch_host=cause.has_batch_host,
        has_returned=cause.kind == RETURNED_HOST,
        by_launcher=cause.kind == LAUNCHER,
        reached_step=recovery.reached_step,
    )


def _durations(recovery: Recovery) -> dict[str, float]:
    # A drain that ran beside the recovery cost it no time.
    is_before = recovery.drained_at is not None and recovery.drained_at <= min(recovery.entered.values(), default=0)
    drained = recovery.drained_at if is_before else None
    marks = [("probe" if recovery.cause.nodes else "attribute" if drained is None else "drain", recovery.cause.at)]
    marks += [] if drained is None else [("attribute", drained)]
    marks += [(_STAGES.get(phase, ""), moment) for phase, moment in sorted(recovery.entered.items(), key=itemgetter(1))]
    durations: dict[str, float] = {}
    for (stage, began), (_, ended) in pairwise(marks):
        if stage:
            durations[stage] = round(durations.get(stage, 0.0) + max(0.0, ended - began), 3)
    return durations
