"""The ladder's rules that take days, or hardware that the sandbox does not have."""

import pytest
from msgspec.structs import replace
from node import GPUS, HEALTHY, RULES, Node

from slurmrecover.core.model.actions import Note, OfflinePages, Outcome, Result
from slurmrecover.core.model.events import Finished, JobEnded, JobSeen, Released
from slurmrecover.core.model.faults import Rung
from slurmrecover.core.model.readings import reset_peers
from slurmrecover.core.model.slurm import NodeGroup
from slurmrecover.core.model.state import Policy, RepairPhase
from slurmrecover.core.repair import budget

HOUR, DAY = 3600, 86400
EVERY_RUNG = tuple(Rung)
RESET, RELOAD, REBOOT = RepairPhase.RESETTING, RepairPhase.RELOADING, RepairPhase.REBOOTING
HANG, MEMORY, LOST = 119, 48, 79
VOLTA, TURING, AMPERE, HOPPER = 5, 6, 7, 9


def reboot(node):
    node.boot += "+"
    node.restart()
    node.run(until=REBOOT)


def suffer(node, code, after=HOUR, gpu=1):
    """The rungs that were tried, and whether the node then returned."""
    node.now += after
    node.history.clear()
    node.fault(code, gpu=gpu)
    node.run(until=REBOOT)
    if REBOOT in node.phases():
        reboot(node)
    return [phase for phase in node.phases() if phase in (RESET, RELOAD, REBOOT)], RepairPhase.RESUMING in node.phases()


@pytest.mark.parametrize(("after", "outcome"), [(DAY - 60, ([], False)), (DAY + 60, ([RESET], True))])
def test_memory_that_fails_again_is_quarantined_only_until_its_probation_ends(after, outcome):
    node = Node(Policy(rungs=EVERY_RUNG))
    assert suffer(node, MEMORY) == ([RESET], True)

    assert suffer(node, MEMORY, after) == outcome


def test_probation_is_one_gpus_own():
    node = Node()

    assert [suffer(node, MEMORY, gpu=gpu) for gpu in (1, 0)] == [([RESET], True)] * 2


@pytest.mark.parametrize(
    ("allowed", "climbed"),
    [
        (EVERY_RUNG, [RESET, RELOAD, REBOOT]),
        ((Rung.RESET, Rung.REBOOT), [RESET, REBOOT]),
        ((Rung.RESET, Rung.RELOAD), [RESET, RELOAD]),
        ((Rung.RESET,), [RESET]),
    ],
)
def test_each_repeat_on_probation_starts_at_the_next_rung_that_is_allowed(allowed, climbed):
    node = Node(Policy(rungs=allowed))

    assert [suffer(node, HANG) for _ in climbed] == [([rung], True) for rung in climbed]
    assert suffer(node, HANG) == ([], False)
    assert node.said("alert.stays-out", "it failed again on probation") and node.said("alert.stays-out", "quarantined")


@pytest.mark.parametrize(
    ("allowed", "after", "outcome"),
    [
        ((Rung.RESET,), HOUR, ([], False)),
        (EVERY_RUNG, HOUR, ([RELOAD], True)),
        ((Rung.RESET,), 7 * DAY - HOUR / 2, ([RESET], True)),
    ],
)
def test_a_gpu_has_a_budget_of_resets_within_the_window(allowed, after, outcome):
    node = Node(Policy(rungs=allowed, resets=2, probation=0))
    assert [suffer(node, HANG, gpu=gpu) for gpu in (0, 1, 1)] == [([RESET], True)] * 3
    reboot(node)

    assert suffer(node, HANG, after) == outcome
    assert node.said("alert.stays-out", "it has used its budget of resets (2)") != outcome[1]


@pytest.mark.parametrize(("after", "outcome"), [(HOUR, ([], False)), (7 * DAY, ([REBOOT], True))])
def test_the_budget_of_reboots_is_the_whole_nodes(after, outcome):
    node = Node(Policy(rungs=EVERY_RUNG, reboots=2, probation=0))
    assert [suffer(node, LOST, gpu=gpu) for gpu in (0, 1)] == [([REBOOT], True)] * 2

    assert suffer(node, LOST, after) == outcome
    assert node.said("alert.stays-out", "the node has used its budget of reboots (2)") != outcome[1]


