"""Each rung of the repair ladder, its verification, and the quarantine at its end."""

import json
import platform
import re
import signal
import time
from importlib.metadata import version

import pytest
from cluster import wait_for
from intercept import Interceptor

from slurmrecover.sandbox.plan import HOLDERS

CONFIGURED_HOLDERS = ["not-installed", "nvidia-persistenced", "persistence-mode", "module:nvidia_drm"]
ALL_HELD = ["active", *["Enabled"] * 4, "nvidia", "nvidia_drm", "nvidia_modeset", "nvidia_peermem", "nvidia_uvm"]
ADMINS_DRAIN = ("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=new fans")
BAD_PAGE = 0x5F3C21


def repairs(cluster, gpu=0):
    found = cluster.gpus("n1")[gpu]
    return {"resets": found.resets, "reloads": found.reloads, "reboots": cluster.reboots("n1")}


def times_logged(cluster, words):
    """For the few lines of the daemon's log that are no events."""
    return cluster.read("log/slurmrecover-n1.out").count(words)


def wait_for_return(cluster, times=1):
    cluster.wait_for_event("node.resumed", times=times)
    wait_for(lambda: cluster.output("sinfo", "--noheader", "--nodes=n1", "--format=%T") in ("idle", "mixed"))
    assert cluster.drain_reason() == ""
    wait_for(lambda: not cluster.status().recoveries)
    cluster.assert_nothing_left_behind()


def wait_for_verdict(cluster):
    wait_for(lambda: cluster.phases() == ["kept-out"])
    cluster.assert_nothing_left_behind()
    return cluster.drain_reason()


def holders(cluster):
    look = (
        "systemctl is-active nvidia-persistenced; nvidia-smi --query-gpu=persistence_mode --format=csv,noheader; "
        "LC_ALL=C ls /run/hardware/sys/module"
    )
    return cluster.output("sh", "-c", look).split()


def test_a_pending_remap_waits_for_its_job_and_is_applied_before_the_next_one(make_cluster):
    cluster = make_cluster(nodes=1, reset_seconds=1)
    first = cluster.submit("touch began; until [ -e enough ]; do sleep 0.1; done", gpus=4)
    wait_for((cluster.folder / "began").exists)
    waiting = cluster.submit("touch next; sleep 1000", gpus=4)

    cluster.break_gpu("remap-pending", gpu=2)

    wait_for(lambda: cluster.status().gpus[2].condition == "reset-when-idle")
    cluster.catch_up()
    assert (cluster.phases(), cluster.status().recoveries) == ([], [])
    assert (cluster.field(first, "State"), cluster.resets()) == ("RUNNING", [0, 0, 0, 0])
    assert "DRAIN" not in cluster.controller_log()

    (cluster.folder / "enough").touch()

    wait_for((cluster.folder / "next").exists)
    assert (cluster.resets(), cluster.gpus("n1")[2].remap_pending) == ([0, 0, 1, 0], False)
    assert [cluster.field(job, "RestartCnt") for job in (first, waiting)] == ["0", "0"]
    assert (cluster.field(first, "State"), cluster.drain_reason()) == ("COMPLETED", "")
    cluster.assert_nothing_left_behind()


def test_the_ladder_is_climbed_only_as_far_as_the_cure(make_cluster):
    cluster = make_cluster(nodes=1, actions={"reload": True, "reboot": True})

    cluster.break_gpu("contained-ecc", gpu=0, cure="reload")
    wait_for_return(cluster)
    assert repairs(cluster, 0) == {"resets": 1, "reloads": 1, "reboots": 0}

    cluster.break_gpu("nvlink-fatal", gpu=1, cure="reboot")
    wait_for_return(cluster, times=2)
    assert repairs(cluster, 1) == {"resets": 1, "reloads": 2, "reboots": 1}
    assert cluster.resets() == [1, 1, 0, 0]
    assert [each.probation_ends is not None for each in cluster.status().gpus] == [True, True, False, False]
    cluster.start(gpus=4)


