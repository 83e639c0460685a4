"""Runs a recovery by its table: begins one, notes what each result shows, and takes the row that fits."""

from collections.abc import Iterator
from enum import Enum
from itertools import chain

from msgspec.structs import replace

from slurmrecover.core.health import history
from slurmrecover.core.model.actions import (
    Action,
    AwaitReturn,
    LocalJob,
    MailOwner,
    Note,
    Outcome,
    RecoveryAction,
    RequeueLostRun,
    Result,
)
from slurmrecover.core.model.faults import DEAD_NODE, EVACUATION, HANG, LAUNCHER, RETURNED_HOST, Fault
from slurmrecover.core.model.job_history import entry_for, notice_of, read_history
from slurmrecover.core.model.options import Options, parse_options
from slurmrecover.core.model.retry import Failure
from slurmrecover.core.model.slurm import TOP_PRIORITY
from slurmrecover.core.model.state import Incident, Job, NodeState, Placement, Policy, Poller, Recovery, SaveRequest
from slurmrecover.core.model.state import RecoveryPhase as Phase
from slurmrecover.core.model.state import RestartReason as Reason
from slurmrecover.core.model.table import Transition
from slurmrecover.core.recovery import eligibility
from slurmrecover.core.recovery.summary import story
from slurmrecover.core.recovery.table import TABLE, Trigger
from slurmrecover.core.repair import machine as repair

# While a recovery is in one of these, the job's epilog waits: a job that has left its nodes is lost.
UNDECIDED = (Phase.CONSULTING, Phase.RELAUNCHING, Phase.FENCING, Phase.NOTIFYING, Phase.GRACE, Phase.REQUEUEING)
_UP_TO_REQUEUE = (*UNDECIDED, Phase.FOLLOWING)
_UNSAVED_SECONDS = 6.0  # the controller saves its state every five
_LEFT_ALONE = (Outcome.OVER_BUDGET, Outcome.BLOCKED)  # instead of a fence
_RERUNS = (Reason.FAILED, Reason.TIME_LIMIT)
_MAILED = ("job.released", "job.relaunched", "job.held")
_UNSAVEABLE = (DEAD_NODE, RETURNED_HOST, LAUNCHER)  # its ranks cannot reach each other, or have ended
_PLIGHTS = {
    HANG: "hangs",
    EVACUATION: "is moved off {cause.part} for maintenance: {cause.diagnosis.explanation}",
    DEAD_NODE: "has lost {cause.part}",
    LAUNCHER: "has a launcher that reports: {cause.diagnosis.explanation}",
    RETURNED_HOST: "has lost its job step because of {cause.part}",
}
_REASONS = {
    Reason.IN_THE_WAY: "is blocking the repair of",
    Reason.EARLY: "has a spare node free, and is being moved off",
    Reason.TURNED_AWAY: "is blocked from starting on",
}


