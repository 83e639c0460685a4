"""The cluster, run from a node that is not involved."""

import json
import re
import sys
import time

import pytest
from cluster import JOBS, wait_for

from slurmrecover.sandbox.plan import INSIDE
from slurmrecover.slurm.errors import PAUSE_SECONDS


def head(cluster, *words):
    return cluster.run("slurmrecover", *words, node=cluster.plan.node_names[-1])


def succeeds(cluster, *words):
    done = head(cluster, *words)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def out(cluster):
    return {each["node"]: each for each in json.loads(succeeds(cluster, "nodes", "--json"))}


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def steps_of(cluster, job):
    return [(int(run), int(step)) for run, step in re.findall(r"run (\d+) did step (\d+)", cluster.read(f"{job}.out"))]


def start_saving(cluster, *options, launcher="", nodes=1):
    job = cluster.submit(
        f"{launcher} srun {sys.executable} -u {JOBS / 'ailing.py'} 10000", f"--nodes={nodes}", *options
    )
    cluster.wait_for_output(job, "did step 5\n")
    return job


def assert_no_step_redone(cluster, job, total=2000):
    (cluster.folder / "hurry").touch()
    cluster.wait_for_state(job, "COMPLETED")
    steps = steps_of(cluster, job)
    assert ([step for _, step in steps], {run for run, _ in steps}) == (list(range(total)), {0, 1})


def write_check(cluster):
    """It notes each run, and fails on a node while a file of its name exists."""
    script = 'echo "$1" >> /run/sandbox/checked-$(hostname); ! grep . /run/sandbox/bad-$(hostname) 2>/dev/null'
    (cluster.folder / "check").write_text(f"#!/bin/sh\n{script}\n")
    (cluster.folder / "check").chmod(0o755)


CHECK = {"check": f"{INSIDE}/check {{gpus}}", "settle": 1}


def test_two_nodes_are_evacuated_under_ddp_listed_and_released(make_cluster):
    cluster = make_cluster(nodes=5, repair=CHECK)
    write_check(cluster)
    job = cluster.submit_python("ddp.py", "0.5", "1000", options=["--exclude=n5"])
    cluster.wait_for_output(job, "did step 3 ")
    assert "would save, and be moved" in succeeds(cluster, "evacuate", "n[1-2]", "--reason", "x", "--dry-run")
    assert out(cluster) == {}

    done = json.loads(succeeds(cluster, "evacuate", "n[1-2]", "--reason", "new fans; $(id)", "--wait", "--json"))

    assert (done["drained"], done["busy"], [each["job"] for each in done["jobs"]]) == (["n1", "n2"], [], [job])
    assert_no_step_redone(cluster, job, 80)
    assert cluster.field(job, "NodeList") == "n[3-4]"
    assert "node n1 was evacuated for maintenance" in succeeds(cluster, "explain", job)
    listed = {(each["state"], each["kind"], each["reason"]) for each in out(cluster).values()}
    assert (list(out(cluster)), listed) == (["n1", "n2"], {("drained", "maintenance", "evacuated: new fans; $(id)")})
    moves = lines(succeeds(cluster, "events", "n[1-4]", "--job", job, "--since", "10m", "--json"))
    assert ("n1", "job.requeued") in {(each["node"], each["code"]) for each in moves}
    assert {each["job"] for each in moves} == {int(job)}

    (cluster.folder / "bad-n2").write_text("a fan is missing")
    refused = head(cluster, "release", "n[1-2]")

    assert (
        refused.returncode == 1 and re.search("n2: .*a fan is missing", refused.stderr) and "n1" not in refused.stderr
    )
    assert len(cluster.read("checked-n1").split(",")) == 4
    assert {node: each["kind"] for node, each in out(cluster).items()} == {"n2": "quarantine"}
    assert "a fan is missing" in succeeds(cluster, "report", "n2")
    assert [len(each["incidents"]) for each in lines(succeeds(cluster, "status", "n[1-3]", "--json"))] == [0, 1, 0]
    (cluster.folder / "bad-n2").unlink()
    assert "n2: The node is back in service." in succeeds(cluster, "release", "n2")
    assert succeeds(cluster, "nodes") == "No node is out of service.\n"
    cluster.assert_nothing_left_behind()


