"""The core, driven by hand and by random schedules."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from node import HEALTHY, RECORD, RULES, Node, phase_of

from slurmrecover.core.model.actions import Note, Outcome, Poison, RecoveryAction, RepairAction
from slurmrecover.core.model.events import JobEnded, PauseSet
from slurmrecover.core.model.job_history import Interruption, with_entry
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.state import Policy, RecoveryPhase, RepairPhase
from slurmrecover.core.queries import asked_to_stop, holds_epilog
from slurmrecover.core.recovery import table as recovery
from slurmrecover.core.repair import machine as repair


def test_a_burst_is_one_incident_and_the_drain_comes_before_the_requeue():
    node = Node()
    node.fault(48, 63, 94, 45, 48, 94)
    node.run()

    phases = node.phases()
    assert node.state.incident_count == 1
    for once in (RepairPhase.DRAINING, RepairPhase.RESETTING, RepairPhase.RESUMING, RecoveryPhase.REQUEUEING):
        assert phases.count(once) == 1
    assert phases[0] is RepairPhase.DRAINING
    assert node.state.incidents["0000:00:00"].cause.code == 48


@pytest.mark.parametrize("code", [13, 31, 43, 45, 63, 92, 9999])
def test_harmless_codes_cause_no_action_however_many(code):
    node = Node()
    node.fault(*[code] * 300)

    assert [type(action) for action in node.history] == [Note]


def test_a_contained_error_alone_restarts_the_job_and_a_later_code_escalates():
    node = Node()
    node.fault(94)
    node.run()
    assert RecoveryPhase.REQUEUEING in node.phases() and RepairPhase.DRAINING not in node.phases()

    node.fault(48)
    node.run()
    assert node.phases().count(RecoveryPhase.REQUEUEING) == 1 and RepairPhase.RESETTING in node.phases()


def test_only_tainting_faults_poison_and_only_their_own_gpus_job():
    node = Node()
    node.fault(48, 63, 94)
    node.fault(95, gpu=1)
    assert not [action for action in node.history if isinstance(action, Poison)]

    at = node.now + 0.005
    node.fault(95, 95)
    assert [action for action in node.history if isinstance(action, Poison)] == [Poison(7, at - 0.1)]


def routes(*route):
    """Each way on through the recovery's table, to every phase."""
    yield route
    for following in {row.to for row in recovery.TABLE.rows[route[-1]]} - {*route, RecoveryPhase.CLOSED}:
        yield from routes(*route, following)


ROUTES = [*routes(RecoveryPhase.CONSULTING), *routes(RecoveryPhase.FENCING)]


def test_by_every_route_the_deadline_is_the_end_of_the_grace_or_else_the_requeue():
    node = Node(comment="recover=grace=20")
    node.fault(95)
    node.run(until=RecoveryPhase.FENCING)
    [begun] = node.state.recoveries.values()
    seconds_left = {}
    for route in ROUTES:
        entered, phase, moment = {each: place for place, each in enumerate(route)}, route[-1], len(route) - 1
        node.state.recoveries[begun.key] = replace(begun, phase=phase, entered=entered)
        if told := asked_to_stop(node.state, 7):
            seconds_left.setdefault(phase.value, set()).add(told.deadline - moment)

    assert seconds_left == {"relaunching": {20}, "notifying": {20}, "grace": {20}, "requeueing": {0}}


def test_every_route_to_the_release_has_the_two_times_that_it_goes_by():
    passed = [set(route) for route in ROUTES if route[-1] is RecoveryPhase.RELEASING]

    assert passed and all(RecoveryPhase.KEEPING_OUTPUT in each for each in passed)
    assert all(each & {RecoveryPhase.FLUSHING, RecoveryPhase.EXPEDITING} for each in passed)


def test_the_epilog_is_held_from_the_fault_until_the_requeue():
    node = Node()
    assert not holds_epilog(node.state, 7)
    node.fault(48)
    assert holds_epilog(node.state, 7) and not holds_epilog(node.state, 8)
    node.run(until=RecoveryPhase.REQUEUEING)
    assert holds_epilog(node.state, 7)
    node.finish("7-0")
    assert not holds_epilog(node.state, 7)


