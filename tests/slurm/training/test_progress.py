"""Two-node DDP that restarts in place, hangs, straggles and spikes."""

import json
import re
import time

import pytest
from cluster import JOBS, wait_for

pytestmark = pytest.mark.extended

STEPS = 400


def submit(cluster, on_hang="report", steps=STEPS):
    step = f"srun {cluster.python} -u {JOBS / 'steady.py'} {steps} {on_hang}"
    return cluster.submit(f"slurmrecover run --spares 1 -- {step}", "--nodes=3", "--no-kill")


def nodes_of_start(cluster, job, start):
    """Once each rank has done some steps."""
    pattern = r"(?s)start {0} rank {1} on (\w+) did.*start {0} rank {1} on.*start {0} rank {1} on"
    return [cluster.wait_for_output(job, pattern.format(start, rank))[1] for rank in (0, 1)]


def assert_ends_as_if_undisturbed(cluster, job, requeues=0):
    (cluster.folder / "hurry").touch()
    weights = cluster.wait_for_output(job, r"weights (\w+)")[1]
    assert cluster.field(job, "RestartCnt") == str(requeues)
    (calm := cluster.folder / "calm").mkdir()
    (calm / "hurry").touch()
    undisturbed = cluster.submit_python("steady.py", str(STEPS), "report", options=[f"--chdir={calm}"])
    assert cluster.wait_for_output(f"calm/{undisturbed}", r"weights (\w+)")[1] == weights


def explanation(cluster, job, node="n3"):
    return json.loads(cluster.output("slurmrecover", "explain", "--json", job, node=node))


@pytest.mark.timeout(400)
@pytest.mark.parametrize("faults", [1, 5])
@pytest.mark.slow
def test_one_spare_serves_for_fault_after_fault(make_cluster, faults):
    cluster = make_cluster(repair={"probation": 0})
    job = submit(cluster)
    kinds = ["uncontained-ecc", "contained-ecc", "gsp-timeout", "contained-ecc", "uncontained-ecc"][:faults]
    hit = []

    for start, kind in enumerate(kinds):
        before = nodes_of_start(cluster, job, start)
        hit.append(before[start % 2])
        # Until the last snapshot has its copy, the flush is newer, and a restore rightly takes that.
        (cluster.folder / "pause").touch()
        time.sleep(3)
        cluster.break_gpu(kind, node=hit[-1], linger=5 * kind.startswith("un"))
        if kind.startswith("un"):
            (cluster.folder / f"poison-{start}").touch()
        (cluster.folder / "pause").unlink()
        after = nodes_of_start(cluster, job, start + 1)
        assert hit[-1] not in after and after[1 - start % 2] == before[1 - start % 2]
        cluster.wait_until_settled(hit[-1])

    assert hit[0] == cluster.field(job, "BatchHost")
    assert cluster.read(f"{job}.out").count("from memory (a peer's, for 1 of 2 ranks)") == faults
    entries = explanation(cluster, job)["interruptions"]
    assert [each["node"] for each in entries] == hit and all(each["resumed_step"] > 5 for each in entries)
    assert_ends_as_if_undisturbed(cluster, job)


def test_a_hang_with_no_kernel_line_restarts_the_whole_job_and_drains_nothing(cluster):
    """Field report 20. Its other half, a fault on one node, is in test_ddp."""
    job = cluster.submit_python("steady.py", str(STEPS), "restart")
    nodes_of_start(cluster, job, 0)

    (cluster.folder / "hang").touch()

    nodes_of_start(cluster, job, 1)
    [hang] = explanation(cluster, job)["interruptions"]
    assert hang["hang"] and re.match(r"rank 1 on n2 is missing from the collective", hang["cause"])
    [report] = cluster.folder.glob("ckpt/hangs/*.txt")
    assert "in deadlock" in report.read_text() and "rank 0 on n1" in report.read_text()
    assert not re.search("DRAIN|Created reservation|priority to 4294967293", cluster.controller_log())
    assert cluster.field(job, "RestartCnt") == "1" and "resumed after step" in cluster.read(f"{job}.out")


@pytest.mark.slow
def test_a_node_that_falls_silent_is_found_and_replaced_and_a_suspension_is_no_hang(cluster):
    job = submit(cluster, "restart")
    nodes_of_start(cluster, job, 0)
    cluster.output("sh", "-c", f"scontrol suspend {job}; sleep 12; scontrol resume {job}; sleep 4")
    assert not re.search("HANG|does not answer", cluster.read(f"{job}.out"))

    cluster.freeze("n2")

    cluster.wait_for_output(job, "node n2, with task 1, does not answer")
    assert nodes_of_start(cluster, job, 1) == ["n1", "n3"]
    assert "DRAIN" not in cluster.controller_log() and cluster.field(job, "RestartCnt") == "0"


@pytest.mark.slow
def test_explain_names_the_straggler_and_shows_a_spike_beside_another_nodes_event(cluster):
    job = submit(cluster, steps=10_000)
    cluster.wait_for_output(job, "did step 35")

    (cluster.folder / "straggle").touch()
    [slow] = wait_for(lambda: explanation(cluster, job)["sightings"])
    cluster.break_gpu("corrected-ecc", node="n2")
    cluster.wait_for_event("fault.seen", "n2", saying="Xid 92")
    (cluster.folder / "spike").touch()
    wait_for(lambda: {"loss-spike", "hardware"} <= {each["kind"] for each in explanation(cluster, job)["sightings"]})
    (cluster.folder / "hang").touch()
    cluster.wait_for_output(job, "left running")

    assert (slow["kind"], slow["rank"], slow["node"], slow["gpu"]) == ("straggler", 1, "n2", cluster.gpus("n2")[0].uuid)
    assert [each.slowdown is not None for each in cluster.status("n2").gpus] == [True, False, False, False]
    told = wait_for(
        lambda: "Hang: rank 1 on" in (text := cluster.output("slurmrecover", "explain", job, node="n3")) and text
    )
    assert re.search(r"(?s)straggler.*1755 of 1980 MHz, 50 °C.*n2  Xid 92.*n1  The loss of rank 0.*Hang: rank 1", told)
    assert cluster.field(job, "RestartCnt") == "0" and "start 1" not in cluster.read(f"{job}.out")
