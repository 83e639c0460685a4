"""Every transition of a recovery.

A recovery fences the job's nodes, lets it save, requeues it, waits for its flush, finds it room, and hands it back to
the scheduler. A job under `slurmrecover run` is first offered to its launcher, and goes this way only if that fails.

Each phase but CLOSED has one action. A row fires on that action's `Outcome`, or on a `Trigger` from outside.
"""

from collections.abc import Callable
from enum import Enum, auto

from slurmrecover.core.model.actions import Outcome
from slurmrecover.core.model.retry import Verdict
from slurmrecover.core.model.state import NodeState, Recovery
from slurmrecover.core.model.state import RecoveryPhase as Phase
from slurmrecover.core.model.table import Row, Table
from slurmrecover.core.recovery import eligibility
from slurmrecover.core.repair import machine as repair


class Trigger(Enum):
    """What moves a recovery, other than its own action's end."""

    BEGUN = auto()
    LAUNCHER_FOUND = auto()  # it begins, and the job has a launcher
    REPLACED = auto()  # it begins, and the job's launcher has restarted it already
    HIT = auto()  # a fault has hit a job that was only asked to move
    REPAIR_GIVEN_UP = auto()  # the node is no longer expected back soon
    REBOOTED = auto()


def _is(test: Callable[[Recovery], object]) -> Callable[[NodeState, Recovery], object]:
    return lambda _, recovery: test(recovery)


_saves = _is(lambda it: it.record.running and (it.save.grace or it.save.signal))
_optional = _is(lambda it: it.save.is_optional)
_declined = _is(lambda it: it.save.is_optional and not it.acknowledged)
_asks_to_expedite = _is(lambda it: it.allocation.expedited)
_expedited = _is(lambda it: it.is_expedited)
_held = _is(lambda it: it.restarts.held)
_needs_no_repair = _is(lambda it: it.cause.is_synthetic and not it.cause.diagnosis.needs_repair)
_has_dead_nodes = _is(lambda it: it.dead_nodes)
_failed = _is(lambda it: it.failure)
_failed_for_good = _is(lambda it: it.failure and it.failure.verdict is not Verdict.RETRY)
_requeued = _is(lambda it: it.has_requeued)


def _refused(state: NodeState, recovery: Recovery) -> object:
    return eligibility.refusal(state.policy, recovery.record)


def _unguarded(state: NodeState, _: Recovery) -> bool:
    return repair.is_unguarded(state)


def _repair_expected(state: NodeState, recovery: Recovery) -> bool:
    return recovery.fenced and repair.expects_return(state, recovery.incident)


def _repair_under_way(state: NodeState, recovery: Recovery) -> bool:
    return _repair_expected(state, recovery) and repair.is_under_repair(state)


_GRACE = Phase.NOTIFYING, "job.gets-grace", "Job {job} saves its own state, and has {grace:g} s to do so. {detail}"
_SAVED = Phase.REQUEUEING, "job.acknowledged", "Job {job} confirmed its save."
_NOT_STOPPED = Phase.FINISHING, "job.left-running", "Job {job} is left running: it did not stop within {grace:g} s."
_NOT_TOLD = (
    Phase.FINISHING,
    "job.left-running",
    "Job {job} is left running, because it could not be told to save: {detail}",
)
_REQUEUED = "job.requeued", "Requeued job {job}."
_REQUEUED_ALREADY = "job.requeued-already", "Job {job} has been requeued already."
_WITHHELD = "job.requeue-withheld", "Would have requeued job {job}, but {detail}."
_SPARED = Phase.CLOSED, "alert.job-spared", "Job {job} is left running until it fails or hangs: {detail}."
_RESTARTED = Phase.FINISHING, "job.restarted", "Job {job} restarted."
_ENDED = Phase.FINISHING, "job.ended", "Job {job} had finished or was cancelled, so it is not restarted."
_QUEUED = Phase.RELEASING, "job.no-spare", "No spare node is free, so job {job} waits in the queue."
_TOO_LATE = (
    Phase.RELEASING,
    "job.repair-too-late",
    "The repair will not finish in time, so job {job} waits in the queue.",
)
_NO_ANSWER = (
    Phase.RELEASING,
    "job.no-answer",
    "Could not look for a spare node, so job {job} waits in the queue: {detail}",
)
_SPARE = Phase.RELEASING, "job.spare-found", "A spare node is free for job {job}."
_OWN_NODES = Phase.RELEASING, "job.own-nodes", "Job {job} can restart on its own nodes."