def test_an_evacuation_leaves_other_drains_and_the_jobs_that_cannot_save(make_cluster):
    cluster = make_cluster(nodes=4, mode="observe", repair=CHECK)
    write_check(cluster)
    plain = cluster.start("--nodelist=n1", "--time=60", "--job-name=plain")
    fixed = start_saving(cluster, "--nodelist=n1", "--no-requeue")
    cluster.output("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=NHC: /scratch is full")
    cluster.power_off("n3")
    assert "Slurm knows no node n9" in head(cluster, "evacuate", "n1,n9", "--reason", "x").stderr

    said = succeeds(cluster, "evacuate", "n[1-3]", "--reason", "BIOS")

    assert re.search(rf"Job {plain} \(\w+, plain\) stays on n1: no Checkpointer or save signal.* ends by 2", said)
    assert re.search(rf"Job {fixed} .* stays on n1: requeueing is off .* no time limit", said)
    assert "No job is left on n[2-3]." in said and "Jobs are still on n1." in said
    assert [out(cluster)["n1"]["state"], out(cluster)["n2"]["kind"]] == ["draining", "nhc"]
    cluster.output("scontrol", "update", "NodeName=n2", "State=RESUME")  # as NHC does
    assert (out(cluster)["n2"]["kind"], out(cluster)["n2"]["reason"]) == ("maintenance", "evacuated: BIOS")
    assert cluster.run("srun", "--nodelist=n2", "--immediate=1", "true").returncode != 0

    cluster.output("slurmrecover", "pause")
    assert "It stays evacuated, because the mode is paused" in head(cluster, "release", "n1").stderr
    cluster.output("slurmrecover", "resume")
    done = head(cluster, "release", "n1", "n2", "n3")

    assert done.returncode == 1 and re.fullmatch(r"Error: n3: ssh failed .*No route to host.*\n", done.stderr)
    assert list(out(cluster)) == ["n3"]
    (cluster.folder / "bad-n2").write_text("a fan is missing")
    succeeds(cluster, "evacuate", "n2", "--reason", "fans")
    assert head(cluster, "release", "n2").returncode == 1 and "a fan is missing" in cluster.drain_reason("n2")
    assert [cluster.read(f"checked-{node}").count("GPU-") for node in ("n1", "n2")] == [2, 4 + 4]
    assert {cluster.field(job, "RestartCnt") for job in (plain, fixed)} == {"0"}
    cluster.assert_nothing_left_behind()


@pytest.mark.slow
@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_launchers_job_leaves_an_evacuated_node_also_if_that_is_its_spare(make_cluster, node):
    cluster = make_cluster(nodes=3)
    job = start_saving(cluster, launcher="slurmrecover run --spares 1 --", nodes=2)

    succeeds(cluster, "evacuate", node, "--reason", "fans", "--wait")

    assert_no_step_redone(cluster, job)
    assert node not in cluster.output("scontrol", "show", "hostnames", cluster.field(job, "NodeList"))


@pytest.mark.slow
def test_a_job_that_is_still_starting_is_moved_once_it_can_save(make_cluster):
    cluster = make_cluster(nodes=2)
    job = cluster.submit(f"until [ -e go ]; do sleep 0.1; done; srun {sys.executable} -u {JOBS / 'ailing.py'} 10000")
    cluster.wait_for_state(job, "RUNNING")
    assert "as soon as it can save" in succeeds(cluster, "evacuate", "n1", "--reason", "fans")
    cluster.crash_daemon()

    (cluster.folder / "go").touch()

    cluster.wait_for_output(job, "run 1 did")
    assert_no_step_redone(cluster, job)


@pytest.mark.slow
def test_a_repaired_node_is_not_said_to_be_in_service_while_it_is_reserved_for_maintenance(make_cluster):
    cluster = make_cluster(nodes=2)
    (cluster.folder / "bad").touch()
    check = ["slurmrecover", "fault", "/scratch", "--action", "drain", "--", "test", "!", "-e", f"{INSIDE}/bad"]
    cluster.run(*check)
    cluster.wait_for_event("alert.stays-out")
    succeeds(cluster, "evacuate", "n1", "--reason", "fans")

    time.sleep(PAUSE_SECONDS)  # for which the daemon trusts its last list of reservations
    (cluster.folder / "bad").unlink()
    cluster.run(*check)

    assert "its maintenance reservation keeps jobs off it" in cluster.wait_for_event("node.resumed").text
    assert "The node is back in service." in succeeds(cluster, "release", "n1")


@pytest.mark.slow
def test_an_array_task_has_one_name_in_all_events(make_cluster):
    cluster = make_cluster(nodes=2)
    job = cluster.submit(f"srun {sys.executable} -u {JOBS / 'ailing.py'} 1", "--array=7")
    cluster.wait_for_output(job, "did step 5\n")

    cluster.break_gpu("contained-ecc")

    assert f"job {job}_7's snapshot" in cluster.wait_for_event("job.flushed").text
    assert cluster.wait_for_event("job.resumed", "n2").text.startswith(f"Job {job}_7 finished its first step")


