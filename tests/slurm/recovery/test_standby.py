"""Warm restarts under `slurmrecover run`."""

import re
import sys
import time

import pytest
from cluster import JOBS, wait_for

LIBRARY = """
import os, time
IMPORTER = os.getpid()
with open("imports", "a") as log:
    print(IMPORTER, file=log)
while os.path.exists("hold") and b"slurmrecover-standby" in open("/proc/self/cmdline", "rb").read():
    time.sleep(0.05)
"""
# Under which Slurm refuses a step beside the running one, unless it asks for no memory of its own.
MEMORY_BY_THE_CPU = (
    "SelectTypeParameters=CR_CPU_Memory",
    "DefMemPerCPU=8000",
    "SchedulerParameters=batch_sched_delay=0",
)
PYTHON, TORCHRUN = f"{sys.executable} {JOBS}/warmed.py", f"{sys.prefix}/bin/torchrun {JOBS}/warmed.py --torch"


def submit(cluster, program, flags="--spares 1", folder="."):
    (libraries := cluster.folder / "site-packages").mkdir(exist_ok=True)
    (libraries / "slow_library.py").write_text(LIBRARY)
    script = f"cd {folder}; PYTHONPATH={libraries} slurmrecover run {flags} -- srun {program}"
    return cluster.submit(script, f"--nodes={2 + ('--spares' in flags)}", "--no-kill")


def launch(cluster, job, number):
    """Each rank's kind of start, and its node."""
    found = (cluster.wait_for_output(job, rf"launch {number} rank {rank} is (\w+) on (\w+)") for rank in (0, 1))
    return tuple(zip(*(each.groups() for each in found), strict=True))


def wait_for_standbys(cluster, job):
    wait_for(lambda: "ready on n[1-3]." in cluster.read(f"{job}.out").rpartition("restarting the job step")[2], 120)


def weights(cluster, job):
    cluster.wait_for_state(job, "COMPLETED")
    return sorted(re.findall(r"rank \d weights \w+", cluster.read(f"{job}.out")))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "program",
    [
        pytest.param(PYTHON, id="numpy", marks=pytest.mark.extended),
        pytest.param(f"{PYTHON} --torch", id="ddp", marks=pytest.mark.slow),
        pytest.param(TORCHRUN, id="torchrun", marks=pytest.mark.slow),
    ],
)
def test_five_faults_in_a_row_end_bit_identical_though_one_finds_the_standby_warming(make_cluster, program):
    cluster = make_cluster(slurm_conf=MEMORY_BY_THE_CPU, repair={"probation": 0}, budgets={"resets": 100})
    (cluster.folder / "hold").touch()
    job = submit(cluster, f"--export=PYTHONPATH,PATH --label {program}")
    kinds, nodes = launch(cluster, job, 0)
    assert kinds == ("cold", "cold")

    standbys = []
    for fault in range(1, 6):
        if fault == 1:
            wait_for(lambda: len(cluster.processes("slurmrecover-standby")) >= 3)
        else:
            wait_for_standbys(cluster, job)
            standbys.append(cluster.read("imports"))
        cluster.break_gpu("contained-ecc", node=nodes[fault % 2])
        if fault == 1:
            cluster.wait_for_output(job, r"the tasks on \S+ start cold: the standby is still importing")
            (cluster.folder / "hold").unlink()
        kinds, nodes = launch(cluster, job, fault)
        assert set(kinds) == {"cold" if fault == 1 else "warm"}
    assert len(set(standbys)) == 1  # none has had to import again

    (cluster.folder / "hurry").touch()
    ended = weights(cluster, job)
    wait_for(lambda: not cluster.processes("slurmrecover-standby") and not cluster.processes("slurmrecover-proxy"))
    (cluster.folder / "again").mkdir()
    (cluster.folder / "again/hurry").touch()
    assert len(ended) == 2 and ended == weights(cluster, submit(cluster, program, "--no-standby", "again"))


@pytest.mark.slow
def test_an_upgrade_between_two_warm_restarts_is_seen_and_the_next_restart_is_warm_again(make_cluster):
    cluster = make_cluster(repair={"probation": 0})
    job = submit(cluster, PYTHON)
    nodes = launch(cluster, job, 0)[1]

    for fault, expected in enumerate(("warm", "cold", "warm"), 1):
        wait_for_standbys(cluster, job)
        if expected == "cold":
            (cluster.folder / "site-packages/slow_library.py").write_text(f"{LIBRARY}VERSION = 2")
        cluster.break_gpu("contained-ecc", node=nodes[1])
        kinds, nodes = launch(cluster, job, fault)
        assert set(kinds) == {expected}


@pytest.mark.slow
def test_warm_ranks_outlive_the_node_that_they_have_left(make_cluster):
    """Its standby was in their step, whose srun then loses a connection."""
    cluster = make_cluster()
    job = submit(cluster, PYTHON)
    wait_for_standbys(cluster, job)

    cluster.freeze("n2")
    cluster.break_gpu("contained-only")
    assert launch(cluster, job, 1) == (("warm", "warm"), ("n1", "n3"))
    cluster.wait_for_output(job, r"node n2, a spare, does not answer")
    cluster.wait_for_output(job, r"(?s)restarting the job step.*a standby is ready")
    cluster.power_off("n2")
    launched = len(cluster.read(f"{job}.out"))
    time.sleep(5)  # in which srun would end them
    assert "error" not in cluster.read(f"{job}.out")[launched:]

    (cluster.folder / "hurry").touch()
    cluster.wait_for_output(job, r"(?s)weights.*weights")
    assert cluster.read(f"{job}.out").count("restarting the job step") == 1