@pytest.mark.extended
def test_a_rung_that_is_not_opted_into_is_left_to_the_admin(make_cluster):
    cluster = make_cluster(nodes=1)

    cluster.break_gpu("contained-ecc", gpu=0, cure="reload")
    # The verification sees the driver's advice, unless a poll has just done so.
    advice = r"(the driver still advises a reset or a reboot|again after its repair \(advice-reset\))"
    assert re.search(f"{advice}; reboot the node$", wait_for_verdict(cluster))
    assert repairs(cluster, 0) == {"resets": 1, "reloads": 0, "reboots": 0}

    cluster.reboot_through_slurm()
    wait_for_return(cluster)

    cluster.reconfigure(actions={"reload": True})
    cluster.break_gpu("contained-ecc", gpu=1, cure="reboot")
    assert wait_for_verdict(cluster).endswith("reboot the node")
    assert repairs(cluster, 1) == {"resets": 1, "reloads": 1, "reboots": 1}


def test_a_gpu_off_the_bus_has_the_node_rebooted_once_its_other_jobs_have_ended(make_cluster):
    cluster = make_cluster(nodes=2, actions={"reboot": True})
    hit = cluster.start()
    plain = cluster.start("--nodelist=n1")

    cluster.break_gpu("off-the-bus")

    assert cluster.wait_for_run(hit, 1) == ["n2"]
    cluster.wait_for_event("node.drained")
    assert cluster.drain_reason().endswith("to be rebooted once the node is idle")
    assert (cluster.field(plain, "State"), cluster.reboots("n1")) == ("RUNNING", 0)

    cluster.output("scancel", plain)

    wait_for_return(cluster)
    assert repairs(cluster) == {"resets": 0, "reloads": 0, "reboots": 1}
    assert (cluster.reboots("n2"), cluster.field(hit, "RestartCnt")) == (0, "1")
    assert cluster.wait_for_run(cluster.start("--nodelist=n1", gpus=4), 0) == ["n1"]


@pytest.mark.extended
def test_a_fault_before_slurm_has_heard_of_the_last_reboot_gets_a_reboot_of_its_own(make_cluster):
    cluster = make_cluster(nodes=1, actions={"reboot": True})
    cluster.break_gpu("off-the-bus")
    wait_for(lambda: cluster.reboots("n1"))

    cluster.break_gpu("off-the-bus", gpu=1)

    wait_for(lambda: cluster.reboots("n1") == 2 and not cluster.drain_reason(), 30)


@pytest.mark.extended
@pytest.mark.parametrize("when", ["before the fault", "while the reboot waits"])
def test_an_admins_drain_prevents_the_reboot_and_outlasts_their_own(make_cluster, when):
    cluster = make_cluster(nodes=1, actions={"reboot": True})
    plain = cluster.start()
    if when == "before the fault":
        cluster.output(*ADMINS_DRAIN)
    cluster.break_gpu("off-the-bus", gpu=1)
    if when == "while the reboot waits":
        wait_for(lambda: cluster.phases() == ["awaiting-idle"])
        cluster.output(*ADMINS_DRAIN)
    cluster.output("scancel", plain)

    assert (wait_for_verdict(cluster), cluster.reboots("n1")) == ("new fans", 0)

    cluster.reboot("n1")
    cluster.wait_for_event("node.drain-not-ours")
    assert cluster.drain_reason().startswith("new fans")


@pytest.mark.extended
def test_nothing_is_changed_while_the_nodes_state_cannot_be_read(make_cluster):
    cluster = make_cluster(nodes=1, holders=HOLDERS, repair={"holders": CONFIGURED_HOLDERS}, slurm={"timeout": 1})
    cluster.output(*ADMINS_DRAIN)
    cluster.stop_controller()

    cluster.break_gpu("contained-ecc")

    wait_for(lambda: times_logged(cluster, "Waiting for Slurm's controller"))
    cluster.catch_up()
    assert cluster.phases() == ["draining"]
    assert (cluster.resets(), holders(cluster)) == ([0, 0, 0, 0], ALL_HELD)

    cluster.start_controller()
    cluster.wait_for_event("node.drain-not-ours")
    assert (cluster.resets(), cluster.drain_reason()) == ([1, 0, 0, 0], "new fans")
    cluster.assert_nothing_left_behind()


