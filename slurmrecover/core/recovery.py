"""The job's side of an incident: fence, let it save, requeue, place, restart.

Each phase has one action. Its outcome, refined by `_judge`, picks a row of the table.
"""

from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import replace

from slurmrecover.core import repair
from slurmrecover.core.faults import Culprit, Fault
from slurmrecover.core.messages import Action, Note, Occupant, Outcome, RecoveryAction, Result
from slurmrecover.core.options import Options, parse_options
from slurmrecover.core.state import Incident, Job, NodeState, Policy, Poller, Recovery
from slurmrecover.core.state import RecoveryPhase as Phase
from slurmrecover.core.trail import Interruption, entry_for

_LEFT = "Job {job} had finished or was cancelled, so it is not restarted."
_LEFT_TO_SLURM = "Job {job} is left to Slurm's own timers: {detail}"
_REQUEUED = (Phase.FLUSHING, "Requeued job {job}.")
_SELF_REQUEUED = (Phase.FLUSHING, "Job {job} has been requeued already.")
_SPARE = (Phase.RELEASING, "A spare node is free for job {job}.")
_OWN_NODES = (Phase.RELEASING, "Job {job} can restart on its own nodes.")
_NO_ANSWER = (Phase.RELEASING, "Could not look for a spare, so job {job} waits in the queue: {detail}")

# None stands for any other outcome. An empty sentence is not worth a line in the journal.
# fmt: off
TABLE: dict[Phase, dict[Outcome | None, tuple[Phase, str]]] = {
    Phase.FENCING: {
        Outcome.DONE:        (Phase.REQUEUEING, "Fenced job {job}'s nodes, so that no other job takes them."),
        Outcome.WANTS_GRACE: (Phase.NOTIFYING, "Job {job} saves its own state, and gets {grace:g} s. {detail}"),
        Outcome.FOREIGN:     (Phase.CLOSED, "Another node's daemon is recovering job {job}."),
        Outcome.WITHHELD:    (Phase.CLOSED, "Would have requeued job {job}, but {detail}."),
        None:                (Phase.REQUEUEING, "Job {job}'s nodes could not be fenced: {detail}"),
    },
    Phase.NOTIFYING: {
        Outcome.DONE:        (Phase.GRACE, "{detail}"),
        None:                (Phase.REQUEUEING, "Job {job} was not told to save: {detail}"),
    },
    Phase.GRACE: {
        Outcome.DONE:        (Phase.REQUEUEING, "Job {job} acknowledged its save."),
        Outcome.TIMEOUT:     (Phase.REQUEUEING, "Job {job} did not confirm a save in {grace:g} s: not flushed."),
        Outcome.FAILED:      (Phase.REQUEUEING, "Job {job}'s save could not be followed: {detail}"),
        None:                (Phase.REQUEUEING, "Job {job} stopped before its grace time was up."),
    },
    Phase.REQUEUEING: {
        Outcome.DONE:        _REQUEUED,
        Outcome.ALREADY:     _SELF_REQUEUED,
        Outcome.UNCLEAR:     (Phase.SETTLING, "Job {job} is ending without an error; waiting to rule out a cancel."),
        Outcome.GONE:        (Phase.FINISHING, _LEFT),
        Outcome.WITHHELD:    (Phase.FINISHING, "Would have requeued job {job}, but {detail}."),
        None:                (Phase.FINISHING, "Job {job} could not be requeued: {detail}"),
    },
    Phase.SETTLING: {
        Outcome.DONE:        _REQUEUED,
        Outcome.ALREADY:     _SELF_REQUEUED,
        Outcome.GONE:        (Phase.FINISHING, _LEFT),
        None:                (Phase.FINISHING, "Job {job} was not requeued: {detail}"),
    },
    Phase.FLUSHING: {
        Outcome.DONE:        (Phase.PLACING, "Job {job} has ended on all its nodes."),
        Outcome.ALREADY:     (Phase.FINISHING, "Job {job} restarted."),
        Outcome.GONE:        (Phase.FINISHING, _LEFT),
        None:                (Phase.FINISHING, _LEFT_TO_SLURM),
    },
    Phase.PLACING: {
        Outcome.SPARE:           _SPARE,
        Outcome.OWN_NODES:       _OWN_NODES,
        Outcome.REPAIR_EXPECTED: (Phase.HOLDING, "No spare is free, so job {job} keeps its nodes for the repair."),
        Outcome.NO_ROOM:         (Phase.RELEASING, "No spare is free, so job {job} waits in the queue."),
        None:                    _NO_ANSWER,
    },
    Phase.HOLDING: {
        Outcome.SPARE:       _SPARE,
        Outcome.OWN_NODES:   _OWN_NODES,
        Outcome.GONE:        (Phase.RELEASING, ""),
        Outcome.FAILED:      _NO_ANSWER,
        None:                (Phase.RELEASING, "The repair will not end in time, so job {job} waits in the queue."),
    },
    Phase.RELEASING: {
        Outcome.DONE:        (Phase.STARTING, "Handed job {job} back to the scheduler."),
        Outcome.GONE:        (Phase.FINISHING, _LEFT),
        None:                (Phase.FINISHING, _LEFT_TO_SLURM),
    },
    Phase.STARTING: {
        Outcome.DONE:        (Phase.FINISHING, "Job {job} restarted on {detail}."),
        Outcome.GONE:        (Phase.FINISHING, _LEFT),
        Outcome.ALREADY:     (Phase.FINISHING, "Job {job} restarted."),
        Outcome.TIMEOUT:     (Phase.FINISHING, "Job {job} is requeued and waits for nodes."),
        None:                (Phase.FINISHING, _LEFT_TO_SLURM),
    },
    Phase.FINISHING: {
        Outcome.FAILED:      (Phase.CLOSED, "Could not tidy up after job {job}: {detail}"),
        None:                (Phase.CLOSED, ""),
    },
}
# fmt: on

