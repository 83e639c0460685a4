"""What every Slurm backend must do. Runs inside a sandbox, and takes its facts from scontrol."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from slurmrecover.config import schema
from slurmrecover.core.model.slurm import TOP_PRIORITY, Forecast
from slurmrecover.slurm import backends
from slurmrecover.slurm.errors import PAUSE, SlurmError, SlurmUnavailableError

WORDS = "a \"b\" 'c' JobId=9 State=DOWN, é;$(x)"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def field(job, name):
    return run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:0")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def submit(*options, script="srun sh -c 'touch $SLURM_JOB_ID.began; exec sleep 1000'"):
    return run("sbatch", "--parsable", "--requeue", "--output=%j.out", *options, "--wrap", script)


async def started(slurm, *options, **how):
    job = submit(*options, **how)
    until(lambda: Path(f"{job}.began").exists())  # a step that is killed as it starts takes a minute to end
    return await slurm.job(job)


async def raised(call):
    try:
        await call
    except SlurmError as error:
        return error
    raise AssertionError("it was accepted")


async def a_node_is_drained_set_down_and_resumed(slurm):
    well = await slurm.node("n2")
    assert (well.out_of_service, well.partitions, well.rebooting) == (False, ("gpu",), False)
    assert abs(await slurm.slurmd_start("n2") - time.time()) < 600

    await slurm.drain("n2", reason := "slurmrecover: Xid 48 on GPU 0 (0000:27:00); it's bad")
    assert run("sinfo", "--noheader", "--nodes=n2", "--format=%T %E") == f"drained {reason}"
    assert (await slurm.node("n2")).reason == reason and (await slurm.node("n2")).ours
    assert {(*each.names, each.has_gpus, each.out_of_service) for each in await slurm.nodes()} == {
        ("n1", True, False),
        ("n2", True, True),
    }
    await slurm.set_down("n2", "gone")
    assert "DOWN" in run("scontrol", "show", "node", "n2")
    await slurm.resume("n2")
    assert not (await slurm.node("n2")).out_of_service
    assert "set slurm.node" in str(await raised(slurm.node("nowhere")))


async def a_running_job_is_described_and_its_words_stay_text(slurm):
    job = await started(slurm, "--gres=gpu:2", "-w", "n1", "--nice=7", f"--job-name={WORDS}", f"--comment={WORDS}")
    assert (job.name, job.comment, job.state, job.uid, job.nice) == (WORDS, WORDS, "RUNNING", os.getuid(), 7)
    assert (job.target, job.restarts, job.node_list, job.partition) == (str(job.id), 0, "n1", "gpu")
    assert (job.node_count, job.batch_host) == (1, "n1")
    assert (job.requeueable, job.batch, job.step_failed, job.reservation, job.reason) == (True, True, False, "", "None")
    assert (job.priority, job.started_wall) == (int(field(job.id, "PriorityLong")), int(float(job.started_wall)))
    [listed] = await slurm.jobs_on("n1")
    assert replace(listed, output_paths=job.output_paths) == job and await slurm.jobs_on("n2") == []
    assert await slurm.placement(job, "n1") == (("n1",), {0, 1}) and await slurm.state_of(job) == job
    demands = (await slurm.allocation(job, ("n1",), frozenset({0, 1}))).demands
    assert await slurm.forecast("gpu", "", demands, "", ["n1"], 0) == Forecast(("n2",), is_on_time=True)
    assert await slurm.forecast("gpu", "", demands, "", ["n1", "n2"], 0) is None
    whole = replace(demands, options=("--gres=gpu:4",))
    assert await slurm.forecast("gpu", "", whole, "", ["n2"], 0) == Forecast(("n1",), is_on_time=False)
    assert await slurm.steps(job) == (f"{job.id}.0",)
    assert (await slurm.output_files(job)).paths == (f"{os.getcwd()}/{job.id}.out",)
    assert [(await slurm.node(name)).gpus_in_use for name in ("n1", "n2")] == [2, 0]
    assert await slurm.job(999999) is None
    assert await slurm.local_pids(job, "n1") and await slurm.local_pids(replace(job, id=999999), "n1") == []

    await slurm.set_admin_comment(job, WORDS)
    assert field(job.id, "admin_comment") == (await slurm.job(job.id)).admin_comment == WORDS
    await slurm.tell(job, "a word for the job")
    until(lambda: "a word for the job" in Path(f"{job.id}.out").read_text())


async def a_requeued_job_is_boosted_placed_and_restored(slurm):
    job = await started(slurm, "--nice=7")
    await slurm.kill_steps(await slurm.steps(job))
    until(lambda: field(job.id, "State") == "FAILED")
    assert (await slurm.job(job.id)).step_failed
    await slurm.requeue(job, only_if_running=False)
    until(lambda: field(job.id, "State") == "PENDING")
    await slurm.requeue(job, only_if_running=False)
    await slurm.set_excluded(job, ["n1", "n2"][:1])
    assert await slurm.excluded(job) == ["n1"]
    await slurm.set_excluded(job, [])
    assert await slurm.excluded(job) == []

    time.sleep(1.1)
    await slurm.make_eligible(job, [job.node_list], boost=True, admin_comment=WORDS)
    until(lambda: field(job.id, "State") == "RUNNING")
    again = await slurm.job(job.id)
    assert (again.restarts, again.priority, again.admin_comment) == (1, TOP_PRIORITY, WORDS)
    assert again.node_list != job.node_list
    await slurm.restore_priority(again, 7)
    assert 0 < (await slurm.job(job.id)).priority < TOP_PRIORITY and field(job.id, "Nice") == "7"


async def a_cancelled_job_stays_cancelled_and_a_held_one_is_its_owners_to_release(slurm):
    job = await started(slurm)
    run("scancel", str(job.id))
    await slurm.requeue(job, only_if_running=True)
    until(lambda: field(job.id, "State") == "CANCELLED")
    await slurm.set_admin_comment(job, "too late")

    waiting = await slurm.job(submit("--begin=now+1hour"))
    await slurm.hold(waiting)
    assert (field(waiting.id, "Reason"), (await slurm.job(waiting.id)).priority) == ("JobHeldUser", 0)


async def an_arrays_last_task_is_requeued_alone(slurm):
    array = submit("--array=0-1")
    until(lambda: field(array, "State").split() == ["RUNNING"] * 2)
    until(lambda: Path(f"{array}.began").exists() and Path(f"{int(array) + 1}.began").exists())
    last = await slurm.job(int(array))
    assert last.target == f"{array}_1" and last == await slurm.job(f"{array}_1")

    await slurm.set_admin_comment(last, "mine")
    await slurm.requeue(last, only_if_running=False)
    assert [field(f"{array}_{task}", "RestartCnt") for task in (0, 1)] == ["0", "1"]
    assert (await slurm.job(f"{array}_0")).admin_comment == ""


async def a_signal_is_sent_once_for_a_receipt(slurm):
    script = (
        "srun bash -c 'trap \"echo got\" USR1; echo up; touch $SLURM_JOB_ID.began; while :; do sleep 1000 & wait; done'"
    )
    job = await started(slurm, script=script)
    until(lambda: "up" in Path(f"{job.id}.out").read_text())
    for _ in range(2):
        await slurm.signal(job, "USR1", False, Path("receipts/one").absolute())
        time.sleep(0.5)
    until(lambda: "got" in Path(f"{job.id}.out").read_text())
    assert Path(f"{job.id}.out").read_text().count("got") == 1


async def one_of_many_wins_a_reservation(slurm):
    def end():
        return re.search(r"EndTime=(\S+)", run("scontrol", "show", "reservation", "lock"))[1]

    await started(slurm, "--exclusive")
    assert sorted(await asyncio.gather(*(slurm.reserve("lock", ("n1", "n2"), 2) for _ in range(4)))) == [0, 0, 0, 1]
    assert await slurm.reserve("other", ("n1",), 2)
    await slurm.pause_cluster()
    listed = await slurm.reservations()
    assert {name: each.node_list for name, each in listed.items()} == {"lock": "n[1-2]", "other": "n1", PAUSE: "n[1-2]"}
    assert listed["lock"].ends_wall - listed["lock"].starts_wall == 120 and "OVERLAP" in listed["lock"].flags
    before = end()
    await slurm.extend_reservation("lock", 10)
    assert end() > before
    assert {"IGNORE_JOBS", "OVERLAP"} <= set(re.findall(r"\w+", run("scontrol", "show", "reservation", "lock")))
    for name in ("lock", "lock", "other", PAUSE):
        await slurm.delete_reservation(name)
    await slurm.extend_reservation("lock", 10)
    assert await slurm.reservations() == {}


async def a_frozen_controller_stalls_only_its_caller(slurm):
    controller = int(Path("/run/sandbox/state/slurmctld.pid").read_text())
    os.kill(controller, signal.SIGSTOP)
    try:
        call, turns = asyncio.create_task(raised(slurm.node("n1"))), 0
        while not call.done():
            turns += await asyncio.sleep(0.01, 1)
    finally:
        os.kill(controller, signal.SIGCONT)
    assert isinstance(call.result(), SlurmUnavailableError) and turns > 20
    assert not (await slurm.node("n1")).out_of_service


CASES = [
    a_running_job_is_described_and_its_words_stay_text,
    a_requeued_job_is_boosted_placed_and_restored,
    a_cancelled_job_stays_cancelled_and_a_held_one_is_its_owners_to_release,
    an_arrays_last_task_is_requeued_alone,
    a_signal_is_sent_once_for_a_receipt,
    one_of_many_wins_a_reservation,
    a_frozen_controller_stalls_only_its_caller,
    a_node_is_drained_set_down_and_resumed,
]


async def main(backend, case):
    try:
        async with backends.connected(schema.Slurm(backend=backend, timeout=4)) as slurm:
            await globals()[case](slurm)
    finally:
        run("scancel", "--partition=gpu")
        until(lambda: not run("squeue", "--noheader"))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