@pytest.mark.slow
def test_a_fault_during_maintenance_neither_ends_it_nor_is_released_with_it(make_cluster):
    cluster = make_cluster(nodes=2)
    succeeds(cluster, "evacuate", "n1", "--reason", "fans")

    cluster.break_gpu("contained-ecc")
    cluster.wait_for_event("node.drain-not-ours")
    succeeds(cluster, "fault", "1", "--nodes", "n1", "--action", "drain", "--reason", "it is slow")
    cluster.wait_until_settled()

    assert (cluster.drain_reason(), cluster.resets()) == ("evacuated: fans", [1, 0, 0, 0])
    assert out(cluster)["n1"]["needs_person"] and "it is slow" in out(cluster)["n1"]["reason"]
    for _ in range(2):  # as for a straggler among the others
        assert "it is slow" in head(cluster, "release", "n[1-2]").stderr
    assert cluster.drain_reason().startswith("slurmrecover: Site check on GPU 1")
    succeeds(cluster, "release", "n1")
    assert cluster.drain_reason() == ""


@pytest.mark.slow
def test_a_node_that_needs_only_a_reboot_is_listed_with_that_advice(make_cluster):
    cluster = make_cluster(nodes=2)
    cluster.break_gpu("off-the-bus")

    wait_for(lambda: "scontrol reboot" in out(cluster).get("n1", {}).get("next", ""))
    cluster.output("scontrol", "reboot", "n1")

    cluster.wait_for_event("node.resumed")


@pytest.mark.slow
def test_a_reboot_that_maintenance_has_put_off_follows_its_release(make_cluster):
    cluster = make_cluster(nodes=2, actions={"reboot": True})
    succeeds(cluster, "evacuate", "n1", "--reason", "fans")
    cluster.break_gpu("off-the-bus")
    cluster.wait_for_event("alert.stays-out")
    assert (cluster.drain_reason(), cluster.reboots("n1")) == ("evacuated: fans", 0)

    said = head(cluster, "release", "n1").stderr

    wait_for(lambda: not cluster.drain_reason(), 90)
    assert cluster.reboots("n1") == 1, said


@pytest.mark.slow
def test_a_heterogeneous_job_has_a_keeper_for_each_part_and_is_not_moved_by_one_of_them(make_cluster):
    cluster = make_cluster(nodes=3)
    parts = [
        f"mkdir {n}; srun --het-group={n} --chdir={n} {sys.executable} -u {JOBS / 'ailing.py'} 1 &" for n in (0, 1)
    ]
    lines = ["#!/bin/sh", "#SBATCH --gres=gpu:4 -o het.out", "#SBATCH hetjob", "#SBATCH --gres=gpu:4", *parts, "wait"]
    (cluster.folder / "het.sh").write_text("\n".join(lines))
    cluster.output("sbatch", "het.sh")
    wait_for(lambda: cluster.read("het.out").count("did step 5\n") == 2)

    assert "stays on n1: a heterogeneous job needs" in succeeds(cluster, "evacuate", "n1", "--reason", "fans")

    assert [len(list(cluster.folder.glob(f"nodes/{node}/run/keepers/*.sock"))) for node in ("n1", "n2")] == [1, 1]
    assert "not a job of yours" not in cluster.read("het.out")


@pytest.mark.slow
def test_an_evacuation_during_a_release_stands(make_cluster):
    check = "/run/sandbox/bin/ssh n1 'touch /run/sandbox/began; until [ -e /run/sandbox/go ]; do sleep 0.1; done'"
    cluster = make_cluster(nodes=2, repair={"check": check})
    succeeds(cluster, "evacuate", "n1", "--reason", "fans")
    cluster.run("sh", "-c", "slurmrecover release n1 > released 2>&1 &", node="n2")
    wait_for((cluster.folder / "began").exists)
    time.sleep(1)  # Slurm dates a reason in whole seconds

    succeeds(cluster, "evacuate", "n1", "--reason", "fans")
    (cluster.folder / "go").touch()

    wait_for(lambda: "Error: n1: It stays out" in cluster.read("released"))
    assert cluster.drain_reason() == "evacuated: fans"


@pytest.mark.slow
def test_a_fault_that_hits_a_job_during_its_evacuation_goes_on_its_record(make_cluster):
    cluster = make_cluster(nodes=2)
    job = start_saving(cluster)
    (cluster.folder / "stall").touch()
    cluster.wait_for_output(job, "stalling")
    cluster.run("sh", "-c", "slurmrecover evacuate n1 --reason fans >/dev/null 2>&1 &", node="n2")
    cluster.wait_for_event("job.told")

    cluster.break_gpu("contained-ecc")

    cluster.wait_for_event("job.restarted")
    assert "the hardware or its driver" in succeeds(cluster, "explain", job)


