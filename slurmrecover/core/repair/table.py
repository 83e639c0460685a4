"""Every transition of a repair.

A repair drains the node, finds the jobs, waits until the part is idle, tries the mildest rung, verifies, and resumes
the node. A rung that is no cure leads to the next, or to a verdict, which keeps the node out until a person acts.

Each phase but CLOSED, KEPT_OUT and WITHHELD has one action. A row fires on that action's `Outcome`, or on a
`Trigger` from outside. Its condition sees the incident after `machine` has noted what the result showed.
"""

from collections.abc import Callable
from enum import Enum, auto

from slurmrecover.core.model.actions import Outcome
from slurmrecover.core.model.faults import Rung
from slurmrecover.core.model.state import Incident, NodeState
from slurmrecover.core.model.state import RepairPhase as Phase
from slurmrecover.core.model.table import Row, Table
from slurmrecover.core.repair.escalation import AT_WORK


class Trigger(Enum):
    """What moves a repair, other than its own action's end."""

    NEEDS_REPAIR = auto()  # its first fault that does
    HITS_JOBS = auto()  # a fault that needs no repair
    WORSENED = auto()  # a further fault has changed its rung, or brought a verdict
    PORT_LOST = auto()  # a further one
    SUBSIDED = auto()  # the evidence for an early fault is gone
    UNSETTLED = auto()  # its verification has found what a little time may cure
    FOUND_RESUMED = auto()  # a prolog shows that someone has put the node back
    DRAINED_ANEW = auto()  # another incident's drain shows that
    FAULTED_SINCE = auto()  # its action shows that, but the part has faulted again since
    RELEASED = auto()  # a person says that it is repaired, or the check that drained it passes again
    HOLDER_GONE = auto()  # what had its GPU open may have ended, or may be stopped now
    PERMITTED = auto()  # a pause has ended, or the mode has become act
    TAKEN_OVER = auto()  # the evacuation that stood in the way of its reboot has been released
    REBOOTED = auto()
    WENT_DOWN = auto()  # the node has booted without a shutdown, and no other repair is open
    ADOPTED = auto()  # it stands for a drain of ours that the journal does not know
    RECALLED = auto()  # it was under way in this boot, by the node's Comment


def _is(test: Callable[[Incident], object]) -> Callable[[NodeState, Incident], object]:
    return lambda _, incident: test(incident)


_drill = _is(lambda it: it.cause.is_drill)
_drill_has_drained = _is(lambda it: it.cause.is_drill and it.drained_at is not None and not it.drained_by_others)
_harmless = _is(lambda it: not it.needs_repair)
_undrained = _is(lambda it: it.drained_at is None and it.needs_repair)
_over_budget = _is(lambda it: it.drained_at is None and it.over_budget)
_condemned = _is(lambda it: it.verdict)
_quarantined = _is(lambda it: it.quarantined)
_quarantined_undrained = _is(lambda it: it.quarantined and it.drained_at is None)
_uncured = _is(lambda it: it.flaw and not it.verdict)
_can_wait = _is(lambda it: it.can_wait and not it.verdict)
_must_go_on = _is(lambda it: not (it.can_wait or it.verdict))
_nothing_pending = _is(lambda it: it.has_nothing_pending)
_unread = _is(lambda it: it.before is None)
_has_rung = _is(lambda it: it.rung)
_needs_reload = _is(lambda it: it.rung is Rung.RELOAD)
_needs_reboot = _is(lambda it: it.rung is Rung.REBOOT)
_has_ports = _is(lambda it: it.ports)
_cured = _is(lambda it: not it.flaw)
_cured_unclaimed = _is(lambda it: it.is_unclaimed and not it.flaw)
_withheld_at_test = _is(lambda it: it.withheld_in is Phase.TESTING)
_withheld_at_resume = _is(lambda it: it.withheld_in is Phase.RESUMING)


def is_test_due(state: NodeState, incident: Incident) -> bool:
    """The site's own check follows a verification that has passed, unless only a link was awaited."""
    return state.policy.has_check and not incident.flaw and bool(incident.rung or incident.by_hand)


