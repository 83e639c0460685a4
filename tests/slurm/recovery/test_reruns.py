"""Jobs that run again without a fault: after a failure, and at their time limit."""

import re

import pytest
from cluster import JOBS, SLEEPER, wait_for

from slurmrecover.core.model.slurm import TOP_PRIORITY

pytestmark = pytest.mark.extended

PROMPT = ["SchedulerParameters=batch_sched_delay=0,sched_interval=1"]
SAVES_ON_SIGNAL = (
    'srun bash -c \'[ -e saved-$SLURM_JOB_ID ] && exit; trap "touch saved-$SLURM_JOB_ID; exit" USR1; '
    "echo waiting; sleep 1000 & wait'"
)


def step(cluster, name, *arguments):
    return f"srun {cluster.python} -u {JOBS / name} {' '.join(arguments)}"


def ending(cluster, job):
    """Its state, its script's status and its restarts."""
    wait_for(lambda: cluster.field(job, "State") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), 240)
    status = re.search(r"ExitCode=(\d+)", cluster.output("scontrol", "show", "job", job))[1]
    return cluster.field(job, "State"), int(status), int(cluster.field(job, "RestartCnt"))


def assert_the_queue_was_not_cheated(cluster):
    assert str(TOP_PRIORITY) not in cluster.controller_log()
    assert not re.search(r"slurmrecover-\d", cluster.controller_log())
    assert not cluster.events_of("job.fenced")


def test_a_failed_job_is_retried_from_its_snapshots_until_its_error_recurs_at_one_step(make_cluster):
    cluster = make_cluster(nodes=1, slurm_conf=PROMPT)

    passing = cluster.submit(step(cluster, "flaky.py", "raise@7", "exit@15", "raise@25"), "--recover=retry=5")
    buggy = cluster.submit(step(cluster, "flaky.py", *["exit@9"] * 5), "--comment=recover=retry=5")
    unwilling = cluster.submit("exit 4", "--comment=recover=retry=5", "--no-requeue")
    cancelled = cluster.start("--comment=recover=retry=5")
    cluster.output("scancel", cancelled)

    assert ending(cluster, passing) == ("COMPLETED", 0, 3)
    output = cluster.read(f"{passing}.out")
    assert "rank 0 counted 780" in output and output.count("step 0\n") == 1
    first = "rank 0 on n1 failed first in step 7: exit status 1, ConnectionResetError: NCCL error in step 7"
    assert f"was requeued, and gets retry 1 of 5; {first}." in output
    told = cluster.output("slurmrecover", "explain", passing)
    assert re.findall(r"(?s)failed first in step (\d+).*?retry (\d) of 5", told) == [
        ("7", "1"),
        ("15", "2"),
        ("25", "3"),
    ]
    assert ending(cluster, buggy) == ("FAILED", 7, 2)
    assert "3 runs in a row have failed at the same step" in cluster.read(f"{buggy}.out")
    assert ending(cluster, unwilling) == ("FAILED", 4, 0)
    assert "exit status 4). It is not retried: requeueing is off" in cluster.read(f"{unwilling}.out")
    assert ending(cluster, cancelled)[::2] == ("CANCELLED", 0)
    assert_the_queue_was_not_cheated(cluster)


def test_a_launcher_retries_its_step_in_place_and_a_job_is_not_retried_on_top_of_that(make_cluster):
    cluster = make_cluster(nodes=2, slurm_conf=PROMPT)
    launcher = "exec slurmrecover run"

    passing = cluster.submit(f"{launcher} --retry 3 -- {step(cluster, 'flaky.py', 'raise@7')}", "--nodes=2")
    buggy = cluster.submit(f"{launcher} -- srun sh -c 'echo ran; exit 6'", "--comment=recover=retry=9")

    assert ending(cluster, passing) == ("COMPLETED", 0, 0)
    output = cluster.read(f"{passing}.out")
    assert "rank 1 counted 780" in output and output.count("step 0\n") == 1
    first = "rank 1 on n2 failed first in step 7"
    assert f"{first}: exit status 1, ConnectionResetError: NCCL error in step 7. The step gets retry 1 of 3." in output
    assert f"{first}.\n" in cluster.output("slurmrecover", "explain", passing, node="n2")
    assert ending(cluster, buggy) == ("FAILED", 6, 0)
    assert cluster.read(f"{buggy}.out").count("ran\n") == 3
    assert "an error in the job itself" in cluster.output("slurmrecover", "explain", buggy, node="n2")


