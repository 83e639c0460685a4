"""Ranks that outlive an uncontained error and go on snapshotting, on nodes whose clocks differ."""

import re
import signal
import subprocess

import pytest
import safetensors.numpy
from cluster import JOBS, WALL_CLOCK, wait_for

pytestmark = pytest.mark.extended

# A container whose clock is behind its node's, which would make a tainted snapshot look old.
OWN_CLOCK = "unshare --time --monotonic=1 --fork --map-current-user"


@pytest.fixture
def skewed(make_cluster, tmp_path, monkeypatch):
    library = tmp_path / "wall_clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, WALL_CLOCK], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    return make_cluster(clock_skew=1000)


def start(cluster, persist, wrapper=""):
    address = "export MASTER_ADDR=n1 MASTER_PORT=20001; [ $SLURM_RESTART_COUNT ] && MASTER_ADDR=$SLURMD_NODENAME"
    script = f"{address}; PERSIST={persist} srun {wrapper} {cluster.python} -u {JOBS / 'outliving.py'}"
    job = cluster.submit(script, "--nodes=2", "--comment=recover=grace=20")
    cluster.wait_for_output(job, "rank 1 did step 6 ")
    return job


def outcome(cluster, job):
    """The step resumed after, the last clean one, and how many were computed from garbage."""
    wait_for(lambda: cluster.read(f"{job}.out").count(" begins step") == 2, 90)
    output = cluster.read(f"{job}.out")
    [(first, garbage)] = set(re.findall(r"begins step (\d+) with garbage (\d+)", output))
    done = {int(step): int(amount) for step, amount in re.findall(r"rank 0 did step (\d+) with garbage (\d+)", output)}
    assert garbage == "0"
    return int(first) - 1, max(step for step in done if not done[step]), max(done.values())


@pytest.mark.parametrize(("node", "persist"), [("n1", "1"), ("n2", "1h")])
def test_the_job_resumes_from_just_before_the_error(skewed, node, persist):
    job = start(skewed, persist)
    clocks = [skewed.wait_for_output(job, rf"rank {rank} did step 5 .* at (\d+) (\d+)").groups() for rank in (0, 1)]
    assert [round((int(two) - int(one)) / 10) for one, two in zip(*clocks, strict=True)] == [100, 6]

    skewed.break_gpu("uncontained-ecc", node=node, linger=2)
    (skewed.folder / "poison").touch()

    resumed, last_clean, tainted = outcome(skewed, job)
    assert last_clean - 2 <= resumed <= last_clean and tainted >= 4


@pytest.mark.parametrize(("persist", "wrapper"), [("1", OWN_CLOCK), ("1h", "")], ids=["writing", "in memory"])
@pytest.mark.slow
def test_a_daemon_that_is_late_still_leaves_a_clean_step_and_no_other(skewed, persist, wrapper):
    job = start(skewed, persist, wrapper)
    skewed.signal_daemon("n2", signal.SIGSTOP)

    skewed.break_gpu("uncontained-ecc", node="n2", linger=10)
    (skewed.folder / "poison").touch()
    skewed.wait_for_output(job, "with garbage 6 ")
    written = len(list(skewed.folder.glob("ckpt/*/*/rank-00001.receipt.json")))
    skewed.signal_daemon("n2", signal.SIGCONT)

    resumed, last_clean, _ = outcome(skewed, job)
    assert last_clean - 3 <= resumed <= last_clean
    assert (written >= 3 and "may have corrupted it" in skewed.read(f"{job}.out")) == (persist == "1")


@pytest.mark.slow
def test_a_peer_writes_no_copy_that_its_dead_nodes_daemon_has_not_vouched_for(cluster):
    job = start(cluster, "1h")
    cluster.signal_daemon("n2", signal.SIGSTOP)
    (cluster.folder / "poison").touch()
    cluster.wait_for_output(job, "rank 1 did step .* with garbage 4 ")

    cluster.power_off("n2")
    cluster.output("scancel", "--signal=KILL", "--full", job)
    cluster.output("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=off")

    wait_for(lambda: not cluster.processes("slurmrecover.keeper"))
    shards = list(cluster.folder.glob("ckpt/*/*/rank-00001.safetensors"))
    assert shards and not any(safetensors.numpy.load_file(each)["garbage"].any() for each in shards)