def test_a_release_gives_a_fresh_budget_but_with_a_probation():
    node = Node(Policy(resets=1))
    assert [suffer(node, HANG, 2 * DAY) for _ in range(2)] == [([RESET], True), ([], False)]

    node.feed(Released(is_drained=True))
    node.run()
    assert node.said("node.resumed")
    released = node.state

    assert suffer(node, MEMORY) == ([], False)
    node.state = released
    assert suffer(node, MEMORY, DAY) == ([RESET], True)


def test_history_follows_the_uuid_and_not_the_slot():
    node = Node()
    suffer(node, MEMORY, gpu=1)
    node.gpus = (replace(GPUS[0], uuid=GPUS[1].uuid), replace(GPUS[1], uuid="GPU-new"))
    reboot(node)

    assert suffer(node, MEMORY, gpu=1) == ([RESET], True)
    assert suffer(node, MEMORY, gpu=0) == ([], False)


BRIDGED = {"a": {"b"}, "b": {"a"}, "c": {"d"}, "d": {"c"}}
CHAINED = {"a": {"b"}, "b": {"a", "c"}, "c": {"b"}, "d": set()}
SWITCHED = {gpu: {"switch"} for gpu in "abcd"}


@pytest.mark.parametrize(
    ("architecture", "links", "has_fabric_manager", "peers"),
    [
        (VOLTA, BRIDGED, False, "b"),
        (TURING, BRIDGED, False, "b"),
        (VOLTA, CHAINED, False, "bc"),
        (VOLTA, SWITCHED, True, "bcd"),
        (VOLTA, {"a": set(), "b": set()}, False, ""),
        (AMPERE, BRIDGED, False, ""),
        (AMPERE, SWITCHED, True, ""),
        (AMPERE, SWITCHED, False, "bcd"),
        (HOPPER, SWITCHED, False, ""),
        (None, BRIDGED, False, ""),
    ],
)
def test_the_gpus_that_are_reset_together(architecture, links, has_fabric_manager, peers):
    ends = {gpu: frozenset(each) for gpu, each in links.items()}

    assert reset_peers("a", architecture, ends, has_fabric_manager) == tuple(peers)


@pytest.mark.parametrize(("gpu_nodes", "limit"), [(0, 2), (59, 2), (60, 3), (200, 10)])
def test_the_percentage_of_drains_counts_only_gpu_nodes(gpu_nodes, limit):
    nodes = [NodeGroup((f"n{number}",), number < gpu_nodes, False, "") for number in range(1000)]

    assert budget.limit_for(budget.gpu_nodes(nodes), at_least=2, percent=5) == limit


@pytest.mark.parametrize(
    ("has_gpus", "is_out", "reason", "counts"),
    [
        (True, True, "slurmrecover: Xid 79", True),
        (True, True, "Prolog error", True),
        (True, True, "Epilog error", True),
        (True, True, "Kill task failed", False),
        (True, True, "ask about slurmrecover: later", False),
        (True, False, "slurmrecover: Xid 79", False),
        (False, True, "Epilog error", False),
    ],
)
def test_the_drains_that_count_against_the_budget(has_gpus, is_out, reason, counts):
    cluster = [NodeGroup(("n1",), has_gpus, is_out, reason, since_wall=100)]

    assert budget.drained_by_us(cluster, since_wall=100) == ({"n1"} if counts else set())
    assert budget.drained_by_us(cluster, since_wall=101) == set()


def corrected(node, page, errors=1, kind="CE"):
    """The pages that the core then asks to have taken offline."""
    node.history.clear()
    node.see(f"EDAC MC1: {errors} {kind} memory read error on DIMM_A1 (channel:0 page:{page:#x} offset:0x40 grain:32)")
    return [action for action in node.history if isinstance(action, OfflinePages)]


def alerts(node):
    return [action.text for action in node.history if isinstance(action, Note) and action.kind == "alert"]