@pytest.mark.extended
def test_volta_resets_a_pair_together_and_moves_only_the_job_that_can_checkpoint(make_cluster):
    cluster = make_cluster(nodes=2, generation="volta")
    saver = cluster.submit_python("counter.py", nodes=1)
    cluster.wait_for_output(saver, "step 3 begins")
    spacer, plain = (cluster.start("--nodelist=n1") for _ in range(2))
    cluster.output("scancel", spacer)
    cluster.wait_for_state(spacer, "CANCELLED")

    cluster.break_gpu("contained-ecc", gpu=1)

    assert int(cluster.wait_for_output(saver, r"resumed after step (\d+)")[1]) >= 3
    wait_for_return(cluster)
    assert (cluster.resets(), cluster.field(saver, "RestartCnt")) == ([1, 1, 0, 0], "1")

    cluster.break_gpu("contained-ecc", gpu=3)

    cluster.wait_until_repair_holds_back()
    assert (cluster.field(plain, "State"), cluster.field(plain, "RestartCnt")) == ("RUNNING", "0")
    assert cluster.resets() == [1, 1, 0, 0]

    cluster.output("scancel", plain)
    wait_for_return(cluster, times=2)
    assert cluster.resets() == [1, 1, 1, 1]


def test_holders_are_restored_after_a_reset_a_reload_and_a_refusal(make_cluster):
    cluster = make_cluster(nodes=1, holders=HOLDERS, repair={"holders": CONFIGURED_HOLDERS}, actions={"reload": True})

    cluster.break_gpu("contained-ecc", gpu=0)
    wait_for_return(cluster)
    assert (cluster.resets(), holders(cluster)) == ([1, 0, 0, 0], ALL_HELD)

    cluster.break_gpu("contained-ecc", gpu=1, cure="reload")
    wait_for_return(cluster, times=2)
    assert (repairs(cluster, 1)["reloads"], holders(cluster)) == (1, ALL_HELD)

    cluster.output("sh", "-c", "sleep 1000 < /run/hardware/dev/nvidia4 > /dev/null 2>&1 &")
    cluster.break_gpu("contained-ecc", gpu=2)
    assert re.search(r"the reset failed \(it is held by sleep \(pid \d+\)\)", wait_for_verdict(cluster))
    assert (cluster.resets(), holders(cluster)) == ([1, 1, 0, 0], ALL_HELD)


@pytest.mark.slow
def test_a_holder_that_must_never_be_stopped_is_named_and_the_reset_follows_a_change_of_mind(make_cluster):
    cluster = make_cluster(nodes=1, holders=HOLDERS)
    kept = {
        r"nvidia-persist\w* \(pid \d+\)": ["nvidia-persistenced", "persistence-mode"],
        "module:nvidia_drm": ["module:nvidia_drm"],
    }

    for gpu, (name, never_stop) in enumerate(kept.items()):
        cluster.reconfigure(repair={"never_stop": never_stop})
        cluster.break_gpu("contained-ecc", gpu=gpu)

        cluster.wait_for_event("alert.stays-out", times=gpu + 1)
        assert re.search(rf"on GPU {gpu} .* the reset failed \(it is held by {name}\)", wait_for_verdict(cluster))
        assert (cluster.resets()[gpu], holders(cluster)) == (0, ALL_HELD)

        cluster.reconfigure(repair={})
        wait_for_return(cluster, times=gpu + 1)
        assert (cluster.resets()[gpu], holders(cluster)) == (1, ALL_HELD)


@pytest.mark.extended
def test_holders_are_restored_after_the_daemon_is_killed_in_mid_reset_and_mid_reload(make_cluster):
    cluster = make_cluster(nodes=1, holders=HOLDERS, repair={"holders": CONFIGURED_HOLDERS}, actions={"reload": True})
    daemons, driver = Interceptor(cluster), cluster.folder / "nodes/n1/hardware/sys/module/nvidia"
    daemons.stall("before", "reset")

    cluster.break_gpu("contained-ecc", cure="reload")

    with daemons.stalled():
        cluster.crash_daemon("n1")
        daemons.stall("after", "unload")
    with daemons.stalled():
        assert not driver.exists()
        cluster.signal_daemon("n1", signal.SIGKILL)  # the next one answers only once this command has ended

    wait_for_return(cluster)
    assert times_logged(cluster, "event=Watching") == 3
    assert (repairs(cluster), holders(cluster)) == ({"resets": 1, "reloads": 1, "reboots": 0}, ALL_HELD)