_RESUMED = "node.resumed-by-others", "Someone resumed the node, so the repair of {gpu} is cancelled."
_UNREPAIRED = (
    "alert.resumed-unrepaired",
    "Someone resumed the node, so jobs can use {gpu} although it has not passed its check ({it.summary}).",
)
_FAULTED = "node.faulted-since-resume", "Someone resumed the node, but {gpu} has faulted again."
_OVER_BUDGET = (
    "alert.over-budget",
    "The node is not drained, although {gpu} is faulty: {detail}. It will be drained as soon as the budget allows.",
)
_STAYS_OUT = "alert.stays-out", "The node stays out of service: {it.verdict}."
_ESCALATED = "node.escalated", "Escalating to {rung}: {it.flaw}."
_PUT_OFF = "node.reset-put-off", "The reset of {gpu} is postponed: {detail}."
_VERIFIED = "node.verified", "Verified {gpu}: {evidence}."
_NOT_DRAINED = "node.drain-withheld", "Would have drained the node, but {detail}."
_RECHECKED = "node.rebooted", "The node has rebooted, so {gpu}{detail} is checked again."
_IDLE = (Phase.KEPT_OUT, Phase.WITHHELD)
_OPEN = [phase for phase in Phase if phase is not Phase.CLOSED]
_LOOKING_FOR_A_RESUME = (Phase.AWAITING_IDLE, *AT_WORK, Phase.TESTING)