@pytest.mark.parametrize(
    "after",
    [
        replace(HEALTHY, remap_failed=True),
        replace(HEALTHY, remap_pending=True),
        replace(HEALTHY, uncorrected_errors=2),
        replace(HEALTHY, remapped_rows=0),
        Reading(retirement_pending=True),
        Reading(),
    ],
)
def test_a_gpu_that_is_not_shown_healthy_after_its_reset_keeps_the_node_out(after):
    node = Node()
    node.fault(48)
    node.run(until=RepairPhase.VERIFYING)
    node.finish(1, reading=after)
    node.run()

    assert node.state.incidents["0000:00:00"].phase is RepairPhase.KEPT_OUT
    assert RepairPhase.RESUMING not in node.phases()


def test_a_fault_between_reset_and_verification_keeps_the_node_out():
    node = Node()
    node.fault(48)
    node.run(until=RepairPhase.VERIFYING)
    node.fault(48)
    node.run()

    assert node.said("node.relapsed") and RepairPhase.RESUMING not in node.phases()


def test_a_condemned_gpu_is_not_reset_for_a_later_fault_unless_an_admin_has_returned_the_node():
    node = Node()
    node.fault(79)
    node.run()
    node.now += 60
    node.fault(119)
    node.run(outcomes={RepairPhase.DRAINING: Outcome.ALREADY})
    assert RepairPhase.RESETTING not in node.phases()

    node.now += 60
    node.fault(119)
    node.run()
    assert RepairPhase.RESUMING in node.phases()


def test_a_reboot_has_a_lost_gpu_verified_and_the_node_returned():
    node = Node()
    node.fault(79)
    node.run()
    node.boot, node.now = "next boot", 20.0
    node.restart()
    node.run()

    assert node.phases()[-2:] == [RepairPhase.VERIFYING, RepairPhase.RESUMING]


def test_a_reboot_keeps_what_is_known_of_a_requeued_run():
    node = Node()
    node.fault(95)
    node.run(until=RecoveryPhase.STARTING)
    before = node.under_way["7-0"].story
    node.boot, node.now = "next boot", 20.0
    node.restart()

    after = node.under_way["7-0"].story
    assert before.suspect_since and before.is_restart
    outcome = "Job 7 was requeued before the node rebooted."
    assert after == replace(before, outcome=outcome, outcome_code="job.requeued-before-reboot")


def test_holding_the_nodes_ends_when_the_repair_fails():
    node = Node()
    node.fault(48)
    for subject in ("survey 1", 1, 1, 1, 1, "7-0", "7-0", "7-0", "7-0"):
        node.finish(subject)
    node.finish("7-0", Outcome.NO_ROOM)
    assert [phase_of(action) for action in node.under_way.values()] == [
        RepairPhase.RESETTING,
        RecoveryPhase.AWAITING_REPAIR,
    ]

    node.finish(1, Outcome.FAILED)
    assert node.state.recoveries["7-0"].phase is RecoveryPhase.RELEASING


def test_a_run_that_another_node_has_requeued_meets_that_nodes_lock():
    node = Node()
    node.local_job = replace(node.local_job, record=replace(RECORD, state="COMPLETING", restarts=1))
    node.fault(48)
    node.run(until=RecoveryPhase.FENCING)

    assert list(node.state.recoveries) == ["7-0"]


def trail(restarts_without_progress, **more):
    return with_entry(
        "", Interruption(4, "n9", "GPU 0", (), "", 0.0, restarts_without_progress=restarts_without_progress, **more)
    )


@pytest.mark.parametrize(
    ("policy", "record", "restarted"),
    [
        (Policy(), {"requeueable": False}, False),
        (Policy(), {"batch": False}, False),
        (Policy(needs_opt_in=True), {}, False),
        (Policy(needs_opt_in=True), {"comment": "recover"}, True),
        (Policy(), {"comment": "recover=0"}, False),
    ],
)
def test_consent(policy, record, restarted):
    node = Node(policy, **record)
    node.fault(48)
    node.run()

    assert (RecoveryPhase.FENCING in node.phases()) == restarted
    assert node.said("job.refused") != restarted