@pytest.mark.extended
def test_a_link_that_stays_down_fails_the_verification(make_cluster):
    cluster = make_cluster(nodes=1, repair={"settle": 0})

    cluster.break_gpu("nvlink-dead", gpu=0)
    wait_for_return(cluster)

    cluster.break_gpu("nvlink-dead", gpu=2, cure="never")
    assert "1 of its NVLinks did not come up" in wait_for_verdict(cluster)
    assert cluster.resets() == [1, 0, 1, 0]

    refused = cluster.run("slurmrecover", "release")
    assert refused.returncode == 1 and "NVLinks did not come up" in refused.stderr
    assert (refused.stdout + refused.stderr).count("NVLinks did not come up") == 1
    assert cluster.drain_reason().startswith("slurmrecover:")


def test_the_sites_check_decides_whether_the_node_returns(make_cluster):
    script = "echo {gpus} >> /run/sandbox/checked; ! cat /run/sandbox/complaint >&2"
    cluster = make_cluster(nodes=1, repair={"check": f"/run/sandbox/sh -c '{script}'"})
    (cluster.folder / "sh").symlink_to("/bin/sh")  # a sandbox runs no check from outside its folder
    uuids = [gpu.uuid for gpu in cluster.gpus("n1")]

    cluster.break_gpu("contained-ecc", gpu=0)
    wait_for_return(cluster)
    assert cluster.read("checked").split() == uuids[:1]

    (cluster.folder / "complaint").write_text("memory bandwidth is low\n")
    cluster.break_gpu("contained-ecc", gpu=1)
    assert re.search("repair.check failed .*memory bandwidth is low", wait_for_verdict(cluster))
    refused = cluster.run("slurmrecover", "release")
    assert refused.returncode == 1 and "memory bandwidth is low" in refused.stderr
    assert "check failed" in wait_for_verdict(cluster)

    (cluster.folder / "complaint").unlink()
    assert "back in service" in cluster.output("slurmrecover", "release")
    wait_for_return(cluster, times=2)
    assert cluster.read("checked").split() == [uuids[0], *[uuids[1]] * 3]

    assert "slurmrecover is not keeping n1 out of service." in cluster.output("slurmrecover", "release")
    cluster.output(*ADMINS_DRAIN)
    cluster.output("slurmrecover", "release")
    assert cluster.drain_reason() == "new fans"


def test_a_repeat_on_one_gpu_is_quarantined_across_reboots_until_it_is_swapped(make_cluster):
    cluster = make_cluster(nodes=1, actions={"reload": True, "reboot": True})
    cluster.break_gpu("contained-ecc")
    wait_for_return(cluster)
    cluster.reboot_through_slurm("nextstate=resume")
    wait_for(lambda: cluster.reboots("n1") and cluster.output("sinfo", "--noheader", "--format=%T") == "idle")
    wait_for(lambda: times_logged(cluster, "event=Watching") >= 2)

    cluster.break_gpu("contained-ecc")

    assert wait_for_verdict(cluster).endswith("failed again on probation, after a reset, so it is quarantined")
    assert repairs(cluster) == {"resets": 1, "reloads": 0, "reboots": 1}

    before = cluster.slurmd_start()
    cluster.reboot("n1")
    wait_for(lambda: cluster.slurmd_start() != before)
    cluster.catch_up()
    assert not cluster.events_of("node.rebooted")  # with which a second verification would begin
    assert "so it is quarantined" in wait_for_verdict(cluster)

    cluster.swap_gpu("n1", 0)
    # Through Slurm, since a sandbox's uptime goes on, and the last boot's slurmd would pass for this one's.
    cluster.reboot_through_slurm()
    wait_for_return(cluster, times=2)
    cluster.break_gpu("contained-ecc")
    wait_for_return(cluster, times=3)
    assert repairs(cluster) == {"resets": 1, "reloads": 0, "reboots": 3}


