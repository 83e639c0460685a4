"""The node's keeper: memory, deadlines, limits, and the ends of a job that are no faults."""

import json
import re
import time

import pytest
from cluster import JOBS, wait_for

from slurmrecover.daemon.keepers import flush_allowance
from slurmrecover.protocol.keeper import decode_reply


def large_job(cluster, *options, runs=1, environment=""):
    job = cluster.submit("; ".join([f"{environment} srun {cluster.python} -u {JOBS / 'large.py'}"] * runs), *options)
    cluster.wait_for_output(job, "waiting")
    return job


def usable_steps(cluster):
    listed = json.loads(cluster.output("slurmrecover", "checkpoint", "verify", "--json", "ckpt"))["checkpoints"]
    return [each["step"] for each in listed if each["condition"] == "complete"]


def test_a_later_step_restores_from_the_keepers_memory(make_cluster):
    cluster = make_cluster(nodes=1)
    job = large_job(cluster, runs=2)
    cluster.output("scancel", "--signal=KILL", f"{job}.0")

    cluster.wait_for_output(job, r"resumed after step 2 in \S+, from memory; .*\nrestored 2 with \{3.0\}")
    cluster.wait_for_state(job, "COMPLETED")
    assert usable_steps(cluster)[:2] == [3, 2]


@pytest.mark.slow
def test_a_job_that_ends_without_an_epilog_is_flushed_and_loses_its_keeper(make_cluster):
    cluster = make_cluster(nodes=1)
    job = large_job(cluster)
    (cluster.folder / "bin/slurm-epilog").write_text("#!/bin/sh\n")

    cluster.output("scancel", "--signal=KILL", job)

    wait_for(lambda: not cluster.processes("slurmrecover.keeper"))
    assert usable_steps(cluster)[0] == 2


def test_preemption_flushes(make_cluster):
    urgent = "PartitionName=urgent Nodes=ALL PriorityTier=9 State=UP"
    cluster = make_cluster(nodes=1, slurm_conf=["PreemptType=preempt/partition_prio", "PreemptMode=CANCEL", urgent])
    job = large_job(cluster, "--exclusive", environment="COMPRESSION=zstd")

    cluster.submit("true", "--partition=urgent")

    cluster.wait_for_state(job, "PREEMPTED")
    assert usable_steps(cluster) == [2, 1] and list(cluster.folder.glob("ckpt/*/*/*.planes"))


@pytest.mark.slow
def test_the_time_limit_flushes(make_cluster):
    cluster = make_cluster(nodes=1)
    job = large_job(cluster, "--time=10")

    cluster.output("scontrol", "update", f"JobId={job}", "EndTime=now+1")

    cluster.wait_for_state(job, "TIMEOUT")
    assert usable_steps(cluster) == [2, 1]


@pytest.mark.extended
def test_the_sites_limit_makes_a_job_save_directly_and_poison_still_revokes(make_cluster):
    cluster = make_cluster(nodes=2, keeper={"memory_percent": 0}, jobs={"poison_margin": 3})
    job = cluster.submit_python("counter.py", nodes=1, options=["--export=ALL,PERSIST=1"])
    wait_for(lambda: list(cluster.folder.glob("ckpt/*/step-*2/*.receipt.json")))

    cluster.break_gpu("uncontained-ecc")

    assert cluster.wait_for_output(job, r"resumed after step (\d+)")[1] == "1"
    assert "keeper.memory_percent allows 0 MiB" in cluster.read(f"{job}.out")


@pytest.mark.extended
def test_ranks_beyond_the_sites_limit_get_a_keeper_of_their_own(make_cluster):
    cluster = make_cluster(nodes=1, keeper={"connections": 1})
    script = "import slurmrecover as s; [each.restore() for each in [s.Checkpointer(name, {}) for name in 'ab']]"

    said = cluster.run("srun", cluster.python, "-c", script).stderr.splitlines()

    assert (
        "the end of the job" in said[0] and "only a crash of this process, because its keeper accepts only" in said[1]
    )


def test_a_flush_gets_time_for_its_bytes_at_the_measured_bandwidth():
    assert flush_allowance(50 * 10**9, 1e9, slack=30) == 180
    assert flush_allowance(10**9, 0, slack=30) == 60


def hang_the_flush(cluster):
    """Opening a pipe that nobody reads never returns."""
    for step in (1, 2):
        (folder := cluster.folder / f"ckpt/attempt-0001/step-{step:09d}").mkdir()
        cluster.output("mkfifo", folder / ".rank-00000.safetensors.partial")