# While a recovery is in one of these, the job's epilog waits: a job that has left its nodes is lost.
UNDECIDED = (Phase.FENCING, Phase.NOTIFYING, Phase.GRACE, Phase.REQUEUEING)

_STAGES = {
    Phase.FENCING: "fence",
    Phase.NOTIFYING: "grace",
    Phase.GRACE: "grace",
    Phase.REQUEUEING: "requeue",
    Phase.SETTLING: "requeue",
    Phase.FLUSHING: "flush",
    Phase.PLACING: "release",
    Phase.HOLDING: "repair",
    Phase.RELEASING: "release",
    Phase.STARTING: "schedule",
}


def begin(
    state: NodeState, incident: Incident, cause: Fault, job: Job, occupant: Occupant, now: float
) -> Iterator[Action]:
    record, share = occupant.record, occupant.allocation.share
    options = parse_options(record.comment)
    previous = entry_for(record.admin_comment, record.restarts - 1)
    fruitless_before = previous.fruitless if previous and not previous.acknowledged else 0
    recovery = Recovery(
        record=record,
        allocation=replace(occupant.allocation, share=replace(share, gpus={"": len(job.gpus)} | share.gpus)),
        options=options,
        node=state.node,
        incident=incident.id,
        cause=cause,
        codes=incident.codes,
        place=cause.place(state.gpus),
        grace=_grace(state.policy, options, job),
        script_saves=options.to_batch_shell or Poller.SCRIPT in job.pollers,
        fruitless=0 if Poller.CHECKPOINTER in job.pollers else fruitless_before + 1,
        suspect_since=job.suspect_since,
        drained_at=incident.drained_at,
        remarks=options.problems,
    )
    state.recoveries[recovery.key] = recovery
    held = f"Job {record.target} {'was using' if cause.gpu else 'is hit by the fault of'} {recovery.place}"
    if refusal := _refusal(state.policy, recovery):
        yield from enter(state, recovery, Phase.FINISHING, f"{held} but is not restarted: {refusal}.", now)
    else:
        yield from enter(state, recovery, Phase.FENCING, f"{held}.", now)


def _grace(policy: Policy, options: Options, job: Job) -> float:
    if options.grace is not None:
        return min(options.grace, policy.max_grace)
    listens = options.signal or job.pollers & {Poller.STEP, Poller.SCRIPT}
    return min(policy.default_grace, policy.max_grace) if listens else 0.0


