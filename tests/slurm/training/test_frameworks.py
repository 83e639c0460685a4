"""What users of torchrun, DataLoader and signal handlers have lost work to, with real PyTorch."""

import fcntl
import re
import signal
import time

import pytest
from cluster import JOBS, wait_for

pytestmark = pytest.mark.extended


class StalledFile:
    """A lease on a file that a keeper is going to write, which holds up its open() until this is closed.

    The daemon passes no LD_PRELOAD to a keeper. The kernel ends such a wait by itself after 45 s.
    """

    def __init__(self, cluster, step, name):
        self.folder = cluster.folder / f"ckpt/attempt-0001/step-{step:09d}"
        self.folder.mkdir(exist_ok=True)
        (path := self.folder / f".{name}.partial").write_bytes(b"half")
        self._file = path.open("rb")
        fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end the tests
        fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)

    def has_writer(self):
        return fcntl.fcntl(self._file, fcntl.F_GETLEASE) == fcntl.F_UNLCK

    def close(self):
        self._file.close()


def pause_before(cluster, step):
    for earlier in cluster.folder.glob("pause-*"):
        earlier.unlink()
    (cluster.folder / f"pause-{step}").touch()


def first_step(cluster, job, run):
    """Checks that the run begins with the very weights that the run before had at that step."""
    step, weights = cluster.wait_for_output(job, rf"run {run} begins step (\d+) with (\w+)\n").groups()
    assert run == 0 or f"run {run - 1} begins step {step} with {weights}" in cluster.read(f"{job}.out")
    return int(step)


def lose_node(cluster, job, node, pause=None):
    cluster.power_off(node)
    if pause:
        pause_before(cluster, pause)
    cluster.output("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=dead")
    cluster.wait_for_state(job, "PENDING")
    cluster.output("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would wait two minutes


@pytest.mark.slow
def test_a_flush_of_a_minute_outlasts_torchrun_and_is_resumed_from(make_cluster):
    """Field report 14."""
    cluster = make_cluster(nodes=2)
    pause_before(cluster, 3)
    torchrun = f"{cluster.python} -m torch.distributed.run --standalone --nproc-per-node=2"
    job = cluster.submit(f"srun {torchrun} {JOBS / 'trainer.py'}", gpus=2)
    cluster.wait_for_output(job, "begins step 3 ")
    names = ("rank-00000.safetensors", "rank-00001.safetensors", "rank-00001.receipt.json")
    slow_files = [StalledFile(cluster, 2, name) for name in names]

    cluster.break_gpu("contained-ecc")

    for file in slow_files:
        wait_for(file.has_writer)
        time.sleep(20)  # how slow the disk is
        assert not cluster.processes(str(JOBS / "trainer.py"))
        assert not (file.folder / names[-1]).exists()
        file.close()
    assert first_step(cluster, job, 1) == 3
    assert "from memory" not in cluster.read(f"{job}.out")
    assert "not flushed" not in cluster.output("slurmrecover", "explain", job)


@pytest.mark.slow
def test_ranks_signalled_in_mid_backward_stop_at_one_step_and_a_hung_save_is_given_up(cluster):
    """Field report 16."""
    job = cluster.submit_python("hung_save.py", options=["--comment=recover=signal=USR1,grace=8"])
    wait_for(lambda: cluster.read(f"{job}.out").count("is in mid-backward") == 2, 90)

    cluster.break_gpu("gsp-timeout", node="n2")

    cluster.wait_for_state(job, "COMPLETED")
    assert sorted(re.findall(r"rank (\d) saves step (\d+)", cluster.read(f"{job}.out"))) == [("0", "3"), ("1", "3")]
    assert cluster.field(job, "RestartCnt") == "1"
    assert "not flushed" in cluster.output("slurmrecover", "explain", job)


@pytest.mark.parametrize(("told_by", "asked"), [("signal", "signal=USR1,grace=600"), ("notice", "grace=600")])
def test_loader_workers_live_through_the_request_to_stop(make_cluster, told_by, asked):
    """Field report 17. A job that asks for no signal has no handler, so any signal would kill its workers."""
    cluster = make_cluster(nodes=2)
    job = cluster.submit_python("loader.py", told_by, nodes=1, options=[f"--comment=recover={asked}"])
    cluster.wait_for_output(job, "waiting")

    cluster.break_gpu("gsp-timeout")

    assert cluster.wait_for_output(job, r"restored (\d+) batches")[1] == "20"


@pytest.mark.slow
def test_a_kill_in_mid_write_leaves_the_last_complete_checkpoint_to_resume_from(cluster):
    """Field report 17."""
    pause_before(cluster, 9)
    job = cluster.submit_python("trainer.py")
    cluster.wait_for_output(job, "begins step 9 ")
    shard = StalledFile(cluster, 9, "rank-00001.safetensors")
    pause_before(cluster, 12)
    wait_for(lambda: shard.has_writer() and (shard.folder / "rank-00000.safetensors").exists())

    lose_node(cluster, job, "n2")

    shard.close()
    assert first_step(cluster, job, 1) == 9  # n1 has flushed step 8, with its copy of rank 1's snapshot
    assert "step 9 is skipped: rank 1 did not finish writing it" in cluster.read(f"{job}.out")


@pytest.mark.slow
def test_one_script_starts_fresh_and_resumes_with_a_flush_and_without(cluster):
    """Field report 18."""
    pause_before(cluster, 7)
    job = cluster.submit_python("trainer.py", nodes=1)
    cluster.wait_for_output(job, "begins step 7 ")
    assert first_step(cluster, job, 0) == 0

    lose_node(cluster, job, "n1", pause=8)

    assert first_step(cluster, job, 1) == 5
    cluster.wait_for_output(job, "run 1 begins step 8 ")

    cluster.break_gpu("contained-ecc", node=cluster.field(job, "NodeList"))

    assert first_step(cluster, job, 2) == 8
    (cluster.folder / "pause-8").unlink()
    cluster.wait_for_state(job, "COMPLETED")