def begin(
    state: NodeState,
    incident: Incident,
    cause: Fault,
    local_job: LocalJob,
    now: float,
    reason: Reason = Reason.HIT,
    spares: tuple[str, ...] = (),
    failure: Failure | None = None,
    continuation: tuple[int, float] = (0, 0.0),
    launch: int = 0,
) -> Iterator[Action]:
    """A `continuation` has its number and its grace."""
    record, share, job = local_job.record, local_job.allocation.share, state.jobs[local_job.record.id]
    is_over, options = reason is Reason.REPLACED, parse_options(record.comment)
    job.hit |= not is_over
    replaced = (each.dead_nodes for each in read_history(record.admin_comment) if each.attempt == record.restarts)
    is_in_place = job.launcher_state is not None and reason not in (*_RERUNS, Reason.EVACUATED)
    previous = entry_for(record.admin_comment, record.restarts - 1)
    restarts = eligibility.count_restart(state.policy, job, record, reason, cause)
    # A second fault can come before the first one's boost is taken back.
    inherited = previous if previous and previous.boosted and record.priority == TOP_PRIORITY else None
    # A bad node that stays in service would otherwise lift the whole queue to the top, one job after another.
    had_no_good_node = reason is Reason.TURNED_AWAY and len(local_job.allocation.nodes) == 1
    may_boost = state.policy.boost and not (restarts.held or cause.is_owners_request or had_no_good_node)
    boosted = inherited is not None or (may_boost and record.priority != TOP_PRIORITY)
    bad_nodes = previous.exclusions if previous and reason is Reason.TURNED_AWAY else ()
    remarks = options.problems
    out = cause.part if reason is Reason.EVACUATED else None if cause.is_synthetic or job.launcher_state else state.node
    if out in local_job.allocation.required:
        remarks += (f"It asked for {out} by name, so it can restart only when that node is back.",)
    recovery = Recovery(
        record=record,
        allocation=replace(local_job.allocation, share=replace(share, gpus={"": len(job.gpus)} | share.gpus)),
        launch=launch if is_over else job.launch if is_in_place else 0,
        node=state.node,
        incident=incident.id,
        cause=cause,
        codes=incident.codes,
        place=cause.place(state.gpus),
        reason=reason,
        drained_at=incident.drained_at,
        suspect_since=job.suspect_since,
        save=SaveRequest()
        if cause.kind in _UNSAVEABLE
        else _save_request(state.policy, options, job, reason, continuation[1]),
        restarts=restarts,
        placement=Placement(spares, bad_nodes, boosted=boosted, nice=(inherited or record).nice),
        dead_nodes=tuple(dict.fromkeys(chain(cause.nodes, *replaced))),
        remarks=remarks,
        failure=failure,
        continuation=continuation[0],
        reached_step=job.reached[1] if is_over and job.reached and job.reached[0] == launch else None,
    )
    is_doomed = job.failed_at is not None or job.ending or job.suspect_since is not None or not record.running
    is_forced = reason is Reason.HIT and not (cause.is_synthetic or recovery.save.grace or recovery.save.signal)
    recovery.kills_working_job = is_forced and not is_doomed
    if state.recoveries.setdefault(recovery.key, recovery) is not recovery:
        return  # two components of a heterogeneous job share this node
    if reason in (Reason.HIT, Reason.TURNED_AWAY) and not cause.is_synthetic:
        history.on_retry(state, incident, now)
    how = _REASONS.get(reason) or ("was using" if cause.gpu or cause.is_drill else "is affected by the fault of")
    plight = _PLIGHTS.get(cause.kind, "").format(cause=cause) or f"{how} {recovery.place}"
    found = f"Job {record.whole} {plight}"
    if reason in _RERUNS:
        found = f"In job {record.whole}, {story(recovery).headline} ({cause.diagnosis.explanation})"
    trigger = Trigger.REPLACED if is_over else Trigger.LAUNCHER_FOUND if is_in_place else Trigger.BEGUN
    yield from fire(state, recovery, trigger, now, found)


def _save_request(policy: Policy, options: Options, job: Job, reason: Reason, limit_grace: float) -> SaveRequest:
    if reason in (Reason.TURNED_AWAY, Reason.FAILED):
        return SaveRequest()
    listens = bool(options.signal) or job.reads_notices
    stands_still = reason is not Reason.HIT and bool(job.pollers & {Poller.CHECKPOINTER, Poller.LOOP})
    is_optional = stands_still and reason in (Reason.EARLY, Reason.EVACUATED) and not listens
    grace = policy.default_grace * listens if options.grace is None else options.grace
    grace = grace or stands_still * (policy.max_grace if is_optional else policy.default_grace)
    script_saves = options.to_batch_shell or Poller.SCRIPT in job.pollers
    if reason is Reason.TIME_LIMIT:
        how = (options.signal, options.to_batch_shell, script_saves or not listens, stands_still)
        return SaveRequest(limit_grace, *how, may_finish=not listens)
    how = (options.signal, options.to_batch_shell, script_saves, stands_still)
    return SaveRequest(min(grace, policy.max_grace), *how, is_optional)


def hasten(state: NodeState, job: Job, incident: Incident, cause: Fault, now: float) -> Iterator[Action]:
    """A fault has hit a job that was only being asked to move."""
    for each in state.recoveries_of(job.id):
        if each.reason is Reason.EVACUATED and not each.has_requeued:
            each.incident, each.cause, each.codes = incident.id, cause, incident.codes
            each.place, each.reason = cause.place(state.gpus), Reason.HIT
        if each.save.is_optional and not each.in_place:
            each.save = replace(each.save, is_optional=False, grace=0.0)
            yield from fire(state, each, Trigger.HIT, now)


def fire(state: NodeState, recovery: Recovery, trigger: Enum, now: float, detail: str = "") -> Iterator[Action]:
    """The only place where a recovery's phase changes."""
    if (row := TABLE.choose(recovery.phase, trigger, state, recovery)) is None:
        return
    record, refusal = recovery.record, eligibility.refusal(state.policy, recovery.record)
    counts = {"grace": recovery.save.grace, "restarts": recovery.restarts.without_progress}
    words = {"detail": detail, "refusal": refusal, "decision": recovery.failure and recovery.failure.decision}
    sentence = row.text.format(job=record.whole, **words, **counts).strip()
    if recovery.phase in (Phase.PLACING, Phase.AWAITING_REPAIR) and row.to is Phase.RELEASING:
        is_exposed = repair.is_unguarded(state) and recovery.node not in recovery.allocation.required
        recovery.placement = replace(recovery.placement, exclude_node=trigger is Outcome.SPARE or is_exposed)
    if row.code == "job.save-unconfirmed":
        recovery.remarks += (sentence,)
    yield Transition(recovery.key, recovery.phase, trigger, row.to)
    recovery.phase, recovery.entered = row.to, {row.to: now} | recovery.entered
    if row.to in (Phase.FOLLOWING, Phase.RECORDING, Phase.FINISHING, Phase.CLOSED) and not recovery.outcome:
        recovery.outcome, recovery.outcome_code = sentence, row.code
    if sentence:
        yield _note(recovery, row.code, sentence)
    if row.code == "job.held":
        yield Note("alert.job-held", sentence, recovery.incident, record.id, record.uid)
    if row.code in _MAILED:
        yield from _mail(recovery, is_held=row.code == "job.held")
    if row.to is Phase.FINISHING and recovery.has_requeued and now - recovery.requeued_at < _UNSAVED_SECONDS:
        yield RequeueLostRun(record.id, record.restarts, record.uid, was_requeued=True)
    if row.to is Phase.CLOSED:
        _close(state, recovery, trigger)
    else:
        yield action(recovery)


