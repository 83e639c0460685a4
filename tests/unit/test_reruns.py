"""The rules for retries and continuations, and what is read from a failed step's output."""

import math
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as some
from msgspec.structs import replace
from node import RECORD, Node

from slurmrecover.core.model.actions import AmendHistory, AwaitTimeLimit, Outcome, RecordFailure, Result, ReviewEnd
from slurmrecover.core.model.events import Finished, JobPolled, JobReported, JobSeen, LauncherSeen, StepReported
from slurmrecover.core.model.job_history import Interruption, continuations_of, last_failure, read_history, with_entry
from slurmrecover.core.model.launch import LauncherState
from slurmrecover.core.model.options import parse_options
from slurmrecover.core.model.retry import Failure, Verdict, judge
from slurmrecover.core.model.slurm import JobOutcome, RunLimits
from slurmrecover.core.model.state import Policy, Poller, RecoveryPhase
from slurmrecover.core.queries import asked_to_stand_still, holds_epilog
from slurmrecover.core.recovery import checks, reruns
from slurmrecover.node import output
from slurmrecover.node.job_requests import JobRequests
from slurmrecover.slurm.first_failure import FailureReader
from slurmrecover.slurm.parsing import run_limits

ENTRY = Interruption(0, "n1", "the node", (), "", 0.0)
FAILED = {"state": "COMPLETING", "reason": "NonZeroExitCode"}
TIMED_OUT = {"state": "COMPLETING", "reason": "TimeLimit"}
HOUR = RunLimits(3600, 100)


def verdicts(steps, limit=99):
    failure, found = None, []
    for step in steps:
        failure = judge(Failure(1, step=step), failure, limit, RECORD)
        found.append(failure.verdict)
    return found


@pytest.mark.parametrize(
    "steps", [[7, 7, 7], [None] * 3, [7, None, 7], [7, 8, 7], [0, 0, 0], [1, 50, 50, 50], [1, None, 50, 50]], ids=str
)
def test_an_error_that_may_have_recurred_at_one_step_is_the_jobs_own_after_three_runs(steps):
    assert verdicts(steps) == [Verdict.RETRY] * (len(steps) - 1) + [Verdict.OWN_ERROR]


@given(some.lists(some.integers(2, 100), min_size=1, max_size=20), some.integers(0, 20))
def test_errors_at_ever_later_steps_get_just_the_retries_asked_for(gaps, limit):
    found = verdicts([sum(gaps[: count + 1]) for count in range(len(gaps))], limit)
    assert found == ([Verdict.RETRY] * limit + [Verdict.NO_RETRIES_LEFT] * len(gaps))[: len(gaps)]


@pytest.mark.parametrize(
    ("status", "record", "verdict"),
    [
        (143, RECORD, Verdict.CANCELLED),
        (130, RECORD, Verdict.CANCELLED),
        (137, RECORD, Verdict.RETRY),
        (1, replace(RECORD, requeueable=False), Verdict.NO_REQUEUE),
        (1, replace(RECORD, requeueable=False, batch=False), Verdict.RETRY),
        (1, None, Verdict.RETRY),
    ],
)
def test_a_job_that_was_told_to_stop_or_forbids_a_requeue_is_not_retried(status, record, verdict):
    assert judge(Failure(status), None, 3, record).verdict is verdict


def test_the_counts_outlast_any_number_of_faults_and_a_whole_run_shows_that_an_error_has_passed():
    comment = with_entry("", replace(ENTRY, failure=Failure(1, retries=2, earlier_steps=(None,))))
    assert judge(Failure(1), last_failure(comment), 9, RECORD).verdict is Verdict.OWN_ERROR
    comment = with_entry(comment, replace(ENTRY, attempt=1, continuation=4))
    for attempt in range(2, 20):
        comment = with_entry(comment, replace(ENTRY, attempt=attempt))

    later = judge(Failure(1), last_failure(comment), 9, RECORD)

    assert (later.verdict, later.retries, len(read_history(comment))) == (Verdict.RETRY, 3, 7)
    assert [continuations_of(replace(RECORD, restarts=each, admin_comment=comment)) for each in (1, 20)] == [0, 4]