@pytest.mark.extended
def test_the_report_has_what_a_vendor_asks_for(make_cluster):
    cluster = make_cluster(nodes=1)
    assert "No component of this node has a known fault." in cluster.output("slurmrecover", "report")
    worn, lost = cluster.gpus("n1")[1:3]
    cluster.break_gpu("contained-ecc", gpu=1)
    wait_for_return(cluster)
    cluster.break_gpu("remap-failure", gpu=1)
    wait_for_verdict(cluster)

    text = cluster.output("slurmrecover", "report")

    for row in (
        rf"At fault: GPU 1 \({worn.pci}\)",
        "Why: +Xid 48",
        "Verdict: .*(replaced|quarantined)",
        f"UUID: +{worn.uuid}",
        f"Serial: +{worn.serial}",
        "Slot: +2$",
        "Its serial: +SIM-N1",
        rf"NVRM: Xid \(PCI:{worn.pci}\): 64, .*Failed to record row",
        r"remap failed +\w+ +yes",
        r"uncorrected errors +\d +1",
        r"Driver: .*570\.124\.06",
        f"Kernel: +{re.escape(platform.release())}",
        r"Slurm: +\d\d\.\d\d",
        f"slurmrecover: +{re.escape(version('slurmrecover'))}",
        r"a reset, for Xid 48 .* Result: verified",
    ):
        assert re.search(row, text, re.MULTILINE), row

    def file_is_as_printed():  # which it is not while a poll still adds a fault between the two
        printed = cluster.output("slurmrecover", "report")
        (cluster.folder / "evidence.txt").unlink(missing_ok=True)
        assert cluster.output("slurmrecover", "report", "-o", "evidence.txt") == ""
        return cluster.read("evidence.txt").splitlines()[1:] == printed.splitlines()[1:]

    wait_for(file_is_as_printed)
    refused = cluster.run("slurmrecover", "release")
    assert refused.returncode == 1 and "must be replaced" in refused.stderr

    cluster.break_gpu("off-the-bus", gpu=2)
    wait_for(lambda: cluster.phases() == ["kept-out"] * 2)

    first, second = json.loads(cluster.output("slurmrecover", "report", "--json"))["findings"]
    assert (first["uuid"], first["now"]["serial"], first["now"]["remap_failed"]) == (worn.uuid, worn.serial, True)
    assert (first["attempts"][0]["rung"], first["attempts"][0]["result"]) == ("reset", "verified")
    assert (second["uuid"], second["slot"], second["now"]) == (lost.uuid, "3", None)
    assert "fallen off the bus" in second["lines"][0]
    assert re.search(f"(?s)Serial: +{lost.serial}.*cannot be read", cluster.output("slurmrecover", "report"))


@pytest.mark.extended
def test_a_bad_page_of_host_memory_is_taken_offline_and_again_after_a_reboot(make_cluster):
    cluster = make_cluster(nodes=1)
    job = cluster.start()
    cluster.break_gpu("host-memory-corrected")
    cluster.wait_for_event("node.page-withheld", saying="actions.offline_pages is off")
    assert cluster.offlined_pages("n1") == []

    cluster.reconfigure(actions={"offline_pages": True})
    cluster.break_gpu("host-memory-corrected")

    wait_for(lambda: cluster.offlined_pages("n1"), seconds=15)
    cluster.wait_for_event("node.page-offline", saying="repeated corrected errors")
    assert (cluster.offlined_pages("n1"), cluster.field(job, "State")) == ([BAD_PAGE], "RUNNING")
    assert "DRAIN" not in cluster.controller_log()
    assert f"{BAD_PAGE:#x}" in cluster.output("slurmrecover", "report")

    cluster.reboot("n1")
    cluster.wait_for_event("node.page-offline", saying="offline again")
    assert cluster.offlined_pages("n1") == [BAD_PAGE]


@pytest.mark.extended
def test_a_node_returns_after_a_swap_of_which_slurm_was_not_told(make_cluster):
    cluster = make_cluster(nodes=1)
    time.sleep(2)  # Slurm has slurmd's start in whole seconds
    cluster.break_gpu("remap-failure")
    cluster.wait_until_settled()

    cluster.swap_gpu("n1", 0)
    cluster.reboot("n1")

    cluster.wait_for_event("node.resumed")
    cluster.start()
    assert cluster.drain_reason() == ""
