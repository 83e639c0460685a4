"""The score, the checks and acting early, on real Slurm."""

import json
import os
import re
import sys
import time
from itertools import pairwise

import pytest
from cluster import JOBS, Cluster, wait_for

from slurmrecover.sandbox.plan import Plan

QUICK = {"health": {"slowdown_for": 1, "interval": 1}}


def points(report, gpu=None):
    return {term.name: term.points for term in (report if gpu is None else report.gpus[gpu]).terms if term.points}


def steps_of(cluster, job):
    return [(int(run), int(step)) for run, step in re.findall(r"run (\d+) did step (\d+)", cluster.read(f"{job}.out"))]


def start_ailing(cluster, *options, every=10_000, launcher="", nodes=1):
    script = f"{launcher} srun {sys.executable} -u {JOBS / 'ailing.py'} {every}"
    job = cluster.submit(script, f"--nodes={nodes}", *options)
    cluster.wait_for_output(job, "did step 5\n")
    return job


def finish(cluster, job):
    (cluster.folder / "hurry").touch()
    cluster.wait_for_output(job, "exact")
    cluster.wait_for_state(job, "COMPLETED")


def assert_no_step_redone(cluster, job, total):
    steps = steps_of(cluster, job)
    assert [step for _, step in steps] == list(range(total))
    assert {run for run, _ in steps} == {0, 1}


def test_each_ailment_shows_under_its_own_term(make_cluster):
    cluster = make_cluster(nodes=1, mode="observe")
    assert cluster.run("slurmrecover", "check").returncode == 0
    assert {term.name for term in cluster.health().terms if term.points is None} == {"drift", "slowdown"}
    cluster.output("slurmrecover", "golden", "capture")
    assert cluster.health().score == 0

    for name, gpu, term, check in (
        ("firmware-drift", 0, "drift", None),
        ("narrow-pcie", 1, "links", "pcie"),
        ("overheating", 2, "thermal", None),
        ("lost-rail", 3, "links", "network"),
    ):
        cluster.break_gpu(name, gpu=gpu)
        report, checked = cluster.health(), cluster.run("slurmrecover", "check", "--json")
        assert set(points(report)) == {term}
        assert [set(points(report, each)) for each in range(4)] == [
            {term} if each == gpu and name != "lost-rail" else set() for each in range(4)
        ]
        failed = [each["check"] for each in json.loads(checked.stdout)["findings"] if each["level"] == "failure"]
        assert (failed, checked.returncode) == (([check], 1) if check else ([], 0))
        if name == "firmware-drift":
            assert "different VBIOS versions" in cluster.run("slurmrecover", "golden", "capture").stderr
        cluster.break_gpu("mended", gpu=gpu)

    cluster.break_gpu("ecc-storm", gpu=3)
    cluster.wait_for_event("node.repair-withheld", saying="until GPU 3")
    assert points(cluster.health(), 3)["ecc"] == 30
    shown = cluster.output("slurmrecover", "health")
    assert "ecc adds 30:\n  GPU 3: about 200,000 recent corrected errors.\n  To do: reset the GPU" in shown
    assert "DRAIN" not in cluster.controller_log()
    [sample] = map(json.loads, cluster.output("slurmrecover", "health", "--samples", "1").splitlines())
    assert (sample["gpus"][0]["reading"]["headroom"], sample["host"]["bios"]) == (39, "1.10")


@pytest.fixture(scope="module")
def undisturbed_weights(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("undisturbed")).running(Plan(nodes=2)) as cluster:
        return cluster.wait_for_output(cluster.submit_python("ddp.py", "0"), r"weights (\w+)")[1]


@pytest.mark.slow
@pytest.mark.parametrize("ailment", ["ecc-storm", "overheating"])
def test_ddp_is_moved_with_no_step_redone(make_cluster, undisturbed_weights, ailment):
    cluster = make_cluster(**QUICK)
    job = cluster.submit_python("ddp.py", "0.5", "1000")
    cluster.wait_for_output(job, "did step 3 ")

    cluster.break_gpu(ailment, node="n2")

    assert cluster.wait_for_output(job, r"weights (\w+)", 150)[1] == undisturbed_weights
    assert_no_step_redone(cluster, job, 80)
    assert cluster.field(job, "NodeList") == "n[1,3]"