@pytest.mark.slow
def test_an_evacuation_outlasts_a_power_cut_and_is_released_at_once_after_it(make_cluster):
    cluster = make_cluster(nodes=2, stateless=True)
    succeeds(cluster, "evacuate", "n1", "--reason", "fans")
    time.sleep(2)  # Slurm compares a boot with the node's last answer in whole seconds

    cluster.reboot("n1")

    assert out(cluster)["n1"]["kind"] == "maintenance"
    succeeds(cluster, "release", "n1")
    assert cluster.nodes_of_run(cluster.start("--nodelist=n1"), 0) == ["n1"]


def test_each_way_for_a_node_to_be_out_is_listed(make_cluster):
    cluster = make_cluster(nodes=1, listed_nodes=4)
    names = cluster.plan.listed_names
    cluster.start()
    cluster.reboot_through_slurm("Reason=new kernel")
    for name, state in zip(names, ("DOWN", "FAIL", "UNDRAIN", "UNDRAIN"), strict=True):
        cluster.output("scontrol", "update", f"NodeName={name}", f"State={state}", "Reason=no power")
    when = ("StartTime=now", "Duration=60", "Users=root", "Flags=MAINT")
    cluster.output("scontrol", "create", "Reservation=cables", f"Nodes={names[2]}", *when)

    assert {node: (each["state"], each["reason"]) for node, each in out(cluster).items()} == {
        "n1": ("rebooting", "new kernel"),
        names[0]: ("down", "no power"),
        names[1]: ("drained", "no power"),
        names[2]: ("reserved", "the reservation cables"),
    }
    refused = head(cluster, "release", "n1")
    assert refused.returncode == 1 and "slurmrecover did not drain it (new kernel)" in refused.stderr


def test_a_failing_site_check_moves_a_job_and_its_passing_returns_the_node(make_cluster):
    cluster = make_cluster(nodes=2)
    write_check(cluster)
    job = start_saving(cluster)
    check = ["slurmrecover", "fault", "/scratch", "--action", "drain", "--still-works", "--", f"{INSIDE}/check"]
    assert cluster.output(*check) == ""
    (cluster.folder / "bad-n1").write_text("Stale file handle")

    assert cluster.run(*check).returncode == 1

    cluster.wait_for_output(job, "run 1 did")
    assert_no_step_redone(cluster, job)
    assert cluster.drain_reason().startswith("slurmrecover: Site check on the node (/scratch): Stale file handle;")
    assert "already open" in cluster.run(*check).stdout and len(cluster.events_of("alert.stays-out")) == 1
    assert not out(cluster)["n1"]["needs_person"]
    (cluster.folder / "bad-n1").unlink()
    cluster.output(*check)
    cluster.wait_for_event("node.resumed")
    (cluster.folder / "bad-n1").write_text("Stale file handle")
    assert "Drained the node" in cluster.run(*check).stdout
    cluster.wait_until_settled()
    (cluster.folder / "bad-n1").unlink()
    assert "failed again on probation" in cluster.output(*check)
    succeeds(cluster, "release", "n1")

    plain = cluster.start("--exclude=n2")
    for slip, refusal in (("9", "has no GPU '9'"), ("gpu1", "has no GPU 'gpu1'"), ("n2", "names a node")):
        assert refusal in cluster.run("slurmrecover", "fault", slip, "--action=drain", "--reason=x").stderr
    succeeds(
        cluster,
        "fault",
        cluster.gpus("n1")[0].uuid,
        "--nodes=n1",
        "--action=reset-gpu",
        "--reason=level 2 fails",
        "--name=DCGM",
    )

    cluster.wait_for_run(plain, 1)
    assert cluster.resets() == [1, 0, 0, 0]
    assert "level 2 fails (DCGM)" in succeeds(cluster, "explain", plain)
    assert cluster.status().gpus[0].probation_ends


