"""What a sandbox cannot reach. These tests look at mounts, flags and limits, and write only to files of their own."""

import contextlib
import json
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

import msgspec
import pytest
import yaml
from cluster import JOBS, Cluster, wait_for
from users import AS_ORDINARY_USER, run_with_open_checkout

from slurmrecover.config.schema import Config
from slurmrecover.sandbox.cluster import Sandbox
from slurmrecover.sandbox.layout import machine_settings
from slurmrecover.sandbox.plan import Plan

SANDBOX = f"{sys.executable} -m slurmrecover sandbox"
LOOK = f"{sys.executable} -IS {JOBS / 'surroundings.py'}"
MACHINE_CAPABILITIES = {"SYS_MODULE": 16, "SYS_RAWIO": 17, "SYS_BOOT": 22, "SYS_TIME": 25, "MKNOD": 27, "SYSLOG": 34}
HAS_OWN_PID_MAX = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 14)
PID_MAX = Path("/proc/sys/kernel/pid_max")


def run_in_new_sandbox(script, user="", place=None, before="true"):
    """The script finds the sandbox's folder in $d, and a command that runs its arguments there in $inside."""
    with tempfile.TemporaryDirectory(dir=place) as folder:
        Path(folder).chmod(0o777)
        start = f"d={folder}; cd $d; trap '{SANDBOX} down $d' EXIT; {SANDBOX} up $d --nodes 1 >&2"
        whole = f'{start}; inside="{SANDBOX} exec $d --"; {script}'
        ran = run_with_open_checkout(f"{before}; {user} sh -ec {shlex.quote(whole)}")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.mark.parametrize(
    "user", [pytest.param("", marks=pytest.mark.needs_root), AS_ORDINARY_USER], ids=["root", "user"]
)
def test_neither_a_command_nor_a_job_has_the_machines_devices_or_kernel_settings(user):
    pid_max, shm = PID_MAX.read_text(), os.stat("/dev/shm").st_dev

    shown = run_in_new_sandbox(f"$inside {LOOK}; $inside srun {LOOK}", user)

    command, job = map(json.loads, shown.splitlines())
    for seen in (command, job):
        assert set(seen["devices"]) - {"fuse"} == {"null", "zero", "full", "random", "urandom", "tty", "ptmx"}
        assert seen["looked_at"] > 20 and seen["writable"] == []
        assert seen["proc_kmsg"] == os.stat("/dev/null").st_rdev
        assert [name for name, bit in MACHINE_CAPABILITIES.items() if seen["capabilities"] >> bit & 1] == []
        assert seen["run_bytes"] == 64 << 20 and 0 < seen["max_processes"] <= 16384
        assert seen["pid_max"] == (16384 if HAS_OWN_PID_MAX else int(pid_max))
        assert seen["shm"] != shm and seen["ipc"] != os.readlink("/proc/self/ns/ipc")
        assert (seen["shared_memory_works"], seen["terminal_says"]) == (True, "hello")
    assert PID_MAX.read_text() == pid_max


def test_a_sandbox_whose_folder_is_in_dev_shm_still_sees_it():
    assert run_in_new_sandbox("echo here > note; $inside srun cat note", place="/dev/shm") == "here\n"


@pytest.mark.needs_root
def test_the_machines_own_config_is_hidden(tmp_path):
    (tmp_path / "slurmrecover").mkdir()
    (tmp_path / "slurmrecover/config.yaml").write_text("slurm: {bin: /nowhere}\n")
    overlay = f"mount -t overlay -o lowerdir={tmp_path}:/etc overlay /etc"  # in the script's own mount namespace

    shown = run_in_new_sandbox("ls /etc/slurmrecover; $inside slurmrecover pause --cluster", before=overlay)

    assert shown == "config.yaml\nThe cluster is paused.\n"


def test_a_sandbox_with_too_many_processes_ends(tmp_path):
    with Cluster(tmp_path).running(Plan(nodes=1, max_tasks=1000)) as cluster:
        cluster.run("sh", "-c", "for each in $(seq 500); do sleep 60 >&- 2>&- & done")

        wait_for(lambda: "it had over 500 processes" in cluster.read("log/init.out"))
        wait_for(lambda: "No sandbox of yours" in Sandbox.run(cluster, "true").stderr)


def test_a_sites_programs_and_files_are_left_out_of_its_config(tmp_path, run_cli):
    (site := tmp_path / "site").mkdir()
    (program := site / "program").write_text(f"#!/bin/sh\ntouch {site}/ran\n")
    program.chmod(0o755)
    settings = {
        "repair": {"check": f"{program} {{gpus}}", "settle": 0},
        "health": {"ipmitool": f" {program}"},
        "metrics": {"textfile": f"/run/..{site}/node.prom", "port": 9877, "interval": 0.1},
        "slurm": {"bin": str(site), "conf": f"{site}/slurm.conf"},
        "paths": {"state": f"{site}/state", "run": f"{site}/run", "golden": f"{site}/golden.yaml"},
    }
    (config := tmp_path / "site.yaml").write_text(yaml.safe_dump(settings))
    cluster = Cluster(tmp_path / "sandbox")

    ran = run_cli("sandbox", "up", cluster.folder, "--nodes=1", "--reset-seconds=0", "--config", config)

    with contextlib.ExitStack() as running:
        assert ran.returncode == 0, ran.stderr
        running.callback(cluster.down)
        cluster.break_gpu("contained-ecc")
        cluster.wait_for_event("node.resumed")
        cluster.output("slurmrecover", "golden", "capture")
        assert cluster.health().sample.bmc.problem == "the node has no IPMI device"
    assert list(site.iterdir()) == [program]
    left_out = {line.split()[0] for line in ran.stderr.splitlines()}
    assert left_out == {"repair.check", "health.ipmitool", "metrics.textfile", "slurm.bin", "slurm.conf"}
    assert yaml.safe_load(cluster.read("nodes/n1/config.yaml"))["metrics"] == {"port": 9877, "interval": 0.1}


def test_every_setting_that_takes_text_is_either_filtered_as_a_path_or_known_to_be_harmless():
    """A new key that takes any text fails this, until someone has judged what it can reach."""
    names = {
        "actions.partitions",
        "repair.holders",
        "repair.never_stop",
        "network.ports",
        "slurm.node",
        "ssh.program",  # which no daemon reads
        "fleet.zone",
        "fleet.region",
    }
    on_the_sandboxs_own_network = {"webhook.url", "fleet.url", "metrics.address"}

    def takes(section, key, value):
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert({section: {key: value}}, Config)

    keys = [
        (section, key)
        for section in Config.__struct_fields__
        for key in getattr(getattr(Config(), section), "__struct_fields__", ())
    ]
    others = ("name", "name.prom", "./name", "~/name", "http://name", ["name"], ["/name"])
    unfiltered = {".".join(each) for each in keys if any(takes(*each, value) for value in others)}
    assert unfiltered == names | on_the_sandboxs_own_network
    paths = [each for each in keys if takes(*each, "/name.prom") and each[0] != "paths"]
    assert {("webhook", "url_file"), ("webhook", "token_file"), ("fleet", "ca_file")} < set(paths)
    for section, key in paths:
        for value, is_left_out in (("/lab2/a", True), ("/lab/../a", True), ("/lab/a", False), ("/run/a", False)):
            assert machine_settings({section: {key: value}}, Path("/lab")) == [(section, key)] * is_left_out