def test_a_reruns_entry_gives_way_to_that_of_a_fault_in_the_same_run():
    fault, rerun = replace(ENTRY, suspect_since=5.0, phases={"fence": 0.1}), replace(ENTRY, continuation=1)
    for first, second in ((fault, rerun), (rerun, fault)):
        assert read_history(with_entry(with_entry("", first), second)) == [fault]
    turned_away_in_place = replace(ENTRY, phases={"relaunch": 0.1})
    assert read_history(with_entry(with_entry("", turned_away_in_place), rerun)) == [rerun]


def test_the_options():
    options = parse_options("mine recover=retry=3, continue=10")
    assert (options.retries, options.continuations, options.problems) == (3, 10, ())
    assert "retry takes a whole number" in parse_options("recover=retry=yes").problems[0]
    assert "put recover= before" in parse_options("continue=3").problems[0]


EXIT_0, EXIT_1 = (f"srun: error: n{task + 1}: task {task}: Exited with exit code {task + 1}\n" for task in (0, 1))
RAISED = "slurmrecover: rank 1 on n2 ended in step 12: ValueError: bad\n"
FOLLOWED = "slurmrecover: rank 0 on n1 ended in step 12: RuntimeError: Connection closed\n"
ABORTED = "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.\n"
KILLED = "srun: error: n1: tasks 0-3: Killed\n"
OUTPUTS = {
    "the first to raise is the last to exit": (
        RAISED + FOLLOWED + EXIT_0 + EXIT_1,
        (2, 1, "n2", 12, "ValueError: bad"),
    ),
    "srun's message overtakes the rank's": (EXIT_1 + FOLLOWED + RAISED + EXIT_0, (2, 1, "n2", 12, "ValueError: bad")),
    "a rank that left its loop has ended well": (
        "slurmrecover: rank 0 on n1 ended in step 3\n" + EXIT_1,
        (2, 1, "n2", None, ""),
    ),
    "NCCL aborts": (
        "terminate called\n  what():  NCCL error: remote process exited\nslurmrecover: rank 9 on n2 died in step 5\n"
        "srun: error: n2: task 1: Aborted (core dumped)\n",
        (134, 9, "n2", 5, "NCCL error: remote process exited"),
    ),
    "tracebacks with ranks": (
        "[rank1]: KeyError: 1\n[rank1]: torch.OutOfMemoryError: CUDA\n[rank0]: RuntimeError: closed\n" + EXIT_1,
        (2, 1, "n2", None, "torch.OutOfMemoryError: CUDA"),
    ),
    "an error of long ago": ("OSError: handled\n" + "step\n" * 3000 + EXIT_0, (1, 0, "n1", None, "")),
    "no srun": ('\xff 5%\nZeroDivisionError: [x] "y"\n', (9, None, "", None, "ZeroDivisionError:  x   y")),
    "srun ends the others": (EXIT_1 + ABORTED + KILLED, (2, 1, "n2", None, "")),
}


def read(text, piece=1 << 20):
    reader, data = FailureReader(), text.encode("latin-1")
    for start in range(0, len(data), piece):
        reader.feed(data[start : start + piece])
    return reader.failure(9)


@pytest.mark.parametrize("piece", [1, 7, 1 << 20])
@pytest.mark.parametrize(("text", "expected"), OUTPUTS.values(), ids=OUTPUTS)
def test_the_first_failure_is_found_however_the_output_is_cut(text, expected, piece):
    assert read(text, piece) == Failure(*expected)


def test_a_step_that_was_cancelled_has_not_failed():
    assert judge(read(ABORTED + KILLED), None, 3, RECORD).verdict is Verdict.CANCELLED
    assert judge(read(KILLED), None, 3, RECORD).verdict is Verdict.RETRY