def test_the_gpu_test_runs_on_demand_and_by_schedule_and_a_bare_resume_raises_an_alert(make_cluster):
    cluster = make_cluster(nodes=3, repair=CHECK)
    write_check(cluster)
    cluster.start("--nodelist=n3")
    (cluster.folder / "bad-n2").write_text("busbw is 12 GB/s")

    done = head(cluster, "verify", "n[1-3]", "--json")

    assert (done.returncode, [each["passed"] for each in lines(done.stdout)]) == (1, [True, False, False])
    assert "n3: The node was not tested: a job is on the node" in done.stderr
    assert "busbw is 12 GB/s" in cluster.drain_reason("n2") and list(out(cluster)) == ["n2"]

    cluster.wait_until_settled("n2")
    cluster.output("scontrol", "update", "NodeName=n2", "State=RESUME")
    cluster.start("--nodelist=n2")
    cluster.wait_for_event("alert.resumed-unrepaired", "n2", saying="busbw is 12 GB/s")

    for node in ("n1", "n3"):
        cluster.reconfigure(node, repair=CHECK | {"check_interval": 1})
    cluster.wait_for_event("health.test-passed", times=3)
    assert not cluster.read("checked-n3")


def test_a_stateless_node_goes_through_a_reboot_and_a_quarantine(make_cluster):
    cluster = make_cluster(nodes=2, stateless=True, actions={"reboot": True}, budgets={"reboots": 1})
    cluster.output("scontrol", "update", "NodeName=n1", "Comment=rack 7")

    cluster.break_gpu("off-the-bus", cure="reboot")

    cluster.wait_for_event("node.resumed")
    assert (cluster.reboots("n1"), cluster.events()[0].code, out(cluster)) == (1, "daemon.recalled", {})

    cluster.break_gpu("off-the-bus", gpu=1, cure="reboot")  # which only the Comment knows to be one too many
    wait_for(lambda: "quarantined" in cluster.drain_reason())
    cluster.reboot("n1")

    cluster.wait_for_event("daemon.recalled")
    [status] = lines(succeeds(cluster, "status", "n1", "--json"))
    assert [each["condition"] for each in status["gpus"]] == ["no open fault", "kept-out", *["no open fault"] * 2]
    assert "budget of reboots" in succeeds(cluster, "report", "n1") and out(cluster)["n1"]["kind"] == "quarantine"
    succeeds(cluster, "release", "n1")
    assert (cluster.reboots("n1"), out(cluster)) == (2, {})

    def comment():
        return cluster.output("sinfo", "--noheader", "--nodes=n1", "--Format=Comment:0")

    wait_for(lambda: '"repair"' not in comment())
    assert comment().startswith("rack 7 slurmrecover:v1:")


@pytest.mark.slow
def test_a_stateless_node_that_crashes_returns_within_its_budget(make_cluster):
    cluster = make_cluster(nodes=1, stateless=True, actions={"return_rebooted": True}, budgets={"reboots": 1})
    for code in ("node.resumed", "alert.left-down"):
        time.sleep(3)  # Slurm compares a boot with the node's last answer in whole seconds
        cluster.reboot("n1")
        cluster.wait_for_event(code)


def test_an_owner_who_asked_slurm_for_mail_hears_of_a_recovery_and_a_hold(make_cluster, tmp_path):
    mailer = tmp_path / "mailer"
    mailer.write_text(f'#!/bin/sh\necho "$3 $2" >> {tmp_path}/mails\n')
    mailer.chmod(0o755)
    (tmp_path / "mails").touch()
    cluster = make_cluster(nodes=2, slurm_conf=["SchedulerParameters=batch_sched_delay=0", f"MailProg={mailer}"])
    job = cluster.start("--mail-type=FAIL", "--mail-user=ada@example.org")
    silent = cluster.start("--nodelist=n1")

    cluster.output("slurmrecover", "fault", "node", "--action=drain", "--reason=the switch is down")
    [node] = cluster.wait_for_run(job, 1)
    cluster.wait_for_sleepers()
    cluster.break_gpu("contained-ecc", node=node)

    wait_for(lambda: "is held" in (tmp_path / "mails").read_text())
    requeued, held = re.findall(".*slurmrecover.*", (tmp_path / "mails").read_text())
    assert re.match(rf"ada@example.org .* job {job} was requeued; .* the switch is down", requeued)
    assert re.match(rf"ada@example.org .* job {job} is held after .*scontrol release {job}", held)
    assert sorted(cluster.output("squeue", "--noheader", "--format=%i").split()) == [job, silent]


def test_events_are_followed_across_a_stateless_nodes_reboot(make_cluster):
    cluster = make_cluster(nodes=2, stateless=True)
    note = ["slurmrecover", "fault", "node", "--action=none", "--reason"]
    cluster.output(*note, "first")
    cluster.run("sh", "-c", "slurmrecover events n1 --follow > followed 2>&1 &", node="n2")
    wait_for(lambda: "first" in cluster.read("followed"))

    cluster.reboot("n1")
    cluster.output(*note, "second")

    wait_for(lambda: "second" in cluster.read("followed"))
    assert cluster.read("followed").count("first") == 1
