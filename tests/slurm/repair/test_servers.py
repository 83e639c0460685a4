"""Whole servers as they are delivered, under a daemon with no config but its mode."""

import json
import re
import time

import pytest
from cluster import wait_for

from slurmrecover.sandbox.simulated.servers import DCGM, PERSISTENCED, SERVERS

RANKS = "srun sh -c 'echo $SLURMD_NODENAME >> ran-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}; exec sleep 1000'"
extended = pytest.mark.extended


def services(cluster):
    """Each unit's process, or 0."""
    shown = cluster.output("systemctl", "show", *cluster.plan.units)
    return dict(zip(cluster.plan.units, map(int, re.findall(r"MainPID=(\d+)", shown)), strict=True))


def query(cluster, field):
    return set(cluster.output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader").splitlines())


def assert_as_delivered(cluster):
    assert all(services(cluster).values()) and query(cluster, "persistence_mode") == {"Enabled"}
    assert query(cluster, "fabric.state") <= {"Completed", "[N/A]"} and cluster.drain_reason() == ""


def state(cluster, job):
    return cluster.field(job, "State"), cluster.field(job, "RestartCnt")


def start_ranks(cluster, *options, nodes=2, script=RANKS):
    """Two on each node, with a GPU each."""
    job = cluster.submit(script, f"--nodes={nodes}", "--ntasks-per-node=2", "--overcommit", *options, gpus=2)
    cluster.wait_for_run(job, 0, 2 * nodes)
    wait_for(lambda: len(cluster.processes("1000")) >= 2 * nodes)
    return job


@pytest.mark.parametrize("server", [pytest.param(each, marks=[extended] * (each != "hgx-h100")) for each in SERVERS])
def test_a_memory_fault_is_repaired_beside_a_neighbour(make_cluster, server):
    cluster = make_cluster(nodes=2, server=server)
    hit, neighbour = cluster.start(), cluster.start("--nodelist=n1")
    before = services(cluster)

    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_run(hit, 1) == ["n2"]
    cluster.wait_for_event("node.resumed")
    assert cluster.events_of("node.verified", saying="it passes dcgmi diag")
    assert cluster.resets() == [1] + [0] * (cluster.plan.gpus - 1)
    assert_as_delivered(cluster)
    untouched = {unit for unit, pid in services(cluster).items() if before[unit] == pid}
    assert untouched == {cluster.plan.kind.fabric_service, PERSISTENCED}
    assert state(cluster, neighbour) == ("RUNNING", "0") and len(cluster.processes("1000")) == 2
    ports = next(each.detail for each in cluster.status().sources if each.name == "ports")
    assert ports.count("mlx5") == cluster.plan.gpus // 2


@extended
def test_a_reload_restarts_every_service_and_a_hung_gpu_is_reset_although_it_hides_its_mode(make_cluster):
    cluster = make_cluster(nodes=1, server="hgx-h100", holders=("nvidia_drm",), actions={"reload": True})
    before = services(cluster)

    cluster.break_gpu("gsp-timeout", cure="reload")

    cluster.wait_for_event("node.resumed")
    assert (cluster.resets()[0], cluster.gpus("n1")[0].reloads) == (1, 1)
    assert set(before.values()).isdisjoint(services(cluster).values())
    assert len(cluster.output("ls", "/run/hardware/sys/module").split()) == 5
    assert_as_delivered(cluster)


@extended
@pytest.mark.slow
def test_a_fabric_service_that_blocks_the_reset_is_stopped_only_once_all_jobs_have_ended(make_cluster):
    cluster = make_cluster(nodes=1, server="gb200", holders=("fabric",), actions={"reload": True, "reboot": True})
    neighbour = cluster.start()

    cluster.break_gpu("gsp-timeout", gpu=2)

    cluster.wait_for_event("node.reset-waits")
    assert all(services(cluster).values()) and state(cluster, neighbour) == ("RUNNING", "0")
    cluster.output("scancel", neighbour)
    cluster.wait_for_event("node.resumed")
    assert (cluster.resets(), cluster.gpus("n1")[2].reloads, cluster.reboots("n1")) == ([1] * 4, 0, 0)
    assert_as_delivered(cluster)


@pytest.mark.parametrize(
    ("server", "ailment", "words"),
    [
        ("gb200", "stuck-fabric", "has not registered with the NVLink fabric (in progress)"),
        pytest.param("hgx-a100", "corrupt-inforom", "dcgmi diag fails its test Inforom", marks=extended),
    ],
)
def test_a_node_that_cannot_work_after_its_reset_is_not_returned(make_cluster, server, ailment, words):
    cluster = make_cluster(nodes=1, server=server, repair={"settle": 0})
    cluster.break_gpu(ailment)

    cluster.break_gpu("contained-ecc")

    cluster.wait_until_settled()
    assert words in cluster.drain_reason() and cluster.resets()[0] == 1
    assert words in cluster.run("slurmrecover", "release").stderr
    cluster.break_gpu("mended")
    assert "back in service" in cluster.output("slurmrecover", "release")


@extended
def test_a_setup_that_dcgm_dislikes_is_no_fault_but_a_dead_fabric_manager_is(make_cluster):
    cluster = make_cluster(nodes=1, server="hgx-a100", repair={"settle": 0})
    cluster.output("systemctl", "stop", PERSISTENCED)

    cluster.break_gpu("contained-ecc")

    cluster.wait_for_event("node.resumed")
    assert cluster.events_of("node.verified", saying="the software setup (Persistence Mode)")
    assert not services(cluster)[PERSISTENCED]

    cluster.output("systemctl", "stop", "nvidia-fabricmanager")
    cluster.break_gpu("contained-ecc", gpu=1)
    wait_for(lambda: "the Fabric Manager is not running" in cluster.drain_reason())
    assert cluster.resets() == [2, *[1] * 7]


@extended
def test_doctor_passes_a_server_but_not_a_holder_that_would_block_its_reset(make_cluster):
    cluster = make_cluster(nodes=1, server="hgx-h100")

    def verdicts():
        findings = json.loads(cluster.run("slurmrecover", "doctor", "--json").stdout)["findings"]
        return [(each["level"], each["text"]) for each in findings if each["check"] == "reset"]

    [(level, text)] = verdicts()
    assert level in ("ok", "unknown") and (DCGM in text or level == "unknown")

    cluster.reconfigure(repair={"never_stop": ["dcgm"]})
    [(level, text)] = verdicts()
    assert level == "problem" and "nv-hostengine" in text


@extended
def test_after_the_advice_to_drain_a_gpu_is_reset_only_if_it_still_needs_that_when_idle(make_cluster):
    cluster = make_cluster(nodes=1, server="gb200", actions={"reload": True})
    job = cluster.start()
    cluster.break_gpu("drain-p2p")
    cluster.wait_until_repair_holds_back()
    assert state(cluster, job) == ("RUNNING", "0") and cluster.drain_reason()

    cluster.output("scancel", job)
    cluster.wait_for_event("node.resumed")
    assert cluster.resets() == [0] * 4

    cluster.break_gpu("drain-p2p", gpu=1, cure="reload")
    cluster.wait_for_event("node.resumed", times=2)
    assert cluster.resets() == [0, 1, 0, 0]


@extended
def test_a_tool_that_cannot_be_run_is_no_reason_for_a_reload_or_a_reboot(make_cluster):
    cluster = make_cluster(nodes=1, actions={"reload": True, "reboot": True})
    (cluster.folder / "bin/nvidia-smi").write_text("#!/bin/sh\necho Insufficient Permissions; exit 4\n")

    cluster.break_gpu("contained-ecc")

    cluster.wait_until_settled()
    assert "Insufficient Permissions" in cluster.drain_reason()
    assert (cluster.gpus("n1")[0].reloads, cluster.reboots("n1")) == (0, 0)


@extended
def test_nor_is_a_monitor_that_does_not_start_or_a_diagnostic_that_does_not_end(make_cluster):
    config = {"actions": {"reload": True, "reboot": True}, "repair": {"settle": 0}, "gpus": {"reset_timeout": 10}}
    cluster = make_cluster(nodes=1, server="gb200", reset_seconds=0, **config)  # so that it has registered at once
    for tool, trouble in {
        "dcgmi": "diag*) exec sleep 100",
        "systemctl": "start*exporter) test ! -e /run/broken",
    }.items():
        first, rest = (path := cluster.folder / "bin" / tool).read_text().split("\n", 1)
        path.write_text(f"{first}\ncase $* in {trouble} || exit 1;; esac\n{rest}")
    cluster.output("touch", "/run/broken")

    cluster.break_gpu("contained-ecc")

    cluster.wait_until_settled()
    assert "nvidia-dcgm-exporter could not be restored" in cluster.drain_reason()
    cluster.output("rm", "/run/broken")
    assert "back in service" in cluster.output("slurmrecover", "release")
    assert cluster.events_of("node.verified", saying="no verdict")
    assert (cluster.gpus("n1")[0].reloads, cluster.reboots("n1")) == (0, 0)


@extended
def test_a_gpu_that_answers_unknown_error_is_lost(make_cluster):
    cluster = make_cluster(nodes=1, server="gb200", gpus={"poll_interval": 0.2})

    cluster.break_gpu("off-the-bus", logged=False, announced=False)

    cluster.wait_for_event("node.drained")
    assert "gpu-lost" in cluster.drain_reason() and "Unknown Error" in cluster.output("nvidia-smi")
    cluster.stop_daemon()
    checked = cluster.run("slurmrecover", "check", "--config", "nodes/n1/config.yaml")
    assert checked.returncode == 1 and "fallen off the bus" in checked.stdout


@extended
def test_a_daemon_starts_under_a_wedged_driver_and_still_recovers_the_job(make_cluster):
    cluster = make_cluster(nodes=2, gpus={"read_timeout": 1, "hang_timeout": 3})
    job = cluster.start()
    cluster.stop_daemon()
    cluster.break_gpu("wedged-driver")
    cluster.break_gpu("gsp-timeout")

    cluster.restart_daemon()

    assert cluster.wait_for_run(job, 1) == ["n2"]
    cluster.wait_for_event("fault.seen", saying="driver-hung")


@pytest.mark.parametrize("linger", [0, pytest.param(3, marks=extended)])
def test_a_plain_job_is_restarted_when_a_rank_dies_of_a_fault_and_the_others_wait(make_cluster, linger):
    cluster = make_cluster(nodes=2, server="gb200")
    job = start_ranks(cluster)

    cluster.break_gpu("channel-timeout", "n2", gpu=1, linger=linger)

    assert cluster.wait_for_run(job, 1, 4) == ["n1", "n1", "n2", "n2"]
    assert cluster.events_of("job.rank-died", "n2") and "DRAIN" not in cluster.controller_log()


@extended
def test_a_task_farm_whose_tasks_finish_around_a_fault_is_left_alone(make_cluster):
    cluster = make_cluster(nodes=1, server="gb200")
    (cluster.folder / "farm").write_text(
        "echo n1 >> ran-$SLURM_JOB_ID-0\n"
        "case $SLURM_PROCID in 1) until [ -e enough ]; do sleep 0.1; done;; 2) exec sleep 1000;; esac\n"
    )
    earlier_failure = "srun sh -c 'test $SLURM_PROCID != 2'"
    job = cluster.submit(f"{earlier_failure}; srun sh farm", "--ntasks=3", "--overcommit", gpus=3)
    cluster.wait_for_run(job, 0, 3)

    cluster.break_gpu("channel-timeout", linger=1000)
    cluster.wait_for_event("fault.seen")
    (cluster.folder / "enough").touch()

    time.sleep(5)  # two looks, and the wait for the step's end
    assert state(cluster, job) == ("RUNNING", "0") and not cluster.events_of("job.rank-died")


@extended
def test_a_job_that_only_reports_its_hang_is_restarted_if_an_xid_explains_it(make_cluster):
    cluster = make_cluster(nodes=1, server="gb200")
    (cluster.folder / "train.py").write_text(
        "import os, time, numpy\nfrom slurmrecover import Checkpointer\n"
        "with Checkpointer('ckpt', {'x': numpy.zeros(1)}, hang_after=1) as ckpt:\n"
        "    for step in ckpt.steps(10**6):\n"
        "        print('run', os.environ.get('SLURM_RESTART_COUNT', 0), 'step', step, flush=True)\n"
        "        time.sleep(1000 if os.path.exists('stall') else 0.05)\n"
    )
    job = cluster.submit(f"srun {cluster.python} train.py")
    cluster.wait_for_output(job, "step 40")

    cluster.break_gpu("channel-timeout", linger=1000)
    (cluster.folder / "stall").touch()

    cluster.wait_for_output(job, "run 1")


@extended
def test_under_the_launcher_the_healthy_ranks_still_save_after_one_has_died(make_cluster):
    cluster = make_cluster(nodes=3)
    (cluster.folder / "task").write_text(
        "trap 'sleep 4; echo saved $RANK; exit 1' USR1\n"
        "echo $SLURMD_NODENAME >> ran-$SLURM_JOB_ID-$SLURMRECOVER_RESTART_COUNT\n"
        "sleep 1000 & wait $!; exit 1\n"
    )
    job = cluster.submit("slurmrecover run --spares 1 -- srun sh task", "--nodes=3", "--comment=recover=signal=USR1")
    cluster.wait_for_run(job, 0, 2)
    wait_for(lambda: len(cluster.processes("1000")) == 2)

    cluster.break_gpu("contained-ecc", "n2")

    assert cluster.wait_for_run(job, 1, 2) == ["n1", "n3"] and "saved 0" in cluster.read(f"{job}.out")


@extended
def test_under_the_launcher_a_step_is_restarted_in_place_when_a_rank_dies_of_a_fault(make_cluster):
    cluster = make_cluster(nodes=2, server="gb200")
    step = RANKS.replace("${SLURM_RESTART_COUNT:-0}", "$SLURMRECOVER_RESTART_COUNT")
    job = start_ranks(cluster, script=f"slurmrecover run -- {step}")

    cluster.break_gpu("channel-timeout", "n2", gpu=1)

    assert cluster.wait_for_run(job, 1, 4) == ["n1", "n1", "n2", "n2"] and state(cluster, job) == ("RUNNING", "0")


@extended
def test_the_launcher_ends_the_step_at_the_first_bad_exit(make_cluster):
    cluster = make_cluster(nodes=2)
    step = "slurmrecover run -- srun sh -c 'test $RANK = 1 && {}; exec sleep 1000'; echo status $?"
    job = cluster.submit("; ".join(map(step.format, ["exit 3", "kill -USR2 $$"])) + "; echo end", "--nodes=2")

    cluster.wait_for_output(job, "end\n")
    assert re.findall(r"status (\d+)", cluster.read(f"{job}.out")) == ["3", "140"]