def test_a_storm_moves_the_job_and_the_reset_returns_the_node(make_cluster):
    cluster = make_cluster(nodes=2)
    job, neighbour = start_ailing(cluster), cluster.start("--nodelist=n1")

    cluster.break_gpu("ecc-storm")

    cluster.wait_for_output(job, "run 1 did")
    finish(cluster, job)
    assert_no_step_redone(cluster, job, 2000)
    cluster.wait_for_event("node.resumed")
    assert (cluster.resets(), cluster.field(neighbour, "RestartCnt")) == ([1, 0, 0, 0], "0")
    assert "GPU 0 (0000:27:00) on node n1 showed signs of failing" in cluster.output("slurmrecover", "explain", job)
    cluster.assert_nothing_left_behind()


@pytest.mark.slow
def test_without_a_replacement_the_job_runs_on_and_snapshots_more_often(make_cluster):
    cluster = make_cluster(nodes=2, **QUICK)
    job = start_ailing(cluster, every=40)
    blocker = cluster.start("--nodelist=n2", gpus=4)

    def gaps():
        taken = [int(each) for each in re.findall(r"snapshot of (\d+)", cluster.read(f"{job}.out"))]
        return [later - earlier for earlier, later in pairwise(taken)]

    assert wait_for(gaps)[0] == 40
    cluster.break_gpu("overheating")
    wait_for(lambda: gaps()[-3:] == [10] * 3)
    assert "lasting-slowdown" in wait_for(cluster.drain_reason)
    assert (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("RUNNING", "0")
    assert f"Job {job} keeps running until it can be moved" in cluster.output("slurmrecover", "health")

    cluster.output("scancel", blocker)

    cluster.wait_for_output(job, "run 1 did")
    finish(cluster, job)
    assert_no_step_redone(cluster, job, 2000)
    cluster.wait_until_settled()
    cluster.reconfigure(repair={"settle": 0})
    cluster.break_gpu("mended")
    cluster.break_gpu("narrow-pcie")
    assert "4 of 16 lanes" in cluster.run("slurmrecover", "release").stderr
    cluster.break_gpu("mended")
    cluster.output("slurmrecover", "release")
    assert cluster.drain_reason() == ""


@pytest.mark.extended
def test_a_launchers_spare_is_a_replacement(make_cluster):
    cluster = make_cluster(nodes=2)
    job = start_ailing(cluster, launcher="slurmrecover run --spares 1 --", nodes=2)

    cluster.break_gpu("spare-rows-out")
    cluster.health()

    cluster.wait_for_output(job, "n2 in place of n1")
    finish(cluster, job)
    assert_no_step_redone(cluster, job, 2000)
    assert cluster.field(job, "RestartCnt") == "0"
    assert "must be replaced" in cluster.drain_reason()


@pytest.mark.extended
def test_a_job_that_cannot_stop_is_left_alone_until_a_real_fault(make_cluster):
    cluster = make_cluster(nodes=2, jobs={"max_grace": 2})
    job = start_ailing(cluster)
    (cluster.folder / "stall").touch()
    cluster.wait_for_output(job, "stalling")

    cluster.break_gpu("ecc-storm")

    cluster.wait_for_event("job.left-running", job=job)
    wait_for(lambda: not cluster.status().recoveries)
    cluster.assert_nothing_left_behind()
    assert (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("RUNNING", "0")
    (cluster.folder / "stall").unlink()
    cluster.break_gpu("contained-ecc")
    cluster.wait_for_output(job, "run 1 did")


def test_a_job_is_turned_away_from_each_bad_node_and_is_not_held(make_cluster):
    cluster = make_cluster(budgets={"drains": 0, "drain_percent": 0})
    for node in ("n1", "n2"):
        cluster.break_gpu("contained-ecc", node=node)
        cluster.wait_for_event("alert.over-budget", node)

    def job_that_met_both():  # Slurm passes over a node in the moment in which it holds the drain lock
        job = cluster.submit("echo $SLURMD_NODENAME >> ran-$SLURM_JOB_ID")
        cluster.wait_for_state(job, "COMPLETED")
        assert cluster.read(f"ran-{job}") == "n3\n"
        return cluster.field(job, "RestartCnt") == "2" and job

    job = wait_for(job_that_met_both)

    cluster.wait_for_output(job, "had a known fault")  # which can come after the end of so short a job
    assert "Prolog" not in cluster.drain_reason()
    for options in (["--no-requeue", "--exclude=n2,n3"], ["--nodelist=n1"]):
        stuck = cluster.submit("true", *options)
        cluster.wait_for_state(stuck, "COMPLETED")
        cluster.wait_for_event("alert.job-admitted", job=stuck)
    assert points(cluster.health())["retries"] > 3


@pytest.mark.extended
def test_a_resume_does_not_cure_a_failed_remap(make_cluster):
    cluster = make_cluster(nodes=2)
    cluster.break_gpu("remap-failure")
    cluster.wait_until_settled()
    cluster.health()
    cluster.output("scontrol", "update", "NodeName=n1", "State=RESUME")
    wait_for(lambda: cluster.output("sinfo", "-h", "-n", "n1", "-o", "%T") == "idle")

    job = cluster.submit("echo $SLURMD_NODENAME >> ran")

    cluster.wait_for_state(job, "COMPLETED")
    assert (cluster.read("ran"), cluster.field(job, "RestartCnt")) == ("n2\n", "1")
    assert "must be replaced" in cluster.drain_reason()


@pytest.mark.extended
def test_weak_evidence_steers_and_lengthens_probation_but_never_drains(make_cluster):
    cluster = make_cluster(nodes=2, actions={"steer": True}, repair={"probation": 1000}, **QUICK)

    def weight():
        return int(cluster.output("sinfo", "-h", "-n", "n1", "-o", "%w"))

    cluster.output("scontrol", "update", "NodeName=n1", "Weight=0")
    cluster.break_gpu("narrow-pcie", gpu=3)
    wait_for(lambda: weight() == 1_000_000)
    assert cluster.nodes_of_run(cluster.start(), 0) == ["n2"]
    assert "DRAIN" not in cluster.controller_log()

    cluster.break_gpu("contained-ecc")
    cluster.wait_for_event("node.resumed")
    assert 1900 < cluster.status().gpus[0].probation_ends - time.time() <= 2000
    cluster.reconfigure(health={"wary_at": 500, "interval": 1})
    wait_for(lambda: weight() == 0)


@pytest.mark.extended
def test_slurms_health_check_can_drain_and_return_the_node(make_cluster):
    cluster = make_cluster(nodes=1)
    cluster.break_gpu("narrow-pcie", gpu=2)

    assert [cluster.run("slurmrecover", "check", "--drain").returncode for _ in range(2)] == [1, 1]

    assert "GPU 2's PCIe link has 4 of 16 lanes" in wait_for(cluster.drain_reason)
    cluster.wait_until_settled()
    cluster.break_gpu("mended", gpu=2)
    cluster.output("slurmrecover", "check", "--drain")
    cluster.wait_for_event("node.resumed")

    cluster.reboot("n1")
    report = cluster.health()
    assert (report.sample.counts["unclean-boots"], points(report)["host"]) == (1, 14)
    cluster.stop_daemon()
    cluster.reboot("n1")
    assert cluster.health().sample.counts["unclean-boots"] == 1


@pytest.mark.extended
def test_bind_starts_each_rank_beside_its_gpu(make_cluster):
    cluster = make_cluster(nodes=1)
    show = "import os; print(os.environ['SLURM_LOCALID'], os.environ['UCX_NET_DEVICES'], *os.sched_getaffinity(0))"
    places = json.loads(cluster.output("slurmrecover", "topology", "--json"))["gpus"]

    shown = cluster.output("srun", "-n2", "--gpus-per-task=2", "slurmrecover", "bind", "--", sys.executable, "-c", show)

    ranks = sorted(line.split() for line in shown.splitlines())
    assert [rank[1] for rank in ranks] == ["mlx5_0:1", "mlx5_1:1"]
    assert [set(map(int, rank[2:])) for rank in ranks] == [set(places[gpu]["cores"]) for gpu in (0, 2)]
    assert len(os.sched_getaffinity(0)) == 1 or set(places[0]["cores"]).isdisjoint(places[2]["cores"])
    assert cluster.run("slurmrecover", "bind", "--", "sh", "-c", "exit 7").returncode == 7
