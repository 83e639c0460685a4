"""What else happens in the middle of a recovery. The daemon is held at a command, so each race has one order."""

import os
import re
import signal
import time

import pytest
from cluster import JOBS, SLEEPER, wait_for
from intercept import Interceptor

from slurmrecover.core.model.job_history import read_history
from slurmrecover.protocol import daemon as wire

pytestmark = pytest.mark.extended

TOP_PRIORITY = "4294967293"
OUTLIVES_ITS_STEP = f"{SLEEPER}; sleep 1000"
# A signal to a step that does not answer takes Slurm's MessageTimeout.
IMPATIENT = ["SchedulerParameters=batch_sched_delay=0", "MessageTimeout=4"]


def set_node(cluster, node, *settings):
    cluster.output("scontrol", "update", f"NodeName={node}", *settings)


def node_state(cluster, node="n1"):
    return re.search(r"State=(\S+)", cluster.output("scontrol", "show", "node", node))[1]


def signal_step_daemons(cluster, job, name):
    """A stopped slurmstepd cannot end its step, so the job hangs as it does on a process that cannot be killed."""
    listing = f"grep -la '^slurmstepd: .{job}[.]' /proc/[0-9]*/cmdline | cut -d/ -f3"
    cluster.output("sh", "-c", f"kill -{name} $({listing})")


def wait_until_it_misses_the_controller(cluster):
    wait_for(lambda: "Waiting for Slurm's controller" in cluster.read("log/slurmrecover-n1.out"))


def wait_until_drained(cluster, node="n1"):
    """The drain runs beside the recovery. A node that is lost in the middle of it holds the cluster's lock."""
    cluster.wait_for_event("node.drained", node)