@pytest.mark.parametrize("appends", [True, False])
def test_only_the_latest_runs_output_is_read(tmp_path, appends):
    path, notice = tmp_path / "out", b"slurmrecover: after run 1, job 7 was requeued\n"
    path.write_text(EXIT_0)
    output.keep(str(path), f"{path}.run1", notice)
    with path.open("a" if appends else "w") as file:
        file.write(EXIT_1)
    output.settle(str(path), f"{path}.run1", notice)

    latest = subprocess.check_output([sys.executable, output.__file__, "last", "", "", path], text=True)

    assert read(latest).rank == 1


def test_a_request_outlasts_a_requeue_without_a_prolog_but_not_for_ever(tmp_path):
    (ended := tmp_path / "ended").mkdir()
    for job in "123":
        (ended / job).write_text(f"recover={job}")
    for job in "23":
        os.utime(ended / job, (0, 0))
    requests = JobRequests(tmp_path)

    assert requests.lately_ended(present={2}) == {1}
    assert [requests.of(job) for job in (1, 2, 3)] == ["recover=1", "recover=2", ""]


def asking(options, first=True, policy=None, **record):
    node = Node(policy, comment=f"recover={options}", **record)
    node.feed(JobSeen(7, 1000, frozenset({0}), is_first_node=first, options=f"recover={options}"))
    return node


def end(node, failure=Failure(3), **record):  # noqa: B008
    """Returns whether its end was looked into."""
    node.local_job = replace(node.local_job, record=replace(node.local_job.record, **record))
    if is_reviewed := ReviewEnd(7) in node.feed(JobSeen(7, 1000, frozenset({0}), ending=True, failed=True)):
        assert holds_epilog(node.state, 7)
        node.feed(Finished(ReviewEnd(7), Result(Outcome.DONE, local_jobs=(node.local_job,), failure=failure)))
    return is_reviewed


def reach_limit(node):
    node.feed(Finished(AwaitTimeLimit(7), Result(Outcome.DONE, local_jobs=(node.local_job,), limits=HOUR)))
    return next(iter(node.state.recoveries.values()), None)


@pytest.mark.parametrize(("options", "ending"), [("retry=1", FAILED), ("continue=1", TIMED_OUT)])
def test_a_rerun_holds_the_epilog_gets_no_boost_and_is_no_mark_against_the_node_or_the_job(options, ending):
    node = asking(options, policy=Policy(restarts=1, blind_restarts=0))

    assert end(node, **ending) and holds_epilog(node.state, 7)

    [recovery] = node.state.recoveries.values()
    assert recovery.cause.is_owners_request and not (recovery.placement.boosted or recovery.restarts.held)
    assert checks.outcome_of(recovery, node.local_job.record) is JobOutcome.FAILED
    assert node.requeued() == {7} and not (node.state.marks or node.state.incidents)


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ("retry=1", TIMED_OUT),
        ("retry=1", {"state": "COMPLETING", "step_failed": True}),
        ("retry=1", FAILED | {"requeueable": False}),
        ("retry=1", FAILED | {"restarts": 1}),
        ("retry=1", FAILED | {"target": "6+1"}),
        ("retry=1,restarts=0", FAILED),
        ("continue=1", FAILED),
        ("continue=1", {"state": "COMPLETING"}),
        ("continue=1", TIMED_OUT | {"requeueable": False}),
    ],
    ids=str,
)
def test_any_other_end_is_final(options, ending):
    node = asking(options)
    assert end(node, **ending)
    assert not node.requeued() and not holds_epilog(node.state, 7)


def test_slurm_is_asked_only_by_the_first_node_of_a_job_that_wants_it_and_that_no_fault_or_launcher_has_seen_to():
    hit, launched = asking("retry=1"), asking("retry=1")
    hit.fault(48)
    hit.run(until=RecoveryPhase.FENCING)
    launched.feed(LauncherSeen(7, 1, LauncherState.WORKING))

    for node in (asking("signal=USR1"), asking("retry=1,continue=1", first=False), hit, launched):
        assert not end(node, **FAILED)
        assert AwaitTimeLimit(7) not in node.history