@pytest.mark.parametrize(
    ("earlier", "comment", "held"),
    [
        ("", "", False),
        (trail(1), "", True),
        (trail(4, watched=True), "", False),
        (trail(5, watched=True), "", True),
        (trail(4), "recover=signal=USR1", False),
        (trail(5, watched=True, acknowledged=True), "", False),
        (trail(6, held=True), "", False),
        (trail(5), "recover=9", False),
        (trail(20), "recover=999", True),
    ],
)
def test_a_job_is_held_after_its_restarts_without_progress(earlier, comment, held):
    node = Node(restarts=5, admin_comment=earlier, comment=comment)
    node.fault(48)
    node.run()

    assert RecoveryPhase.REQUEUEING in node.phases()
    assert (RecoveryPhase.HOLDING_JOB in node.phases(), RecoveryPhase.RELEASING in node.phases()) == (held, not held)


PLAIN = [Outcome.DONE] * 8 + [Outcome.FAILED, Outcome.WITHHELD, Outcome.ALREADY, Outcome.FOREIGN, Outcome.GONE]
OTHER_FAULTS = [
    RULES.named("port-lost", part="mlx5_0/1"),
    RULES.named("nvml-hung", "0000:01:00"),
    RULES.named("remap-failed", "0000:00:00"),
    RULES.named("advice-reset", "0000:00:00"),
    RULES.named("nic-dead"),
    RULES.named("nvme-dead", part="nvme0"),
    RULES.named("sxid-fatal"),
    RULES.named("hung-task"),
]
MOVES = st.one_of(
    st.tuples(st.just("fault"), st.sampled_from([8, 13, 45, 48, 63, 64, 74, 79, 94, 95, 119, 145]), st.integers(0, 2)),
    st.tuples(st.just("see"), st.sampled_from(OTHER_FAULTS)),
    *[st.tuples(st.just("finish"), st.integers(0, 5), st.sampled_from([*PLAIN, Outcome.NO_ROOM, Outcome.TIMEOUT]))] * 4,
    st.tuples(st.sampled_from(["restart", "wait", "epilog", "failure", "reboot"])),
    st.tuples(st.just("pause"), st.booleans()),
)


@settings(max_examples=300)
@given(st.lists(MOVES, min_size=15, max_size=60))
def test_any_schedule_is_safe_and_comes_to_an_end(moves):
    node = Node()
    for move, *arguments in moves:
        if move == "fault":
            node.fault(arguments[0], gpu=arguments[1])
        elif move == "see":
            node.see(arguments[0])
        elif move == "failure":
            node.fail(7)
        elif move == "finish" and node.under_way:
            node.finish(list(node.under_way)[arguments[0] % len(node.under_way)], arguments[1])
        elif move in ("restart", "reboot"):
            node.boot += "x" if move == "reboot" else ""
            node.restart()
        elif move == "wait":
            node.now += 30
        elif move == "epilog":
            node.feed(JobEnded(7))
        elif move == "pause":
            node.feed(PauseSet(arguments[0]))
    node.run()

    assert not node.state.recoveries and not holds_epilog(node.state, 7)
    assert not any(repair.is_active(incident) for incident in node.state.incidents.values())
    for action in node.history:
        if isinstance(action, RepairAction) and action.incident.phase is RepairPhase.RESETTING:
            assert action.incident.drained_at is not None and action.incident.gpu is not None
        if isinstance(action, RepairAction) and action.incident.phase is RepairPhase.RESUMING:
            assert action.incident.reset_at is not None and not action.incident.verdict
    fenced = [each.recovery for each in node.history if isinstance(each, RecoveryAction) and each.recovery.fenced]
    assert not fenced or any(each.phase is RecoveryPhase.FINISHING for each in fenced)


def test_the_fence_does_not_wait_for_the_drain():
    node = Node()
    node.fault(48)

    node.finish("survey 1")

    assert [phase_of(each) for each in node.under_way.values()] == [RepairPhase.DRAINING, RecoveryPhase.FENCING]


@pytest.mark.parametrize(("minutes", "is_held"), [(2, True), (12, False)])
def test_a_job_with_checkpoints_of_its_own_has_progressed_once_it_has_lasted(minutes, is_held):
    earlier = Interruption(0, "n2", "GPU 0", ("Xid 48",), "", 0.0, restarts_without_progress=1)
    node = Node(restarts=1, admin_comment=with_entry("", earlier))
    node.now += 60 * minutes

    node.fault(48)
    node.run()

    assert node.said("job.held") == node.said("alert.job-held") == is_held