def _refusal(policy: Policy, recovery: Recovery) -> str | None:
    limit = policy.restarts if recovery.options.restarts is None else recovery.options.restarts
    if not recovery.record.batch:
        return "Slurm can requeue only jobs from sbatch"
    if not recovery.record.requeueable:
        return "requeueing is off for it (--no-requeue, or the cluster's default)"
    if policy.needs_opt_in and not recovery.options.asked:
        return "this cluster restarts only jobs submitted with --comment=recover"
    if limit == 0 or recovery.fruitless > limit:
        return f"it has had its {limit} restarts without visible progress"
    return None


def enter(state: NodeState, recovery: Recovery, phase: Phase, sentence: str, now: float) -> Iterator[Action]:
    recovery.phase = phase
    recovery.entered = recovery.entered | {phase: now}
    if phase in (Phase.FINISHING, Phase.CLOSED):
        recovery.outcome = recovery.outcome or sentence
    if sentence:
        yield Note("job", sentence, recovery.incident, recovery.record.id, recovery.record.uid, story(recovery))
    if phase is Phase.CLOSED:
        del state.recoveries[recovery.key]
        if (job := state.jobs.get(recovery.record.id)) and job.hit and not state.recoveries_of(job.id):
            job.story = story(recovery)
    else:
        yield action(recovery)


def action(recovery: Recovery, repeated: bool = False) -> RecoveryAction:
    return RecoveryAction(replace(recovery), story(recovery), repeated)


def advance(state: NodeState, recovery: Recovery, result: Result, now: float) -> Iterator[Action]:
    rows = TABLE[recovery.phase]
    phase, template = rows.get(_judge(state, recovery, result.outcome)) or rows[None]
    sentence = template.format(job=recovery.record.target, grace=recovery.grace, detail=result.detail).strip()
    if phase is Phase.GRACE and not recovery.script_saves:
        recovery.saving_steps = result.steps
    if recovery.phase is Phase.GRACE and result.outcome is Outcome.TIMEOUT:
        recovery.remarks += (sentence,)
    yield from enter(state, recovery, phase, sentence, now)


def _judge(state: NodeState, recovery: Recovery, outcome: Outcome) -> Outcome:
    match recovery.phase, outcome:
        case Phase.FENCING, Outcome.DONE | Outcome.FAILED:
            recovery.fenced = outcome is Outcome.DONE
            if recovery.record.running and (recovery.grace or recovery.options.signal):
                return Outcome.WANTS_GRACE
        case Phase.PLACING | Phase.HOLDING, Outcome.SPARE:
            recovery.exclude_node = True
        case Phase.PLACING, Outcome.NO_ROOM if recovery.fenced:
            if repair.expects_return(state, recovery.incident):
                return Outcome.REPAIR_EXPECTED
    return outcome


def story(recovery: Recovery) -> Interruption:
    cause = recovery.cause

    def wall(moment: float | None) -> float | None:
        return None if moment is None else round(cause.wall_time(moment), 3)

    return Interruption(
        attempt=recovery.record.restarts,
        node=recovery.node,
        gpu=recovery.place,
        codes=recovery.codes,
        cause=cause.diagnosis.explanation,
        at=round(cause.wall, 3),
        doubtful=not cause.diagnosis.is_urgent and cause.diagnosis.culprit is not Culprit.HARDWARE,
        suspect_since=wall(recovery.suspect_since),
        stopped_at=wall(recovery.entered.get(Phase.PLACING)),
        saved_step=recovery.saved_step,
        fruitless=recovery.fruitless,
        excluded=recovery.exclude_node,
        phases=_durations(recovery),
        remarks=recovery.remarks,
        outcome=recovery.outcome,
    )


def _durations(recovery: Recovery) -> dict[str, float]:
    drained = recovery.drained_at
    marks = [("attribute" if drained is None else "drain", recovery.cause.at)]
    marks += [] if drained is None else [("attribute", drained)]
    marks += [(_STAGES.get(phase, ""), moment) for phase, moment in recovery.entered.items()]
    durations: dict[str, float] = {}
    for (stage, began), (_, ended) in pairwise(marks):
        if stage:
            durations[stage] = round(durations.get(stage, 0.0) + max(0.0, ended - began), 3)
    return durations
