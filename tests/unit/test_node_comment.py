"""What a node without a journal learns from its Comment in Slurm."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from node import GPUS, RULES, Node

from slurmrecover.core import node_comment
from slurmrecover.core.model.events import PauseSet, Recalled
from slurmrecover.core.model.faults import Rung
from slurmrecover.core.model.slurm import NodeRecord
from slurmrecover.core.model.state import NodeState, Policy, RepairPhase

DAY = 86400
MEMORY, LOST, HANG = 48, 79, 119


def comment_of(node, site=""):
    return node_comment.LIST.written(site, node_comment.entries(node.state, 1e9 + node.now))


def lose_the_journal(node, reboots=True, first=lambda: None):
    record = NodeRecord(bool(node.state.open_repairs()), "slurmrecover: ...", ("gpu",), comment=comment_of(node))
    node.state, node.boot, node.history = NodeState(), node.boot + "+" * reboots, []
    node.restart()
    first()
    node.feed(Recalled(record))


def suffer(node, code, **how):
    node.fault(code, gpu=1)
    node.run(**how)


@pytest.mark.parametrize("reboots", [True, False])
def test_a_repair_goes_on(reboots):
    node = Node()
    suffer(node, HANG, until=RepairPhase.RESETTING)

    lose_the_journal(node, reboots)
    node.run()

    assert (RepairPhase.RESETTING in node.phases(), node.said("node.resumed")) == (not reboots, True)


def test_a_probation_holds_also_for_a_fault_that_comes_before_slurm_has_answered():
    node = Node()
    suffer(node, MEMORY)

    lose_the_journal(node, first=lambda: node.fault(MEMORY, gpu=1))
    node.run()

    assert node.said("alert.stays-out", "failed again on probation")


def test_a_gpu_that_is_still_lost_after_our_reboot_is_not_rebooted_again():
    node = Node(Policy(rungs=tuple(Rung)))
    suffer(node, LOST, until=RepairPhase.REBOOTING)

    lose_the_journal(node, first=lambda: node.fault(LOST, gpu=1))
    node.run()

    assert node.said("alert.stays-out") and RepairPhase.REBOOTING not in node.phases()


@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_quarantine_ends_only_with_the_gpu(is_swapped):
    node = Node()
    node.see(RULES.named("remap-failed", GPUS[1].pci))
    node.run()
    node.gpus = (GPUS[0], replace(GPUS[1], uuid="GPU-new")) if is_swapped else GPUS

    lose_the_journal(node)
    node.run()

    assert (node.said("node.resumed"), bool(node.state.open_repairs())) == (is_swapped, not is_swapped)


def test_a_pause_outlasts_the_journal():
    node = Node()
    node.feed(PauseSet(True))

    lose_the_journal(node)

    assert node.state.paused


@given(st.sampled_from(["", "rack 7", '{"rack":7}']) | st.text('ab [{"\\}]:', max_size=8).map("x{}".format))
def test_the_sites_own_words_are_all_that_is_left_after_a_week(site):
    node = Node()
    suffer(node, MEMORY)
    during = comment_of(node, site)
    node.now += 8 * DAY

    assert len(node_comment.LIST.read(during)) == 2 and len(during) < 600
    assert not site.startswith("{") or json.loads(during)["rack"] == 7
    assert comment_of(node, during) == site


def test_no_kernel_line_is_shown_to_users():
    node = Node()
    for _ in range(2):
        node.see(RULES.xid(MEMORY, GPUS[1].pci), line="pid=7, name=secret-project")
        node.run()
        node.now += 60

    assert '"quarantined":true' in comment_of(node)
    assert "secret-project" not in comment_of(node)