def test_a_hung_flush_is_given_up_reported_and_ended(make_cluster):
    cluster = make_cluster(nodes=1, jobs={"flush_slack": 1})
    job = large_job(cluster)
    hang_the_flush(cluster)

    cluster.output("scancel", job)

    assert re.search(r"40 MB were not written in \d+ s", cluster.wait_for_event("job.not-flushed").text)
    cluster.wait_for_state(job, "CANCELLED")
    wait_for(lambda: not cluster.processes("slurmrecover.keeper"))


@pytest.mark.extended
@pytest.mark.parametrize("with_daemon", [False, True])
def test_a_keeper_that_is_killed_is_replaced(make_cluster, with_daemon):
    cluster = make_cluster(nodes=2)
    job = cluster.submit_python("counter.py", nodes=1)
    cluster.wait_for_output(job, "step 3 ")

    if with_daemon:
        cluster.signal_daemon("n1", 9)
    cluster.output("sh", "-c", "kill -9 $(grep -ls 'slurmrecover[.]keeper' /proc/[0-9]*/cmdline | cut -d/ -f3)")
    replaced_at = int(cluster.wait_for_output(job, r"has taken over.*\nstep (\d+)")[1])
    cluster.wait_for_output(job, f"step {replaced_at + 4} ")
    cluster.break_gpu("contained-ecc")

    assert int(cluster.wait_for_output(job, r"resumed after step (\d+)")[1]) > replaced_at


@pytest.mark.slow
def test_a_rank_whose_daemon_is_down_at_the_start_is_named_and_then_protected(make_cluster):
    cluster = make_cluster(nodes=3)
    cluster.stop_daemon("n2")
    job = cluster.submit_python("steady.py", "1000", "report", options=["--exclude=n3"])
    cluster.wait_for_output(
        job, "no checkpoint yet .* only a crash of this process, because no daemon answers for rank 1 on n2"
    )
    cluster.wait_for_output(job, "did step 5\n")

    cluster.restart_daemon("n2")
    reached = int(cluster.wait_for_output(job, r"(?s)every rank has now reached its node's daemon.*?did step (\d+)")[1])
    cluster.wait_for_output(job, f"did step {reached + 5}\n")
    wait_for(lambda: len(cluster.processes("slurmrecover.keeper")) == 2)
    assert not list(cluster.folder.glob("ckpt/*/step-*")), "its own keeper must not flush what it has handed over"
    cluster.break_gpu("contained-ecc", node="n2")

    assert int(cluster.wait_for_output(job, r"resumed after step (\d+)")[1]) >= reached


@pytest.mark.extended
def test_a_restore_waits_for_a_daemon_that_restarts_while_its_keeper_holds_snapshots(make_cluster):
    cluster = make_cluster(nodes=1, jobs={"flush_slack": 1})
    job = large_job(cluster, runs=2)
    hang_the_flush(cluster)
    cluster.stop_daemon()

    cluster.output("scancel", "--signal=KILL", f"{job}.0")
    wait_for(lambda: f"{job}.1" in cluster.output("squeue", "--steps", "--noheader"))
    time.sleep(2)  # how long the daemon stays away from the new step
    cluster.restart_daemon()

    cluster.wait_for_output(job, r"from memory; snapshots survive a crash, a GPU fault.*\nrestored 2 with \{3.0\}")


@pytest.mark.extended
def test_a_keeper_that_is_stopped_is_killed(make_cluster):
    cluster = make_cluster(nodes=1, jobs={"flush_slack": 1})
    job = large_job(cluster)
    cluster.output("sh", "-c", "kill -STOP $(grep -l 'slurmrecover[.]keeper' /proc/[0-9]*/cmdline | cut -d/ -f3)")

    cluster.output("scancel", job)

    cluster.wait_for_event("job.not-flushed")
    wait_for(lambda: not cluster.processes("slurmrecover.keeper"))


@pytest.mark.parametrize("packet", [b'{"x":' + b"[" * 8000, b'{"step":' + b"9" * 4000 + b"}", b'{"problem":"\xff"}'])
def test_no_reply_of_a_users_keeper_upsets_the_daemon(packet):
    assert decode_reply(packet) == decode_reply(b"")


@pytest.mark.extended
def test_a_restart_in_place_does_not_wait_for_the_disk(make_cluster):
    cluster = make_cluster(nodes=1, jobs={"flush_slack": 1})
    job = large_job(cluster, runs=2)
    hang_the_flush(cluster)

    cluster.output("scancel", "--signal=KILL", f"{job}.0")

    cluster.wait_for_output(job, r"restored 2 with \{3.0\}")