# fmt: off
TABLE: Table[Phase] = Table(
    # A drill comes first. It drains and resumes as a fault does, but repairs nothing.
    (Phase.DRAINING, [Row(Outcome.OVER_BUDGET, Phase.SURVEYING, *_NOT_DRAINED, _drill)]),
    (Phase.SURVEYING, [
        Row(Outcome, Phase.RESUMING, "node.rehearsed", "A real fault would be repaired now.", _drill_has_drained),
        Row(Outcome, Phase.CLOSED, "node.no-repair", "{gpu} needs no repair.", _drill),
    ]),
    (_IDLE, [Row(Trigger.RELEASED, Phase.RESUMING, when=_drill)]),
    (_OPEN, [Row(Trigger.REBOOTED, Phase.RESUMING, when=_drill)]),

    (Phase.CLOSED, [
        Row(Trigger.NEEDS_REPAIR, Phase.DRAINING),
        Row(Trigger.HITS_JOBS, Phase.SURVEYING),
        Row(Trigger.ADOPTED, Phase.KEPT_OUT),
        Row(Trigger.WENT_DOWN, Phase.VERIFYING),
    ]),
    (Phase.DRAINING, [
        Row(Outcome.DONE, Phase.SURVEYING, "node.drained", "Drained the node, so that no new job lands on {target}."),
        Row(Outcome.ALREADY, Phase.SURVEYING, "node.drained-already", "The node is drained already."),
        Row(Outcome.FOREIGN, Phase.SURVEYING, "node.drained-by-others",
            "Someone else has already drained the node or set it down; their reason is kept."),
        Row(Outcome.OVER_BUDGET, Phase.CLOSED, *_PUT_OFF, _can_wait),
        Row(Outcome.OVER_BUDGET, Phase.SURVEYING, *_OVER_BUDGET),
        Row(Outcome.WITHHELD, Phase.SURVEYING, *_NOT_DRAINED),
        Row(Outcome, Phase.SURVEYING, "node.drain-failed", "Could not drain the node: {detail}"),
    ]),
    (Phase.SURVEYING, [
        Row(Outcome, Phase.CLOSED, "node.no-repair", "{gpu} needs no repair.", _harmless),
        Row(Outcome, Phase.AWAITING_BUDGET, when=_over_budget),
        Row(Outcome, Phase.WITHHELD, "node.repair-withheld", "Would have kept the node drained{plan}.", _undrained),
        Row(Outcome, Phase.KEEPING_OUT, *_STAYS_OUT, _condemned),
        Row(Outcome, Phase.INSPECTING, when=_has_rung),
        Row(Outcome, Phase.AWAITING_LINK, "node.awaits-link", "The node stays drained until its link is back."),
        Row(Trigger.NEEDS_REPAIR, Phase.DRAINING),
        Row(Trigger.PERMITTED, Phase.DRAINING, when=_undrained),  # its drain has just been withheld
    ]),
    (Phase.AWAITING_BUDGET, [
        Row(Outcome.ALREADY, Phase.CLOSED, "node.link-back", "The link is back, so the node need not be drained."),
        Row(Outcome, Phase.DRAINING),
    ]),
    (Phase.AWAITING_LINK, [Row(Outcome.DONE, Phase.VERIFYING)]),
    (Phase.INSPECTING, [
        Row(Outcome, Phase.KEEPING_OUT, *_STAYS_OUT, _condemned),
        Row(Outcome, Phase.RESUMING, "node.nothing-pending",
            "{gpu} has no pending memory repair, so it needs no reset.",
            _nothing_pending),
        Row(Outcome, Phase.AWAITING_IDLE, "node.unreadable", "{gpu} cannot be read before its repair: {detail}",
            _unread),
        Row(Outcome, Phase.AWAITING_IDLE, "node.inspected", "{offlining}"),
    ]),
    (_LOOKING_FOR_A_RESUME, [
        Row(Outcome.FOREIGN, Phase.CLOSED, *_RESUMED, _can_wait),
        Row(Outcome.FOREIGN, Phase.CLOSED, *_UNREPAIRED),
        Row(Trigger.FAULTED_SINCE, Phase.DRAINING, *_FAULTED),
    ]),
    (Phase.AWAITING_IDLE, [
        Row(Outcome.DONE, Phase.REBOOTING, "node.rebooting", "No job is left, so Slurm is asked to reboot the node.",
            _needs_reboot),
        Row(Outcome.DONE, Phase.RELOADING, "node.idle", "No job is using a GPU any more.", _needs_reload),
        Row(Outcome.DONE, Phase.RESETTING, "node.idle", "No job is using {gpu}{peers} any more."),
        Row(Outcome, Phase.RESUMING, *_PUT_OFF, _can_wait),
    ]),
    (Phase.RESETTING, [
        Row(Outcome.DONE, Phase.VERIFYING, "node.reset", "Reset {gpu}{peers}."),
        Row(Outcome.ALREADY, Phase.VERIFYING, "node.reset-already", "{gpu} has been reset already."),
        Row(Outcome.SKIPPED, Phase.VERIFYING, "node.advice-withdrawn",
            "{gpu} is idle now, and no longer needs a reset."),
        Row(Outcome.BUSY, Phase.AWAITING_IDLE, "node.reset-waits", "The reset is waiting: {detail}.", _must_go_on),
        Row(Outcome.BUSY, Phase.RESUMING, *_PUT_OFF, _can_wait),
        Row(Outcome.BLOCKED, Phase.RESUMING, *_PUT_OFF, _can_wait),
        Row(Outcome.WITHHELD, Phase.WITHHELD, "node.reset-withheld", "Would have reset {gpu}{peers}, but {detail}."),
    ]),
    (Phase.RELOADING, [
        Row(Outcome.DONE, Phase.VERIFYING, "node.reloaded", "Reloaded the driver."),
        Row(Outcome.ALREADY, Phase.VERIFYING, "node.reloaded-already", "The driver has been reloaded already."),
        Row(Outcome.BUSY, Phase.AWAITING_IDLE, "node.reload-waits",
            "The driver reload is waiting: {detail}.", _must_go_on),
        Row(Outcome.WITHHELD, Phase.WITHHELD, "node.reload-withheld", "Would have reloaded the driver, but {detail}."),
    ]),
    (Phase.REBOOTING, [  # when it works, the next boot's daemon goes on
        Row(Outcome.BUSY, Phase.AWAITING_IDLE, "node.reboot-waits", "The reboot is waiting: {detail}.", _must_go_on),
        Row(Outcome.WITHHELD, Phase.WITHHELD, "node.reboot-withheld", "Would have rebooted the node, but {detail}."),
    ]),
    (Phase.CLAIMING, [
        Row(Outcome.DONE, Phase.VERIFYING, "node.claimed",
            "Changed the node from DOWN to drained, to test and resume it."),
        Row(Outcome.ALREADY, Phase.CLOSED, "node.resumed-already", "The node is in service already."),
        Row(Outcome.FOREIGN, Phase.CLOSED, "node.drain-not-ours",
            "The node stays out of service, because someone else drained it or set it down."),
        Row(Outcome, Phase.CLOSED, "alert.left-down",
            "The node is left DOWN: {detail}. To resume it: scontrol update NodeName={node} State=RESUME"),
    ]),
    (Phase.VERIFYING, [
        Row(Outcome.DONE, Phase.CLAIMING, *_VERIFIED, _cured_unclaimed),
        Row(Outcome.DONE, Phase.TESTING, *_VERIFIED, is_test_due),
        Row(Outcome.DONE, Phase.RESUMING, *_VERIFIED, _cured),
        Row(Outcome.DONE, Phase.AWAITING_IDLE, *_ESCALATED, _uncured),
        Row(Trigger.UNSETTLED, Phase.VERIFYING),
    ]),
    (Phase.TESTING, [
        Row(Outcome.DONE, Phase.RESUMING, "node.check-passed", "repair.check passed.", _cured),
        Row(Outcome.SKIPPED, Phase.RESUMING, "node.check-skipped",
            "repair.check was skipped, because jobs were using all GPUs the whole time.", _cured),
        Row(Outcome.DONE, Phase.AWAITING_IDLE, *_ESCALATED, _uncured),
        Row(Outcome.WITHHELD, Phase.WITHHELD, "node.check-withheld",
            "Would have run repair.check, but {detail}."),
    ]),
    ((*AT_WORK, Phase.VERIFYING, Phase.TESTING), [Row(Outcome.FAILED, Phase.AWAITING_IDLE, *_ESCALATED, _uncured)]),
    # Whatever else happens on the way to a cure calls for a person.
    ((*_LOOKING_FOR_A_RESUME, Phase.AWAITING_LINK, Phase.VERIFYING), [Row(Outcome, Phase.KEEPING_OUT, *_STAYS_OUT)]),
    (Phase.RESUMING, [
        Row(Outcome.DONE, Phase.CLOSED, "node.resumed", "The node is {service}."),
        Row(Outcome.ALREADY, Phase.CLOSED, "node.resumed-already", "The node is in service already."),
        Row(Outcome.SHARED, Phase.CLOSED, "node.out-for-another-fault",
            "The node stays drained because of another fault."),
        Row(Outcome.FOREIGN, Phase.CLOSED, "node.drain-not-ours",
            "The node stays out of service, because slurmrecover did not drain it."),
        Row(Outcome.WITHHELD, Phase.WITHHELD, "node.resume-withheld", "Would have resumed the node, but {detail}."),
        Row(Outcome, Phase.WITHHELD, "node.resume-failed", "Could not resume the node: {detail}"),
    ]),
    (Phase.KEEPING_OUT, [
        Row(Outcome.OVER_BUDGET, Phase.AWAITING_BUDGET, *_OVER_BUDGET),
        Row(Outcome.FAILED, Phase.KEPT_OUT, "node.reason-not-set",
            "Could not update the node's drain reason: {detail}"),
        Row(Outcome, Phase.KEPT_OUT),
    ]),
    (Phase.KEPT_OUT, [
        Row(Trigger.PERMITTED, Phase.KEEPING_OUT, when=_undrained),
        Row(Trigger.RECALLED, Phase.DRAINING),
        Row(Trigger.HOLDER_GONE, Phase.KEEPING_OUT, *_STAYS_OUT, _condemned),
        Row(Trigger.HOLDER_GONE, Phase.AWAITING_IDLE, "node.retried", "Trying {rung} again for {gpu}."),
    ]),
    (Phase.WITHHELD, [
        Row(Trigger.PERMITTED, Phase.TESTING, when=_withheld_at_test),
        Row(Trigger.PERMITTED, Phase.RESUMING, when=_withheld_at_resume),
        Row(Trigger.PERMITTED, Phase.DRAINING),  # the drain may have been undone by now
    ]),

    # Further faults. A rung that is under way is finished, and judged at its verification.
    ((Phase.INSPECTING, Phase.AWAITING_IDLE, Phase.AWAITING_LINK), [
        Row(Trigger.WORSENED, Phase.KEEPING_OUT, *_STAYS_OUT, _condemned),
    ]),
    (Phase.KEPT_OUT, [Row(Trigger.WORSENED, Phase.KEEPING_OUT)]),  # it may just have been resumed
    ((Phase.AWAITING_IDLE, Phase.AWAITING_LINK), [Row(Trigger.WORSENED, Phase.AWAITING_IDLE)]),
    ((Phase.AWAITING_LINK, Phase.VERIFYING), [Row(Trigger.PORT_LOST, Phase.AWAITING_LINK)]),
    ((Phase.AWAITING_BUDGET, Phase.WITHHELD), [
        Row(Trigger.SUBSIDED, Phase.CLOSED, "node.subsided", "The fault of {gpu} has cleared.", _undrained),
    ]),

    # What people do.
    ((*_IDLE, Phase.AWAITING_LINK), [Row(Trigger.FOUND_RESUMED, Phase.CLOSED, *_UNREPAIRED)]),
    ((Phase.KEEPING_OUT, Phase.KEPT_OUT), [Row(Trigger.TAKEN_OVER, Phase.DRAINING)]),
    ((Phase.KEPT_OUT, Phase.AWAITING_LINK), [Row(Trigger.DRAINED_ANEW, Phase.CLOSED)]),
    (_IDLE, [
        Row(Trigger.RELEASED, Phase.CLOSED, "node.forgotten", "The fault of {gpu} is dismissed.", _undrained),
        Row(Trigger.RELEASED, Phase.VERIFYING),
    ]),
    (_OPEN, [
        Row(Trigger.REBOOTED, Phase.DRAINING, when=_quarantined_undrained),
        Row(Trigger.REBOOTED, Phase.KEPT_OUT, when=_quarantined),
        Row(Trigger.REBOOTED, Phase.AWAITING_LINK, *_RECHECKED, _has_ports),
        Row(Trigger.REBOOTED, Phase.VERIFYING, *_RECHECKED),
    ]),
)
# fmt: on