def assert_no_step_was_redone(cluster, job):
    steps = re.findall(r"run (\d) step (\d+) count (\d+)", cluster.read(f"{job}.out"))
    assert [(int(step), int(count)) for _, step, count in steps] == [(each, each) for each in range(len(steps))]
    assert [run for run, _, _ in steps[-2:]] == ["0", "1"]


def test_jobs_save_before_their_time_limit_and_go_on_in_a_new_run(make_cluster):
    cluster = make_cluster(nodes=2, slurm_conf=PROMPT)
    counter, limit = step(cluster, "until_limit.py"), "--time=1"

    plain = cluster.submit(counter, limit, "--recover=continue=2")
    launched = cluster.submit(f"slurmrecover run --spares 1 -- {counter}", limit, "-N2", "--recover=continue=2,retry=2")
    signalled = cluster.submit(SAVES_ON_SIGNAL, limit, "--comment=recover=continue=1,signal=USR1")

    for job in (plain, launched, signalled):
        assert ending(cluster, job) == ("COMPLETED", 0, 1)
        assert "the job reached its time limit: continuation 1 of" in cluster.read(f"{job}.out")
        assert "the job reached its time limit" in cluster.output("slurmrecover", "explain", job, node="n2")
    assert_no_step_was_redone(cluster, plain)
    assert_no_step_was_redone(cluster, launched)
    assert "Time limit exhausted" not in cluster.controller_log()
    assert_the_queue_was_not_cheated(cluster)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_job_that_cannot_save_runs_up_to_its_limit_and_only_as_often_as_it_asked(make_cluster):
    cluster = make_cluster(nodes=1, slurm_conf=PROMPT)

    job, retried = (cluster.start("--time=1", f"--recover={asked}") for asked in ("continue=1", "retry=3"))

    assert ending(cluster, job)[::2] == ("TIMEOUT", 1)
    assert cluster.events_of("job.not-continued", job=job)
    assert ending(cluster, retried)[::2] == ("TIMEOUT", 0)


@pytest.mark.slow
def test_a_time_limit_that_is_changed_counts(make_cluster):
    cluster = make_cluster(nodes=1, slurm_conf=PROMPT)
    raised, lowered = (
        cluster.submit(step(cluster, "until_limit.py"), f"--time={minutes}", "--recover=continue=1")
        for minutes in (1, 3)
    )
    for job, minutes in ((raised, 100), (lowered, 2)):
        cluster.wait_for_output(job, "step 1 ")
        cluster.output("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")

    assert ending(cluster, lowered) == ("COMPLETED", 0, 1)
    assert_no_step_was_redone(cluster, lowered)
    assert (cluster.field(raised, "State"), cluster.field(raised, "RestartCnt")) == ("RUNNING", "0")


@pytest.mark.slow
def test_under_a_launcher_a_job_continues_after_its_first_node_was_replaced_or_it_saved_by_itself(make_cluster):
    cluster = make_cluster(nodes=2, slurm_conf=PROMPT)
    launcher = "exec slurmrecover run --retry 2"
    job = cluster.submit(
        f"{launcher} --spares 1 -- {step(cluster, 'until_limit.py')}", "-N2", "--time=1", "--recover=continue=1"
    )
    cluster.wait_for_output(job, "step 1 ")
    signalled = cluster.submit(f"{launcher} -- {SAVES_ON_SIGNAL}", "--time=1", "--recover=continue=1,signal=USR1")

    cluster.break_gpu("contained-ecc")

    assert ending(cluster, job) == ("COMPLETED", 0, 1)
    *_, last, resumed = re.findall(r"run (\d) step (\d+) count \d+ on (\w+)", cluster.read(f"{job}.out"))
    assert (last[::2], int(resumed[1])) == (("0", "n2"), int(last[1]) + 1)
    assert ending(cluster, signalled) == ("COMPLETED", 0, 1)
    assert "Time limit exhausted" not in cluster.controller_log()


@pytest.mark.slow
def test_a_fault_on_another_node_is_no_retry_and_a_killed_rank_is_named_with_its_step(make_cluster):
    cluster = make_cluster(nodes=3, slurm_conf=PROMPT)
    hit = cluster.start("--recover=retry=2", nodes=2, script=SLEEPER.replace("srun", "srun -K"))
    cluster.break_gpu("contained-ecc", node="n2")
    assert cluster.wait_for_run(hit, 1, nodes=2) == ["n1", "n3"]
    assert not cluster.events_of("job.retried")

    killed = cluster.submit(f"exec slurmrecover run --retry 1 -- {step(cluster, 'flaky.py', 'kill@39')}")

    assert ending(cluster, killed) == ("COMPLETED", 0, 0)
    assert "failed first in step 39: SIGKILL. The step gets retry 1 of 1." in cluster.read(f"{killed}.out")
