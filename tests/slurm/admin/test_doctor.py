import json
import subprocess

import pytest
from cluster import WALL_CLOCK

pytestmark = pytest.mark.extended

WELL = ("PrologFlags=Alloc", "KillOnBadExit=1", "JobRequeue=0", "SchedulerParameters=batch_sched_delay=0")


def complaints(cluster, *before):
    done = cluster.run(*before, "slurmrecover", "doctor", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == (not report["passed"])
    assert all(bool(each["fix"]) == (each["level"] != "ok") for each in report["findings"])
    found = {}
    for each in report["findings"]:
        if each["level"] != "ok":
            found[each["check"]] = f"{found.get(each['check'], '')}{each['level']}: {each['text']} {each['fix']}\n"
    # These depend on where the tests run, and as whom.
    return {check: text for check, text in found.items() if check not in ("state", "keepers") and "as root" not in text}


def test_a_sound_node_has_no_finding_and_each_broken_link_has_one(make_cluster, tmp_path):
    cluster = make_cluster(nodes=1, slurm_conf=WELL)
    cluster.start(script="srun sh -c 'echo n1 > ran-$SLURM_JOB_ID-0; exec sleep 1000 < /run/hardware/dev/nvidia0'")
    log_before = cluster.controller_log()
    assert complaints(cluster) == {}
    assert "update" not in cluster.controller_log().removeprefix(log_before)

    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "c.so", WALL_CLOCK], check=True)
    (cluster.folder / "bin/slurm-prolog").write_text("#!/bin/sh\n# /etc/slurmrecover/hook\n")
    (cluster.folder / "bin/slurm-epilog").write_text('#!/bin/sh\npkill -U "$SLURM_JOB_UID"\n/etc/slurmrecover/hook\n')
    (gres := cluster.folder / "gres.conf").write_text("".join(gres.read_text().splitlines(keepends=True)[1:]))
    cluster.output("slurmrecover", "pause")
    found = complaints(cluster, "env", f"LD_PRELOAD={tmp_path / 'c.so'}")

    assert found.keys() == {"prolog", "output", "epilog", "numbering", "clock", "daemon"}
    assert "make this the first command of /run/sandbox/bin/slurm-prolog" in found["prolog"].lower()
    assert "kills the job's processes before the slurmrecover hook" in found["epilog"]
    assert "gives the node 4 GPUs, but gres.conf or gpus.gres_order lists 3" in found["numbering"]
    assert "differs from the controller's by" in found["clock"] and "paused" in found["daemon"]


def test_slurms_settings_and_the_gpus_holders_are_judged_also_without_a_daemon(make_cluster):
    slow = ("SchedulerParameters=defer", "PrologEpilogTimeout=60", "CompleteWait=32")
    cluster = make_cluster(nodes=1, slurm_conf=slow, holders=("nvidia-persistenced", "nvidia_drm"))
    cluster.reconfigure(repair={"never_stop": ["nvidia-persistenced", "persistence-mode", "module:nvidia_drm"]})

    found = complaints(cluster)

    assert found.keys() == {"PrologFlags", "consent", "KillOnBadExit", "scheduler", "epilog", "reset"}
    assert all(word in found["scheduler"] for word in ("defer", "batch_sched_delay", "CompleteWait"))
    assert all(name in found["reset"] for name in ("nvidia-persiste (pid", "persistence-mode", "module:nvidia_drm"))

    cluster.reconfigure(repair={}, jobs={"consent": "recover"})
    assert complaints(cluster).keys() == found.keys() - {"reset", "consent"}

    cluster.reconfigure(repair={"holders": ["nvidia-persistenced", "module:nvidia_drm", "nvidia-dgcm"]})
    assert "lists nvidia-dgcm, which is not running" in complaints(cluster)["reset"]

    cluster.reconfigure(repair={"check": "/usr/bin/nope {gpus}"}, webhook={"url_file": "/none"})
    assert all(key in complaints(cluster)["config"] for key in ("repair.check", "webhook.url_file"))

    cluster.stop_daemon()
    (cluster.folder / "own.yaml").write_text("paths: {state: /run/journal, kernel_log: /none, driver_proc: /none}\n")
    shown = cluster.run("slurmrecover", "doctor", "--config", "own.yaml")
    problems = [line.split()[1] for line in shown.stdout.splitlines() if line.startswith("PROBLEM")]
    assert {"daemon", "log", "driver"} <= set(problems) and shown.returncode == 1
    assert "state" not in problems and "/run/journal is on tmpfs" in shown.stdout


def test_slurms_default_patience_with_a_slow_step_is_advised_against(make_cluster):
    cluster = make_cluster(nodes=1, slurm_conf=(*WELL, "UnkillableStepTimeout=60"))

    assert "UnkillableStepTimeout=120" in complaints(cluster)["UnkillableStepTimeout"]


def test_power_saving_that_lifts_drains_is_a_problem(make_cluster):
    saving = ("SuspendProgram=/bin/true", "ResumeProgram=/bin/true", "SuspendTime=600")
    strict = ("SlurmctldParameters=idle_on_node_suspend", "JobSubmitPlugins=require_timelimit")
    cluster = make_cluster(nodes=1, slurm_conf=(*WELL, *saving, *strict))

    found = complaints(cluster)

    assert found["power saving"].startswith("problem") and "SuspendExcStates=DRAIN" in found["power saving"]
    assert "job_submit" in found