def test_a_page_is_taken_offline_once_when_its_own_errors_reach_the_threshold():
    node = Node()

    assert not any(corrected(node, page) for _ in range(9) for page in (0xA, 0xB))
    assert corrected(node, 0xA) == [OfflinePages((0xA,))]
    assert corrected(node, 0xA, errors=100) == []
    assert corrected(node, 0xC, errors=300) == [OfflinePages((0xC,))]
    assert node.phases() == []


@pytest.mark.parametrize(("after", "is_taken"), [(DAY - 60, True), (DAY + 60, False)])
def test_a_pages_errors_add_up_only_within_the_window(after, is_taken):
    node = Node()
    corrected(node, 0xA, errors=9)
    node.now += after

    assert bool(corrected(node, 0xA)) == is_taken


def test_neither_an_unknown_page_nor_an_uncorrected_error_takes_a_page_offline():
    assert corrected(Node(), 0x0, errors=100) == corrected(Node(), 0xA, errors=100, kind="UE") == []


def test_beyond_the_budget_of_pages_there_is_one_alert():
    node = Node(Policy(pages=2))

    assert [bool(corrected(node, page, errors=10)) for page in (0xA, 0xB, 0xC)] == [True, True, False]
    [alert] = alerts(node)
    assert "0xc" in alert and "the limit of 2 offline pages is reached" in alert
    assert corrected(node, 0xC, errors=10) == alerts(node) == []


def test_only_pages_that_went_offline_are_applied_again_until_a_release():
    node = Node()
    for page, outcome in ((0xA, Outcome.DONE), (0xB, Outcome.FAILED)):
        [action] = corrected(node, page, errors=10)
        node.feed(Finished(action, Result(outcome, "the kernel refuses")))
    assert alerts(node) == ["Could not take page 0xb of host memory offline: the kernel refuses"]

    def applied_at_boot():
        node.history.clear()
        reboot(node)
        return [action.pages for action in node.history if isinstance(action, OfflinePages)]

    assert applied_at_boot() == [(0xA,)]
    node.feed(Released(is_drained=False))
    assert applied_at_boot() == []


def test_a_reboot_counts_although_a_fault_and_an_admins_resume_cut_its_check_short():
    node = Node(Policy(rungs=EVERY_RUNG, reboots=1, has_check=True))
    node.fault(LOST, gpu=1)
    node.run(until=REBOOT)
    node.boot += "+"
    node.restart()
    node.run(until=RepairPhase.TESTING)
    node.now += HOUR
    node.fault(MEMORY, gpu=1)

    node.feed(Finished(node.under_way.pop(1), Result(Outcome.FOREIGN, seen_out_at=0.0)))
    node.history.clear()
    node.run(until=REBOOT)

    assert RepairPhase.SURVEYING in node.phases() and REBOOT not in node.phases()


def test_a_release_that_fails_keeps_the_reason_for_the_quarantine():
    node = Node()
    assert [suffer(node, MEMORY) for _ in range(2)] == [([RESET], True), ([], False)]

    for _ in range(2):
        node.feed(Released(is_drained=True))
        node.finish(2, reading=replace(HEALTHY, remap_pending=True))
        node.run()

    verdict = node.state.incident_by_id(2).verdict
    assert verdict.endswith("so it is quarantined; when tested for release, a row remap is still pending")
    assert verdict.count("quarantined") == 1


def test_a_withheld_repair_does_not_become_one_that_can_wait_when_a_later_job_leaves_its_gpu():
    node = Node()
    node.fault(48, 63, 95)
    node.run(outcomes={RepairPhase.DRAINING: Outcome.WITHHELD})
    node.feed(JobEnded(7))
    node.add_job(8, {0})
    node.feed(JobSeen(8, 1000, frozenset({0}), ending=True))

    [incident] = node.state.open_repairs()
    assert (incident.cause.code, incident.can_wait) == (48, False)


@pytest.mark.parametrize("is_one_of_many", [True, False])
def test_a_part_that_must_be_replaced_is_released_only_by_its_nodes_own_name(is_one_of_many):
    node = Node()
    node.see(RULES.named("spare-rows-out", GPUS[1].pci))
    node.run()

    node.feed(Released(True, is_one_of_many=is_one_of_many))
    node.run()

    assert node.said("node.resumed") != is_one_of_many
