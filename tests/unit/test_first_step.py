"""What a restart has cost: from the job's report to its history and to `explain`."""

import os

import pytest
from msgspec.structs import replace
from node import Node

from slurmrecover.admin.explain import Explanation, in_words
from slurmrecover.core.model.actions import RecordFirstStep
from slurmrecover.core.model.events import FirstStepMade, LauncherSeen
from slurmrecover.core.model.job_history import Interruption, Start, read_history, with_entry
from slurmrecover.core.model.launch import LauncherState
from slurmrecover.core.recovery.first_step import timed
from slurmrecover.daemon.step_counters import StepCounters
from slurmrecover.protocol.daemon import COUNTER
from slurmrecover.storage.slot import new_slot

HIT = Interruption(0, "n1", "GPU 0", ("Xid 48",), "a memory error", 1000.0, outcome="It restarted.")
REQUEUE = replace(HIT, phases={"requeue": 1.0, "flush": 2.0, "schedule": 4.0}, reached_step=50)


def report(node, step=41, in_place=False, wall=1020.0):
    """10 s after the tasks' start, of which the restore took 2 s and the step 3 s, and 1 s has passed since."""
    node.now += 9.99
    actions = node.feed(FirstStepMade(7, Start(step, in_place, 2.0, 3.0, 1.0, 8.0), wall))
    return [each for each in actions if isinstance(each, RecordFirstStep)]


def told(story, state="RUNNING"):
    return in_words(Explanation("7", state, [story], [], []))


@pytest.mark.parametrize("waited", [0.5, 5000])
def test_a_requeue_is_timed_to_the_first_step_however_late_its_leader_saw_the_start(waited):
    [action] = report(Node(restarts=1), wall=1013 + waited)

    story = timed(REQUEUE, action)

    assert story.spent == {"requeue": 1, "flush": 2, "schedule": waited, "start-up": 4, "restore": 2, "first-step": 3}
    assert (action.attempt, story.phases, story.resumed_step) == (0, REQUEUE.phases, 40)
    assert f"{12 + waited:.2f} s, until its first step" in told(story) and "9 steps, from step 41" in told(story)
    assert read_history(with_entry(with_entry("", story), REQUEUE)) == [story]


def test_a_restart_in_place_compares_no_clocks_and_each_launch_calls_the_controller_once():
    node, hit = Node(), replace(HIT, phases={"relaunch": 0.25}, launch=1, stopped_at=1000.25)
    assert not report(node) and not report(Node(), in_place=True)  # neither was restarted
    node.feed(LauncherSeen(7, 2, LauncherState.WORKING))

    [action] = report(node, step=0, in_place=True, wall=0.0)

    story = timed(hit, action)
    assert (action.launch, story.seconds, story.steps_redone) == (1, 9.25, None)
    assert "Redone:  unknown" in told(story) and "began again from step 0" in told(story)
    assert not report(node, in_place=True) and not report(node)


def test_without_a_prolog_the_start_up_is_that_of_the_process():
    node = Node(restarts=1)
    node.state.jobs[7].prolog_at = 0.0
    assert report(node)[0].resumption.phases["start-up"] == 2


def test_a_job_that_counts_no_steps_is_told_where_its_time_ends():
    assert "7.00 s, until it was back in the queue" in told(REQUEUE) and "Redone" not in told(REQUEUE)
    assert "cancelled before" in told(replace(REQUEUE, outcome=""), "CANCELLED")


@pytest.mark.parametrize(("content", "step"), [(COUNTER.pack(17), 17), (COUNTER.pack(-1), None), (b"1", None)])
def test_a_counter_outlives_its_rank(content, step):
    counters = StepCounters()
    with open(new_slot(), "wb", buffering=0) as counter:
        counters.hold(7, os.getpid(), counter.fileno())
        counter.write(content)
    assert (counters.take(7), counters.take(7)) == (step, None)


def test_only_a_memory_file_is_taken_for_a_counter(tmp_path):
    (tmp_path / "file").write_bytes(COUNTER.pack(17))
    counters = StepCounters()
    with open(tmp_path / "file") as file:
        for descriptor in (file.fileno(), 10**6):
            counters.hold(7, os.getpid(), descriptor)
            assert counters.take(7) is None