def _note(recovery: Recovery, code: str, sentence: str) -> Note:
    return Note(code, sentence, recovery.incident, recovery.record.id, recovery.record.uid, story(recovery))


def _mail(recovery: Recovery, is_held: bool) -> Iterator[Action]:
    """Not of what its owner has asked for, or of a start that it never noticed."""
    is_news = recovery.reason not in (*_RERUNS, Reason.TURNED_AWAY) and not recovery.cause.is_drill
    if recovery.allocation.mail_user and (is_news or is_held):
        yield MailOwner(
            recovery.record, recovery.allocation, notice_of(story(recovery), recovery.record.whole), is_held
        )


def _close(state: NodeState, recovery: Recovery, trigger: Enum) -> None:
    del state.recoveries[recovery.key]
    job = None if Phase.RECORDING in recovery.entered else state.jobs.get(recovery.record.id)
    if job and trigger in _LEFT_ALONE:
        job.hit = False
        if trigger is Outcome.OVER_BUDGET:
            job.spared_from, job.had_failed_step = recovery.incident, recovery.record.step_failed
    elif job and job.hit and not state.recoveries_of(job.id):
        job.story, job.name = story(recovery), recovery.record.whole
        # A job that a drill or an early move has left running must still be recovered from a real fault.
        is_unharmed = recovery.cause.is_synthetic or recovery.reason in (Reason.EARLY, Reason.TURNED_AWAY)
        job.hit = job.ending or not is_unharmed or recovery.has_requeued


def action(recovery: Recovery, repeated: bool = False) -> RecoveryAction:
    return RecoveryAction(replace(recovery), story(recovery), repeated)


def advance(state: NodeState, recovery: Recovery, result: Result, now: float) -> Iterator[Action]:
    """Takes the result of the current phase's action."""
    save, job = recovery.save, recovery.record.whole
    match recovery.phase, result.outcome:
        case Phase.RELAUNCHING, Outcome.GONE:  # the launcher has seen to any save
            recovery.save = replace(save, grace=0.0, is_optional=False, signal=None)
        case Phase.REQUEUEING, Outcome.UNCLEAR:
            recovery.dependents = result.dependents
        case _, Outcome.FORGOTTEN:  # the later phases' timers start again
            recovery.entered = {phase: at for phase, at in recovery.entered.items() if phase in _UP_TO_REQUEUE}
        case Phase.FENCING, outcome:
            recovery.fenced = outcome is Outcome.DONE
        case Phase.FOLLOWING, Outcome.TIMEOUT if not save.is_optional:
            recovery.fenced, recovery.outcome, recovery.outcome_code = True, "", ""
        case Phase.NOTIFYING, Outcome.DONE if not (save.script_saves or save.is_optional):
            recovery.saving_steps = result.steps
        case Phase.SETTING_DOWN | Phase.AWAITING_DOWN, Outcome.DONE:
            yield AwaitReturn(recovery.dead_nodes)
        case Phase.UNSTICKING, Outcome.DONE:
            yield from repair.demand_reboot(state, f"job {job}'s processes did not exit", now)
        case Phase.UNSTICKING, outcome:
            recovery.fenced &= outcome not in (Outcome.BUSY, Outcome.BLOCKED, Outcome.FOREIGN)  # which lift the fence
            text = "A job's processes have not exited, and the repair is waiting for them."
            yield Note("alert.processes-stuck", text, recovery.incident)
        case Phase.KEEPING_OUTPUT, Outcome.FAILED:
            recovery.remarks += (f"Could not back up job {job}'s output file: {result.detail}",)
            yield _note(recovery, "job.output-not-kept", recovery.remarks[-1])
    yield from fire(state, recovery, result.outcome, now, result.detail)


def flush_remark(state: NodeState, problem: str) -> str:
    return problem and f"Snapshots on {state.node} were not flushed to disk: {problem}"