def test_the_site_limits_retries_and_the_job_its_continuations():
    retried = with_entry("", replace(ENTRY, failure=Failure(1, step=1, retries=20)))
    continued = with_entry("", replace(ENTRY, continuation=2))
    failing, long = (
        asking(options, restarts=1, admin_comment=comment)
        for options, comment in (("retry=99", retried), ("continue=2", continued))
    )

    end(failing, **FAILED), end(long, **TIMED_OUT)

    assert failing.said("job.not-retried", "its retry limit (20)") and long.said("job.not-continued", "(2)")
    assert not failing.requeued() and not long.requeued()


def test_only_a_job_that_can_save_is_stopped_before_its_limit_and_one_that_finishes_meanwhile_has_finished():
    node = asking("continue=1")
    assert reach_limit(node) is None and node.history.count(AwaitTimeLimit(7)) == 2
    node.feed(JobPolled(7, Poller.LOOP))

    recovery = reach_limit(node)
    node.run(until=RecoveryPhase.GRACE)

    assert recovery.save.grace == 300 and asked_to_stand_still(node.state, 7)
    [recovery], completed = node.state.recoveries.values(), replace(RECORD, state="COMPLETED")
    assert checks.outcome_of(recovery, completed) is JobOutcome.ENDED
    assert checks.outcome_of(replace(recovery, acknowledged=True), completed) is JobOutcome.FAILED


def test_under_a_launcher_the_node_with_rank_0_has_the_job_requeued_and_not_restarted_in_place():
    first, second = asking("continue=1,signal=USR1"), asking("continue=1,signal=USR1", first=False)
    for node in (first, second):
        node.feed(LauncherSeen(7, 1, LauncherState.WORKING))
    second.feed(StepReported(7, 1, has_rank_0=True))

    assert AwaitTimeLimit(7) in second.history and reach_limit(first) is None
    assert reach_limit(second).phase is RecoveryPhase.FENCING
    assert AmendHistory(7, True, None, False) in first.feed(JobReported(7, acknowledged=True))


def test_a_new_daemon_watches_the_limit_again():
    node = asking("continue=1")
    node.restart()
    assert node.history.count(AwaitTimeLimit(7)) == 2


def test_a_launchers_failure_is_recorded_once_and_cannot_imitate_an_entry():
    node = asking("retry=1")
    node.feed(LauncherSeen(7, 1, LauncherState.FAILED))
    for launch in (1, 1, 9):
        node.feed(StepReported(7, launch, True, Failure(1, node="\x1b", error='"}] slurmrecover:v1:[{')))

    [recorded] = (each.story for each in node.history if isinstance(each, RecordFailure))
    assert not set('"[]{}\x1b') & set(recorded.cause + recorded.headline)
    assert not node.state.recoveries


@pytest.mark.parametrize(
    ("comment", "state", "facts", "seconds"),
    [
        ("", "RUNNING", "TimeLimit=1-00:00:00 EndTime=5000", 4000 - 310),
        ("", "RUNNING", "TimeLimit=00:10:00 EndTime=1600", 600 - 70),
        ("", "RUNNING", "TimeLimit=00:01:00 EndTime=1060", 30),
        ("recover=grace=5", "RUNNING", "TimeLimit=00:10:00 EndTime=1600", 600 - 15),
        ("recover=grace=2h", "RUNNING", "TimeLimit=1-00:00:00 EndTime=5000", 4000 - 610),
        ("", "RUNNING", "TimeLimit=UNLIMITED EndTime=Unknown", math.inf),
        ("", "SUSPENDED", "TimeLimit=00:10:00 EndTime=1001", math.inf),
        ("", "RUNNING", "TimeLimit=00:10:00 EndTime=1001 PreemptTime=990", math.inf),
    ],
)
def test_when_a_job_is_asked_to_save(comment, state, facts, seconds):
    record = replace(RECORD, comment=comment, state=state, name="x EndTime=1")
    limits = run_limits(f"JobId=7 JobName={record.name}\n   {facts}\n   Command=x\n   PreemptTime=1", record, 1000)
    assert reruns.seconds_until_save(Policy(), record, limits) == seconds