# fmt: off
TABLE: Table[Phase] = Table(
    (Phase.CLOSED, [
        Row(Trigger.LAUNCHER_FOUND, Phase.CONSULTING, "job.found", "{detail}."),  # running one is consent
        Row(Trigger.REPLACED, Phase.RECORDING, "job.relaunched", "{detail}. It restarted in place."),
        Row(Trigger.BEGUN, Phase.FINISHING, "job.not-retried", "{detail}. It {decision}.", _failed_for_good),
        Row(Trigger.BEGUN, Phase.FINISHING, "job.refused", "{detail} but is not restarted: {refusal}.", _refused),
        Row(Trigger.BEGUN, Phase.FENCING, "job.retried", "{detail}. It {decision}.", _failed),
        Row(Trigger.BEGUN, Phase.FENCING, "job.found", "{detail}."),
    ]),

    # In place.
    (Phase.CONSULTING, [
        Row(Outcome.WITHHELD, Phase.CLOSED, "job.relaunch-withheld",
            "Would have restarted job {job} in place, but {detail}."),
        Row(Outcome.OVER_BUDGET, *_SPARED),
        Row(Outcome, Phase.RELAUNCHING, "job.launcher-asked", "Asked job {job}'s launcher to restart it in place."),
    ]),
    (Phase.RELAUNCHING, [
        Row(Outcome.DONE, Phase.RECORDING, "job.relaunched", "Job {job} restarted in place, {detail}."),
        Row(Outcome, Phase.FINISHING, "job.refused", "Job {job} is not restarted: {detail}, and {refusal}.", _refused),
        Row(Outcome, Phase.FENCING, "job.falls-back", "Job {job} will be requeued: {detail}."),
    ]),
    (Phase.RECORDING, [Row(Outcome, Phase.CLOSED), Row(Trigger.REBOOTED, Phase.RECORDING)]),

    # By a requeue.
    (Phase.FENCING, [
        Row(Outcome.FOREIGN, Phase.FOLLOWING, "job.following", "Another node's daemon is recovering job {job}."),
        Row(Outcome.WITHHELD, Phase.CLOSED, *_WITHHELD),
        Row(Outcome.BLOCKED, Phase.CLOSED, "job.not-moved", "Job {job} is not moved: {detail}."),
        Row(Outcome.OVER_BUDGET, *_SPARED),
        Row(Outcome, *_GRACE, _saves),
        Row(Outcome.DONE, Phase.REQUEUEING, "job.fenced",
            "Fenced job {job}'s nodes with a reservation, so that no other job takes them."),
        Row(Outcome.SKIPPED, Phase.REQUEUEING),
        Row(Outcome, Phase.REQUEUEING, "job.not-fenced", "Job {job}'s nodes could not be fenced: {detail}"),
    ]),
    (Phase.FOLLOWING, [
        Row(Outcome.TIMEOUT, Phase.CLOSED, when=_optional),
        Row(Outcome.TIMEOUT, Phase.REQUEUEING, "job.taken-over",
            "Job {job}'s recovery has stalled on the other node, so this node takes it over."),
        Row(Outcome, Phase.CLOSED),
    ]),
    (Phase.NOTIFYING, [
        Row(Outcome.DONE, Phase.GRACE, "job.told", "{detail}"),
        Row(Outcome.FAILED, *_NOT_TOLD, _declined),
        Row(Outcome.FAILED, Phase.GRACE, "job.told", "{detail}", _optional),
        Row(Outcome, Phase.REQUEUEING, "job.not-told", "Job {job} was not told to save: {detail}"),
    ]),
    (Phase.GRACE, [
        Row(Outcome.DONE, *_SAVED),
        Row(Outcome.TIMEOUT, *_NOT_STOPPED, _declined),
        Row(Outcome.FAILED, *_NOT_STOPPED, _declined),
        Row(Outcome.TIMEOUT, *_SAVED, _optional),
        Row(Outcome.FAILED, *_SAVED, _optional),
        Row(Outcome.TIMEOUT, Phase.REQUEUEING, "job.save-unconfirmed",
            "Job {job} did not confirm a save in {grace:g} s, so its latest state was not flushed."),
        Row(Outcome.FAILED, Phase.REQUEUEING, "job.save-unknown", "Could not wait for job {job}'s save: {detail}"),
        Row(Outcome, Phase.REQUEUEING, "job.stopped-in-grace", "Job {job} stopped before its grace period ended."),
    ]),
    ((Phase.NOTIFYING, Phase.GRACE), [
        Row(Trigger.HIT, Phase.REQUEUEING, "job.hit-while-moving", "A fault has now hit job {job}."),
    ]),
    ((Phase.REQUEUEING, Phase.SETTLING), [
        Row(Outcome.DONE, Phase.SETTING_DOWN, *_REQUEUED, _has_dead_nodes),
        Row(Outcome.ALREADY, Phase.SETTING_DOWN, *_REQUEUED_ALREADY, _has_dead_nodes),
        Row(Outcome.DONE, Phase.EXPEDITING, *_REQUEUED, _asks_to_expedite),
        Row(Outcome.DONE, Phase.FLUSHING, *_REQUEUED),
        Row(Outcome.ALREADY, Phase.EXPEDITING, *_REQUEUED_ALREADY, _asks_to_expedite),
        Row(Outcome.ALREADY, Phase.FLUSHING, *_REQUEUED_ALREADY),
        Row(Outcome.GONE, *_ENDED),
    ]),
    (Phase.REQUEUEING, [
        Row(Outcome.UNCLEAR, Phase.SETTLING, "job.maybe-cancelled",
            "Job {job} is ending without an error; waiting to see whether it was cancelled."),
        Row(Outcome.WITHHELD, Phase.FINISHING, *_WITHHELD),
        Row(Outcome, Phase.FINISHING, "job.requeue-failed", "Job {job} could not be requeued: {detail}"),
    ]),
    (Phase.SETTLING, [Row(Outcome, Phase.FINISHING, "job.requeue-failed", "Job {job} was not requeued: {detail}")]),
    ((Phase.SETTING_DOWN, Phase.AWAITING_DOWN), [
        Row(Outcome.DONE, Phase.FLUSHING, "job.dead-set-down", "Set {detail} DOWN, so that job {job} need not wait."),
        Row(Outcome.ALREADY, Phase.FLUSHING),
    ]),
    (Phase.SETTING_DOWN, [
        Row(Outcome, Phase.AWAITING_DOWN, "job.awaits-down",
            "Job {job} waits until Slurm marks its dead node DOWN: {detail}."),
    ]),
    (Phase.AWAITING_DOWN, [Row(Outcome, Phase.FLUSHING)]),
    ((Phase.FLUSHING, Phase.HOLDING_JOB, Phase.RELEASING, Phase.STARTING), [
        Row(Outcome.FORGOTTEN, Phase.REQUEUEING, "job.requeue-forgotten",
            "Slurm's controller has restarted and forgotten job {job}'s requeue, so it is repeated."),
    ]),
    (Phase.EXPEDITING, [
        Row(Outcome.SPARE, Phase.KEEPING_OUTPUT, "job.expedited",
            "A spare node is free, and job {job}'s requeue is expedited."),
        Row(Outcome, Phase.FLUSHING),
    ]),
    (Phase.FLUSHING, [
        Row(Outcome.DONE, Phase.KEEPING_OUTPUT, "job.stopped", "Job {job} has ended on all its nodes."),
        Row(Outcome.STUCK, Phase.UNSTICKING, "job.stuck", "Job {job}'s processes on this node have not exited."),
    ]),
    (Phase.UNSTICKING, [
        Row(Outcome.DONE, Phase.FLUSHING, "job.freed", "Set the node DOWN, so that job {job} can restart without it."),
        Row(Outcome, Phase.FLUSHING, "job.not-freed", "The node was not set DOWN to free job {job}: {detail}."),
    ]),
    (Phase.KEEPING_OUTPUT, [
        Row(Outcome, Phase.RELEASING, when=_expedited),
        Row(Outcome, Phase.HOLDING_JOB, when=_held),
        Row(Outcome, Phase.RELEASING, when=_needs_no_repair),
        Row(Outcome, Phase.PLACING),
    ]),
    (Phase.HOLDING_JOB, [
        Row(Outcome.DONE, Phase.FINISHING, "job.held",
            "Job {job} is held after {restarts} runs in a row without progress. Its owner can release it with: "
            "scontrol release {job}"),
        Row(Outcome.GONE, *_ENDED),
        Row(Outcome, Phase.FINISHING, "job.not-held",
            "Job {job} has reached its restart limit, but could not be held: {detail}"),
    ]),
    (Phase.PLACING, [
        Row(Outcome.SPARE, *_SPARE),
        Row(Outcome, *_QUEUED, _unguarded),
        Row(Outcome.OWN_NODES, *_OWN_NODES),
        Row(Outcome.NO_ROOM, Phase.AWAITING_REPAIR, "job.awaits-repair",
            "No spare node is free, so job {job} keeps its nodes during the repair.", _repair_expected),
        Row(Outcome.FAILED, Phase.AWAITING_REPAIR, "job.awaits-repair",
            "Could not look for a spare node, so job {job} keeps its nodes during the repair: "
            "{detail}", _repair_under_way),
        Row(Outcome.NO_ROOM, *_QUEUED),
        Row(Outcome, *_NO_ANSWER),
    ]),
    (Phase.AWAITING_REPAIR, [
        Row(Outcome.SPARE, *_SPARE),
        Row(Outcome, *_TOO_LATE, _unguarded),
        Row(Outcome.OWN_NODES, *_OWN_NODES),
        Row(Outcome.GONE, Phase.RELEASING),
        Row(Outcome.FAILED, *_NO_ANSWER),
        Row(Outcome, *_TOO_LATE),
        Row(Trigger.REPAIR_GIVEN_UP, *_TOO_LATE),
    ]),
    (Phase.RELEASING, [Row(Outcome.DONE, Phase.STARTING, "job.released", "Handed job {job} back to the scheduler.")]),
    (Phase.STARTING, [
        Row(Outcome.DONE, Phase.FINISHING, "job.restarted", "Job {job} restarted on {detail}."),
        Row(Outcome.FOREIGN, Phase.FINISHING, "job.held-by-others", "Job {job} is requeued, and someone has held it."),
        Row(Outcome.TIMEOUT, Phase.FINISHING, "job.queued", "Job {job} is requeued and waits for nodes."),
    ]),
    ((Phase.FLUSHING, Phase.RELEASING, Phase.STARTING), [
        Row(Outcome.ALREADY, *_RESTARTED),
        Row(Outcome.GONE, *_ENDED),
        Row(Outcome, Phase.FINISHING, "job.left-to-slurm", "Job {job} is left to Slurm's own timers: {detail}"),
    ]),
    (Phase.FINISHING, [
        Row(Outcome.FAILED, Phase.CLOSED, "job.not-tidied", "Could not clean up after job {job}'s recovery: {detail}"),
        Row(Outcome.BUSY, Phase.EXCLUDING_NODE, "job.excludes-node",
            "Job {job} excludes this node until it is drained or healthy."),
        Row(Outcome, Phase.CLOSED),
    ]),
    (Phase.EXCLUDING_NODE, [Row(Outcome, Phase.CLOSED)]),
    ([phase for phase in Phase if phase not in (Phase.RECORDING, Phase.CLOSED)], [
        Row(Trigger.REBOOTED, Phase.FINISHING, "job.requeued-before-reboot",
            "Job {job} was requeued before the node rebooted.", _requeued),
        Row(Trigger.REBOOTED, Phase.FINISHING, "job.left-at-reboot",
            "The node rebooted, so job {job} is left to Slurm."),
    ]),
)
# fmt: on