def assert_recovered_once(cluster, job):
    # A new controller may not have heard from the spare by the end of the repair.
    assert cluster.wait_for_run(job, 1) == ["n1" if cluster.events_of("job.own-nodes") else "n2"]
    cluster.wait_until_settled()
    assert (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("RUNNING", "1")
    assert (cluster.resets(), cluster.drain_reason()) == ([1, 0, 0, 0], "")
    cluster.assert_nothing_left_behind()


def test_a_cancel_during_the_flush_sticks(make_cluster):
    cluster = make_cluster(nodes=2)
    job = cluster.submit(f"srun {cluster.python} -u {JOBS / 'large.py'}")
    cluster.wait_for_output(job, "waiting")
    # The flush waits until this pipe is read.
    (pipe := cluster.folder / "ckpt/attempt-0001/step-000000002/.rank-00000.safetensors.partial").parent.mkdir()
    os.mkfifo(pipe)
    cluster.break_gpu("contained-ecc")
    cluster.wait_for_event("job.requeued")
    assert cluster.field(job, "State") == "COMPLETING"

    cluster.output("scancel", job)

    pipe.read_bytes()
    cluster.wait_until_settled()
    assert cluster.field(job, "State") == "CANCELLED"
    assert "restored" not in cluster.read(f"{job}.out")
    assert (cluster.resets(), cluster.drain_reason()) == ([1, 0, 0, 0], "")
    cluster.assert_nothing_left_behind()


def test_a_second_fault_on_the_new_node_before_the_first_recovery_has_tidied_up(cluster):
    daemons = Interceptor(cluster)
    job = cluster.start("--nice=50", "--comment=recover=5")
    daemons.stall("before", "priority restore")
    cluster.break_gpu("contained-ecc", node="n1")

    with daemons.stalled():
        assert cluster.wait_for_run(job, 1) == ["n2"]
        assert cluster.field(job, "PriorityLong") == TOP_PRIORITY
        cluster.break_gpu("contained-ecc", node="n2")
        assert cluster.wait_for_run(job, 2) != ["n2"]
        cluster.wait_until_settled("n2")

    cluster.wait_until_settled("n1")
    assert [cluster.field(job, name) for name in ("State", "RestartCnt", "Nice")] == ["RUNNING", "2", "50"]
    assert [(cluster.resets(node), cluster.drain_reason(node)) for node in ("n1", "n2")] == [([1, 0, 0, 0], "")] * 2
    told = cluster.output("slurmrecover", "explain", job, node="n3")
    assert re.findall(r"Run (\d), .* on node (\w+) failed", told) == [("1", "n1"), ("2", "n2")]
    assert told.count(f"Result:  Job {job} restarted") == 2
    cluster.assert_nothing_left_behind()


def can_be_set_down_safely(cluster):
    return cluster.output("scontrol", "--version").split()[-1] >= "24.11"


def test_a_job_that_hangs_in_completing_is_never_lost_and_nothing_is_reset_under_it(make_cluster):
    cluster = make_cluster(nodes=2, slurm_conf=IMPATIENT, jobs={"stuck_timeout": 1})
    job = cluster.start()
    signal_step_daemons(cluster, job, "STOP")

    cluster.break_gpu("contained-ecc", linger=1000)

    if can_be_set_down_safely(cluster):
        cluster.wait_for_event("job.freed")
        assert cluster.wait_for_run(job, 1) == ["n2"]
        cluster.wait_until_settled()
        assert "DOWN" in node_state(cluster)
        assert re.match(r"slurmrecover: Xid 48 .*not end", cluster.drain_reason())
        assert (cluster.field(job, "State"), cluster.resets()) == ("RUNNING", [0, 0, 0, 0])
        cluster.assert_nothing_left_behind()
    else:
        cluster.wait_for_event("job.not-freed", saying="older than 24.11")
        assert_waits_without_a_fence_and_then_recovers(cluster, job)


def test_a_node_that_hangs_in_completing_is_not_set_down_under_another_job(make_cluster):
    cluster = make_cluster(nodes=2, slurm_conf=IMPATIENT, jobs={"stuck_timeout": 1})
    job, neighbour = cluster.start(), cluster.start("--nodelist=n1")
    signal_step_daemons(cluster, job, "STOP")

    cluster.break_gpu("contained-ecc", linger=1000)

    cluster.wait_for_event("job.not-freed", saying="other jobs")
    assert_waits_without_a_fence_and_then_recovers(cluster, job)
    assert (cluster.field(neighbour, "State"), cluster.field(neighbour, "RestartCnt")) == ("RUNNING", "0")


def assert_waits_without_a_fence_and_then_recovers(cluster, job):
    assert cluster.wait_for_event("alert.processes-stuck").kind == "alert"
    assert "DOWN" not in node_state(cluster)
    assert (cluster.field(job, "State"), cluster.resets()) == ("COMPLETING", [0, 0, 0, 0])
    cluster.assert_nothing_left_behind()
    signal_step_daemons(cluster, job, "CONT")
    assert_recovered_once(cluster, job)


@pytest.mark.parametrize("may_reboot", [False, True])
def test_after_kill_task_failed_the_drain_is_still_ours_and_nothing_is_reset_under_the_process(
    make_cluster, may_reboot
):
    cluster = make_cluster(nodes=2, actions={"reboot": may_reboot})
    daemons = Interceptor(cluster)
    job = cluster.start()
    device = f"/run/hardware/dev/nvidia{cluster.gpus('n1')[0].minor}"
    cluster.output("sh", "-c", f"sleep 999 < {device} > /dev/null 2>&1 &")
    daemons.stall("before", "guard")
    cluster.break_gpu("contained-ecc")

    with daemons.stalled():  # what slurmstepd does when it gives up on a process
        set_node(cluster, "n1", "State=DRAIN", "Reason=Kill task failed")

    assert cluster.wait_for_run(job, 1) == ["n2"]
    if may_reboot:
        cluster.wait_for_event("node.resumed")
    cluster.wait_until_settled()
    assert (daemons.count("reset"), cluster.reboots("n1")) == (0, may_reboot)
    assert cluster.processes("999") == ["999"] * (not may_reboot)
    assert re.fullmatch("" if may_reboot else "slurmrecover: .*held by sleep.*reboot the node", cluster.drain_reason())
    cluster.assert_nothing_left_behind()


def test_a_node_that_dies_in_mid_recovery_tidies_up_when_it_is_back(make_cluster):
    cluster = make_cluster(nodes=2)
    daemons = Interceptor(cluster)
    job = cluster.start()
    # 24.11 can overlook a reboot that takes a second, and then misses only a job that is 20 s old.
    # 22.05 would set the node down while such a job is COMPLETING, and so fail its next start.
    time.sleep(0 if " 22.05" in cluster.output("sinfo", "--version") else 22)
    daemons.stall("before", "step kill")
    cluster.break_gpu("contained-ecc", linger=1000)

    with daemons.stalled():
        wait_until_drained(cluster)
        cluster.power_off("n1")

    # Should it never come back, its fence ends by itself.
    assert "Duration=00:02:00" in cluster.output("scontrol", "show", "reservation", f"slurmrecover-{job}-0")
    cluster.reboot("n1")
    cluster.wait_until_settled()
    cluster.wait_for_state(job, "PENDING")
    cluster.assert_nothing_left_behind()
    cluster.output("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would wait two minutes
    cluster.wait_for_run(job, 1)
    assert (cluster.field(job, "RestartCnt"), cluster.drain_reason()) == ("1", "")
    assert "on node n1 failed" in cluster.output("slurmrecover", "explain", job, node="n2")


@pytest.mark.parametrize(("action", "reservation"), [("drain", "drain-lock"), ("guard", "repair-n1")])
def test_a_node_that_dies_in_mid_drain_or_mid_reset_deletes_its_reservations_when_it_is_back(
    make_cluster, action, reservation
):
    cluster = make_cluster(nodes=1)
    daemons = Interceptor(cluster)
    daemons.stall("after", action)
    cluster.break_gpu("contained-ecc")
    with daemons.stalled():
        cluster.power_off("n1")
    assert f"slurmrecover-{reservation} " in cluster.output("scontrol", "show", "reservations")

    cluster.reboot("n1")

    cluster.wait_for_event("node.resumed")
    cluster.assert_nothing_left_behind()


def test_a_node_that_dies_in_mid_drain_is_not_resumed_before_its_slurmd_is_back(make_cluster):
    cluster = make_cluster(nodes=1)
    daemons = Interceptor(cluster)
    time.sleep(3)  # so that slurmd's start cannot pass for one after the fault
    daemons.stall("after", "drain")
    cluster.break_gpu("contained-ecc")
    with daemons.stalled():
        cluster.power_off("n1")
    slurmd = cluster.folder / "bin/slurmd"
    slurmd.rename(real := slurmd.with_name("slurmd.real"))
    slurmd.write_text(f'#!/bin/bash\nsleep 4\ntouch {cluster.folder}/slurmd-is-back\nexec -a slurmd {real} "$@"\n')
    slurmd.chmod(0o755)

    cluster.reboot("n1")

    cluster.wait_for_event("node.resumed")
    assert (cluster.folder / "slurmd-is-back").exists()
    assert (cluster.drain_reason(), daemons.count("resume")) == ("", 1)


@pytest.mark.parametrize("linger", [0, 1000], ids=["the job dies", "the job lives"])
def test_a_fault_while_the_controller_is_down_is_recovered_when_it_is_back(make_cluster, linger):
    cluster = make_cluster(nodes=2, slurm={"timeout": 2})
    job = cluster.start()
    cluster.stop_controller()

    cluster.break_gpu("contained-ecc", linger=linger)

    wait_until_it_misses_the_controller(cluster)
    assert cluster.resets() == [0, 0, 0, 0]
    cluster.start_controller()
    assert_recovered_once(cluster, job)


def test_a_recovery_outlasts_a_restart_of_the_controller(make_cluster):
    cluster = make_cluster(nodes=2, slurm={"timeout": 3})
    daemons = Interceptor(cluster)
    job = cluster.start(script=OUTLIVES_ITS_STEP)
    daemons.stall("after", "requeue")
    cluster.break_gpu("contained-ecc")

    with daemons.stalled():
        cluster.stop_controller()
    wait_until_it_misses_the_controller(cluster)
    cluster.start_controller()

    assert_recovered_once(cluster, job)


@pytest.mark.parametrize("then", ["nothing", "a new fault", "a new daemon"])
def test_a_resume_that_the_controller_forgets_is_repeated(make_cluster, then):
    cluster = make_cluster(nodes=1)
    daemons, saved = Interceptor(cluster), cluster.folder / "state/node_state"
    daemons.stall("before", "guard")
    cluster.break_gpu("contained-ecc")
    with daemons.stalled():
        cluster.stop_controller()
        drained = saved.read_bytes()
        cluster.start_controller()
    wait_for(lambda: not cluster.drain_reason("n1"))

    cluster.stop_controller(kills=True)
    saved.write_bytes(drained)
    if then == "a new daemon":
        cluster.signal_daemon("n1", signal.SIGKILL)
    cluster.start_controller()
    if then == "a new fault":
        cluster.break_gpu("contained-ecc", gpu=1)
        wait_for(lambda: cluster.resets() == [1, 1, 0, 0])

    assert b"slurmrecover: Xid" in drained
    wait_for(lambda: not cluster.drain_reason("n1") and not cluster.status().incidents)
    assert not cluster.events_of("node.resume-failed")


@pytest.mark.parametrize("after", ["requeue", "make-eligible"])
def test_a_requeue_that_the_controller_forgets_is_repeated(make_cluster, after):
    cluster = make_cluster(nodes=2)
    job, daemons = cluster.start(), Interceptor(cluster)
    cluster.stop_controller()
    saved = {path: path.read_bytes() for path in (cluster.folder / f"state/{each}_state" for each in ("job", "resv"))}
    cluster.start_controller()
    daemons.stall("after", after)
    cluster.break_gpu("contained-ecc", linger=1000)

    with daemons.stalled():
        cluster.stop_controller(kills=True)
        for path, content in saved.items():
            path.write_bytes(content)
        cluster.start_controller()

    cluster.wait_for_run(job, 1)
    cluster.wait_until_settled()
    assert (daemons.count("requeue"), cluster.resets()) == (2, [1, 0, 0, 0])
    assert (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("RUNNING", "1")
    cluster.assert_nothing_left_behind()


def test_a_drain_that_the_controller_forgets_is_repeated(make_cluster):
    cluster = make_cluster(nodes=1)
    cluster.stop_controller()
    idle = (saved := cluster.folder / "state/node_state").read_bytes()
    cluster.start_controller()
    cluster.break_gpu("remap-failure")
    cluster.wait_until_settled()
    reason = cluster.drain_reason()

    cluster.stop_controller(kills=True)
    saved.write_bytes(idle)
    cluster.start_controller()

    assert wait_for(cluster.drain_reason) == reason
    assert cluster.phases() == ["kept-out"] and not cluster.events_of("alert.resumed-unrepaired")


@pytest.mark.slow
@pytest.mark.parametrize("has_new_fault", [False, True])
def test_a_rebooted_node_returns_again_if_the_controller_forgets_that_it_has(make_cluster, has_new_fault):
    cluster = make_cluster(nodes=1, actions={"return_rebooted": True})
    daemons, saved = Interceptor(cluster), cluster.folder / "state/node_state"
    daemons.stall("before", "drain")
    cluster.reboot("n1")
    with daemons.stalled():
        cluster.stop_controller()
        down = saved.read_bytes()
        cluster.start_controller()
    cluster.wait_for_event("node.resumed")

    cluster.stop_controller(kills=True)
    saved.write_bytes(down)
    cluster.start_controller()

    assert cluster.drain_reason() == "Node unexpectedly rebooted"
    if has_new_fault:
        cluster.break_gpu("contained-ecc")
        cluster.wait_for_event("node.resumed", times=2)
        assert cluster.resets() == [1, 0, 0, 0]
    wait_for(lambda: not cluster.drain_reason())


def test_a_resume_that_is_refused_and_forgotten_before_the_next_look_is_repeated(make_cluster):
    """A controller that has not heard from the node refuses the resume, though it lifts the drain."""
    cluster = make_cluster(nodes=1)
    daemons, saved = Interceptor(cluster), cluster.folder / "state/node_state"
    daemons.stall("before", "resume")
    cluster.break_gpu("contained-ecc")
    with daemons.stalled():
        cluster.output("sh", "-c", "kill -STOP $(cat /run/sandbox/nodes/n1/slurmd.pid)")
        cluster.stop_controller()
        drained = saved.read_bytes()
        cluster.start_controller()
        daemons.stall("after", "resume")

    with daemons.stalled():
        assert (daemons.count("resume"), cluster.drain_reason()) == (0, "")
        cluster.stop_controller(kills=True)
        saved.write_bytes(drained)
        cluster.start_controller()
        assert cluster.drain_reason().startswith("slurmrecover: Xid")

    cluster.wait_until_settled()
    assert not cluster.events_of("node.resume-failed")
    assert (cluster.drain_reason(), cluster.status().incidents) == ("", [])


def test_a_resume_that_is_always_refused_is_reported(make_cluster):
    cluster = make_cluster(nodes=1)
    daemons = Interceptor(cluster)
    daemons.refuse("resume", "slurm_update error: Invalid user id")

    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_event("node.resume-failed").text.endswith("Invalid user id.")
    assert cluster.drain_reason().startswith("slurmrecover: Xid")
    assert cluster.phases() == ["withheld"]


def test_after_an_admins_resume_nothing_is_reset_under_the_next_job(make_cluster):
    cluster = make_cluster(nodes=1)
    daemons = Interceptor(cluster)
    daemons.stall("before", "guard")
    cluster.break_gpu("contained-ecc")

    with daemons.stalled():
        time.sleep(3)  # a job that starts right after the drain is taken to have slipped in, and is turned away
        set_node(cluster, "n1", "State=RESUME")
        job = cluster.start(gpus=4)

    cluster.wait_for_event("alert.resumed-unrepaired")
    cluster.wait_until_settled()
    assert (daemons.count("reset"), cluster.resets(), cluster.drain_reason()) == (0, [0, 0, 0, 0], "")
    assert (cluster.field(job, "State"), cluster.field(job, "RestartCnt")) == ("RUNNING", "0")
    cluster.assert_nothing_left_behind()


def test_after_an_admins_resume_during_the_reset_the_next_job_waits_for_its_end(make_cluster):
    cluster = make_cluster(nodes=1, slurm_conf=["SchedulerParameters=batch_sched_delay=0,sched_interval=1"])
    daemons = Interceptor(cluster)
    daemons.stall("before", "reset")
    cluster.break_gpu("contained-ecc")

    with daemons.stalled():
        set_node(cluster, "n1", "State=RESUME")
        wait_for(lambda: not re.search(r"DRAIN|NOT_RESPONDING|\*", node_state(cluster)))
        job = cluster.submit(SLEEPER, gpus=4)
        wait_for(lambda: cluster.field(job, "Reason") != "None" or cluster.nodes_of_run(job, 0))
        assert cluster.field(job, "State") == "PENDING"
        cluster.output("scontrol", "hold", job)  # or it might start before the verification, and be turned away

    cluster.wait_until_settled()
    cluster.output("scontrol", "release", job)
    cluster.wait_for_run(job, 0)
    assert (cluster.resets(), cluster.drain_reason(), cluster.field(job, "RestartCnt")) == ([1, 0, 0, 0], "", "0")
    cluster.assert_nothing_left_behind()


@pytest.mark.parametrize("when", ["before", "after"], ids=["before the requeue", "after the requeue"])
def test_an_admins_hold_stays_and_gets_no_boost(make_cluster, when):
    cluster = make_cluster(nodes=2)
    daemons = Interceptor(cluster)
    job = cluster.start(script=OUTLIVES_ITS_STEP)
    daemons.stall(when, "step kill" if when == "before" else "requeue")
    cluster.break_gpu("contained-ecc", linger=1000)

    with daemons.stalled():
        cluster.output("scontrol", "hold", job)

    cluster.wait_until_settled()
    assert [cluster.field(job, name) for name in ("State", "PriorityLong", "RestartCnt")] == ["PENDING", "0", "1"]
    assert TOP_PRIORITY not in cluster.controller_log()
    cluster.assert_nothing_left_behind()
    cluster.output("scontrol", "release", job)
    cluster.wait_for_run(job, 1)


@pytest.mark.parametrize("when", ["before the requeue", "after the requeue"])
def test_when_the_winner_of_the_lock_dies_the_other_faulty_node_takes_over(make_cluster, when):
    cluster = make_cluster(nodes=4, jobs={"takeover": 3})
    daemons = Interceptor(cluster)
    job = cluster.start("--nice=50", nodes=2)
    daemons.stall("before", "step kill")
    daemons.stall("before", "takeover", node="n2")
    cluster.break_gpu("off-the-bus", node="n1", linger=1000)

    with daemons.stalled():
        wait_until_drained(cluster)
        cluster.break_gpu("off-the-bus", node="n2", linger=1000)
        cluster.wait_for_event("job.following", node="n2")
        wait_until_drained(cluster, "n2")
        if when == "before the requeue":
            cluster.stop_daemon("n1")
        else:
            daemons.stall("before", "make-eligible")
    if when == "after the requeue":
        with daemons.stalled():
            cluster.power_off("n1")
    with daemons.stalled("n2"):  # however long the above took, n2 takes over only now
        pass

    assert cluster.wait_for_run(job, 1, nodes=2) == ["n3", "n4"]
    cluster.wait_for_event("job.taken-over", node="n2")
    cluster.wait_until_settled("n2")
    assert [cluster.field(job, name) for name in ("State", "RestartCnt", "Nice")] == ["RUNNING", "1", "50"]
    assert f"Result:  Job {job} restarted" in cluster.output("slurmrecover", "explain", job, node="n3")
    cluster.assert_nothing_left_behind()


def test_a_poll_during_a_takeover_hears_of_the_stop_and_the_poison(make_cluster):
    cluster = make_cluster(nodes=2, jobs={"takeover": 0.5})
    daemons = Interceptor(cluster)
    job = cluster.start("--comment=recover=grace=100", nodes=2)
    daemons.stall("after", "fence")
    cluster.break_gpu("contained-ecc", linger=1000)
    with daemons.stalled():
        wait_until_drained(cluster)
        cluster.stop_daemon("n1")  # one that is killed would be back, and go on with the recovery
    daemons.stall("before", "step kill", node="n2")
    began = cluster.break_gpu("uncontained-ecc", node="n2", linger=1000)

    with daemons.stalled("n2"):
        cluster.wait_for_event("job.taken-over", node="n2")
        reply = cluster.ask_daemon("n2", wire.Poll(int(job)), wire.PollReply)

    assert reply.poisoned and reply.notice.suspect_since < began < reply.notice.deadline < time.time()


def test_when_the_only_leader_dies_the_restarted_runs_node_takes_the_boost_back(make_cluster):
    cluster = make_cluster(nodes=2, jobs={"takeover": 1})
    daemons = Interceptor(cluster)
    job = cluster.start("--nice=50")
    daemons.stall("after", "make-eligible")
    cluster.break_gpu("off-the-bus")

    with daemons.stalled():
        wait_until_drained(cluster)
        cluster.power_off("n1")

    assert cluster.wait_for_run(job, 1) == ["n2"]
    wait_for(lambda: f"Result:  Job {job} restarted" in cluster.output("slurmrecover", "explain", job, node="n2"))
    assert TOP_PRIORITY in cluster.controller_log()
    assert [cluster.field(job, name) for name in ("State", "RestartCnt", "Nice")] == ["RUNNING", "1", "50"]
    cluster.assert_nothing_left_behind()


@pytest.mark.slow
def test_reboots_of_the_faulty_nodes_leave_the_waiting_jobs_story_whole(make_cluster):
    cluster = make_cluster(nodes=2, jobs={"takeover": 100})
    daemons = Interceptor(cluster)
    job = cluster.start(nodes=2)
    daemons.stall("before", "step kill")
    cluster.break_gpu("off-the-bus", node="n1", linger=1000)
    with daemons.stalled():
        cluster.break_gpu("off-the-bus", node="n2", linger=1000)
        cluster.wait_for_event("job.following", node="n2")
    cluster.wait_for_event("job.released")
    [before] = read_history(cluster.field(job, "admin_comment"))

    cluster.reboot("n2")
    wait_for(lambda: not cluster.status("n2").recoveries)
    assert read_history(cluster.field(job, "admin_comment")) == [before]
    assert cluster.field(job, "PriorityLong") == TOP_PRIORITY
    cluster.reboot("n1")
    wait_for(lambda: not cluster.status("n1").recoveries)

    [after] = read_history(cluster.field(job, "admin_comment"))
    assert after.outcome == f"Job {job} was requeued before the node rebooted."
    assert after.is_restart and after.phases["flush"] == before.phases["flush"]
    cluster.wait_for_output(job, f"after run 1, job {job} was requeued")
    cluster.assert_nothing_left_behind()


@pytest.mark.slow
def test_a_requeue_is_repeated_if_the_controller_forgets_it_after_the_next_run_has_started(make_cluster):
    cluster = make_cluster(nodes=2)
    job = cluster.start()
    cluster.stop_controller()
    saved = (jobs := cluster.folder / "state/job_state").read_bytes()
    cluster.start_controller()
    cluster.break_gpu("contained-ecc", linger=1000)
    cluster.wait_for_event("job.restarted")

    cluster.stop_controller(kills=True)
    jobs.write_bytes(saved)
    cluster.start_controller()

    cluster.wait_for_event("job.lost-run-requeued")
    assert cluster.field(job, "RestartCnt") == "1"
