import contextlib
import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tools
from cluster import Cluster, wait_for
from users import AS_ORDINARY_USER, run_with_open_checkout

from slurmrecover.sandbox.plan import HOLDERS, Plan

PID_NAMESPACE = "readlink /proc/self/ns/pid"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
RELOAD = "modprobe -r nvidia_uvm && modprobe -r nvidia_peermem && modprobe -r nvidia && modprobe nvidia_uvm"


@pytest.fixture
def make_bare_node(tmp_path):
    """One node whose daemon is stopped, and would not act after a reboot either."""
    with contextlib.ExitStack() as running:

        def make(**how):
            plan = Plan(nodes=1, reset_seconds=0, settings={"mode": "observe"}, **how)
            cluster = running.enter_context(Cluster(tmp_path / "sandbox").running(plan))
            cluster.stop_daemon()
            return cluster

        yield make


def ask_nvml(cluster, gpu, calls):
    start = f"from pynvml import *; nvmlInit(); h = nvmlDeviceGetHandleByUUID('{cluster.gpus('n1')[gpu].uuid}')"
    return cluster.output(sys.executable, "-c", f"{start}; print({calls})")


def processes_in(namespace):
    found = []
    for link in Path("/proc").glob("[0-9]*/ns/pid"):
        try:
            if os.readlink(link) == namespace and "State:\tZ" not in (link.parents[1] / "status").read_text():
                found.append(link)
        except OSError:
            continue
    return found


OWNER = """
import pathlib, sys
from slurmrecover.sandbox.cluster import Plan, Sandbox
with Sandbox(pathlib.Path(sys.argv[1])).running(Plan(nodes=1)) as sandbox:
    print(sandbox.output("readlink", "/proc/self/ns/pid"), flush=True)
    sys.stdin.read()
"""


def test_a_sandbox_ends_with_the_program_that_runs_it_even_if_that_is_killed(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], text=True, **pipes) as owner:
        try:
            namespace = owner.stdout.readline().strip()
            assert processes_in(namespace)
            owner.kill()
            wait_for(lambda: not processes_in(namespace), 20)
        finally:
            Cluster(tmp_path).down()


@pytest.mark.extended
def test_the_commands_work_side_by_side_and_down_leaves_no_process(tmp_path, run_cli):
    first, second = tmp_path / "with space", tmp_path / ("long" * 40)
    try:
        for folder in (first, second):
            assert run_cli("sandbox", "up", folder, "--nodes", "2", "--gpus", "3").returncode == 0
        inside = ("sandbox", "exec", first, "--node", "n2", "--", "sh", "-c")

        ran = run_cli(*inside, 'echo "$(hostname) $PWD $MARK"; exit 7', cwd=tmp_path, env=os.environ | {"MARK": "kept"})
        assert (ran.returncode, ran.stdout) == (7, f"n2 {tmp_path} kept\n")
        assert run_cli(*inside, "kill -9 $$").returncode == 137
        assert run_cli(*inside, "tail -n +3 /proc/net/dev | cut -d: -f1 | grep -cE 'eth|en|wl'").stdout == "0\n"
        assert run_cli(*inside, "sbatch --parsable --gres=gpu:3 -o /dev/null --wrap 'sleep 999'").stdout == "1\n"
        assert run_cli("sandbox", "exec", second, "--", "squeue", "--noheader").stdout == ""
        assert "already running" in run_cli("sandbox", "up", first).stderr
        assert "n1 to n2" in run_cli("sandbox", "fault", first, "--node", "n9", "--gpu", "0", "app-error").stderr
        assert "0 to 2" in run_cli("sandbox", "fault", first, "--node", "n1", "--gpu", "3", "app-error").stderr

        run_cli(*inside, "setsid sleep 999 >/dev/null 2>&1 &")
        namespace = run_cli(*inside, PID_NAMESPACE).stdout.strip()
        assert len(processes_in(namespace)) > 8
        assert run_cli("sandbox", "down", first).returncode == 0
        assert processes_in(namespace) == []
        assert "No sandbox of yours is running" in run_cli(*inside, "true").stderr
        assert run_cli("sandbox", "exec", second, "--", "sinfo").returncode == 0
        assert run_cli("sandbox", "up", first, "--nodes", "1").returncode == 0
    finally:
        for folder in (first, second):
            run_cli("sandbox", "down", folder)


def test_timers_are_slurms_defaults_and_the_three_numberings_differ(make_cluster):
    cluster = make_cluster(nodes=1, slurm_conf=None)
    shown = " ".join(cluster.output("scontrol", "show", "config").split())
    assert "KillWait = 30 sec" in shown and "SchedulerParameters = (null)" in shown and "cred_expire" not in shown

    listing = (
        "import json, pynvml as n; n.nvmlInit(); handles = map(n.nvmlDeviceGetHandleByIndex, range(4));"
        "print(json.dumps([[n.nvmlDeviceGetUUID(h), n.nvmlDeviceGetMinorNumber(h)] for h in handles]))"
    )
    gres_index = {each.gpu.uuid: each.gpu.index for each in cluster.status().gpus}
    for nvml_index, (uuid, minor) in enumerate(json.loads(cluster.output(sys.executable, "-c", listing))):
        assert len({nvml_index, minor, gres_index[uuid]}) == 3


def test_a_jobs_orphans_die_with_it_and_a_gpu_in_use_refuses_a_reset(make_cluster):
    cluster = make_cluster(nodes=1)
    job = cluster.start(script="(setsid sleep 987 &); echo n1 > ran-$SLURM_JOB_ID-0; sleep 1000")
    cluster.stop_daemon()
    held, free = (gpu.uuid for gpu in cluster.gpus("n1")[:2])

    assert "In use by another client" in cluster.run("nvidia-smi", "--gpu-reset", "-i", held).stdout
    assert cluster.run("nvidia-smi", "--gpu-reset", "-i", free).returncode == 0
    assert cluster.processes("987")
    cluster.output("scancel", job)
    wait_for(lambda: not cluster.processes("987"))


@pytest.mark.extended
def test_each_holder_blocks_a_reset_and_is_back_after_a_reboot(make_bare_node):
    cluster = make_bare_node(holders=HOLDERS)
    uuid = cluster.gpus("n1")[0].uuid
    holders = [
        ("systemctl stop nvidia-persistenced", "systemctl start nvidia-persistenced.service"),
        (f"nvidia-smi -i {uuid} -pm 0", f"nvidia-smi -i {uuid} -pm 1"),
        ("modprobe -r nvidia_drm", "modprobe nvidia_drm"),
        ("exec 7<&-", "exec 7< /run/hardware/dev/nvidia2"),
    ]
    look = (
        "systemctl is-active --quiet nvidia-persistenced; echo $?; cat /proc/[0-9]*/comm | grep -cx nvidia-persiste; "
        f"nvidia-smi -i {uuid} --query-gpu=persistence_mode --format=csv,noheader; "
        "ls /run/hardware/sys/module | grep drm; true"
    )
    reset = f"nvidia-smi --gpu-reset -i {uuid}"

    cluster.output("sh", "-ec", "; ".join(release for release, _ in holders))
    assert cluster.output("sh", "-c", look).split() == ["3", "0", "Disabled"]
    for release, restore in holders:
        assert "In use by another client" in cluster.output("sh", "-c", f"{restore}; {reset}; {release}")
    cluster.output("sh", "-c", reset)
    assert cluster.resets() == [1, 0, 0, 0]

    cluster.reboot("n1")
    assert cluster.output("sh", "-c", look).split() == ["0", "1", "Enabled", "nvidia_drm"]


def test_volta_resets_only_whole_pairs(make_bare_node):
    cluster = make_bare_node(generation="volta")
    first, second, third, _ = cluster.gpus("n1")

    refused = cluster.run("nvidia-smi", "--gpu-reset", "-i", f"{first.uuid},{third.uuid}")
    cluster.output("nvidia-smi", "--gpu-reset", "-i", f"{first.uuid},{second.uuid}")

    assert refused.returncode == 255 and "reset together" in refused.stdout
    assert cluster.resets() == [1, 1, 0, 0]
    assert ask_nvml(cluster, 1, "nvmlDeviceGetArchitecture(h), nvmlDeviceGetSerial(h)") == f"5 {second.serial}"


@pytest.mark.extended
def test_a_fault_outlasts_the_remedies_weaker_than_its_cure(make_bare_node):
    cluster = make_bare_node()
    for gpu, cure in enumerate(["reload", "reboot", "never"]):
        cluster.break_gpu("contained-ecc", gpu=gpu, cure=cure)
    cluster.break_gpu("nvlink-dead", gpu=3, cure="reload")

    def advice():
        return [gpu.recovery_action for gpu in cluster.gpus("n1")]

    cluster.output("nvidia-smi", "--gpu-reset")
    assert (advice(), ask_nvml(cluster, 3, "nvmlDeviceGetNvLinkState(h, 0)")) == ([1, 1, 1, 0], "0")
    cluster.output("sh", "-c", RELOAD)
    assert (advice(), ask_nvml(cluster, 3, "nvmlDeviceGetNvLinkState(h, 0)")) == ([0, 1, 1, 0], "1")
    cluster.reboot("n1")
    assert advice() == [0, 0, 1, 0]
    assert {(gpu.resets, gpu.reloads) for gpu in cluster.gpus("n1")} == {(1, 1)}


def test_the_driver_unloads_with_its_last_module_unless_something_uses_it(make_bare_node):
    cluster = make_bare_node()
    unload = "modprobe -r nvidia_uvm; modprobe -r nvidia"
    client = f"import os, pynvml; pynvml.nvmlInit(); os.system(f'ls -l /proc/{{os.getpid()}}/fd; {unload}')"

    assert "Module nvidia is in use" in cluster.run("modprobe", "-r", "nvidia").stderr
    cluster.output("modprobe", "-r", "nvidia_peermem")
    held = cluster.run(sys.executable, "-c", client)
    assert held.stdout.count("/run/hardware/dev/nvidia") == 4 and "Module nvidia is in use" in held.stderr

    cluster.output("sh", "-c", "modprobe nvidia_uvm && modprobe -r nvidia_uvm")
    assert cluster.run("nvidia-smi").returncode == 9
    assert "DriverNotLoaded" in cluster.run(sys.executable, "-c", client).stderr


def test_slurm_reboots_one_node_and_takes_it_back(make_cluster):
    cluster = make_cluster(nodes=2)
    bystander = cluster.start("--nodelist=n2")
    before = [cluster.output("cat", BOOT_ID, node=node) for node in ("n1", "n2")]
    cluster.output("sh", "-c", "mkdir /run/slurmrecover/stale; setsid sleep 987 >/dev/null 2>&1 &")

    cluster.reboot_through_slurm("nextstate=resume")

    wait_for(lambda: cluster.reboots("n1"))
    assert cluster.wait_for_run(cluster.start("--nodelist=n1"), 0) == ["n1"]
    after = [cluster.output("cat", BOOT_ID, node=node) for node in ("n1", "n2")]
    assert after[0] not in before and after[1] == before[1] != Path(BOOT_ID).read_text().strip()
    assert not cluster.processes("987") and not (cluster.folder / "nodes/n1/run/stale").exists()
    assert (cluster.reboots("n1"), cluster.reboots("n2"), cluster.field(bystander, "State")) == (1, 0, "RUNNING")


@pytest.mark.extended
def test_a_node_that_was_off_comes_back_with_a_new_gpu_and_whole_memory(make_bare_node, run_cli):
    cluster = make_bare_node()
    cluster.start()
    cluster.break_gpu("off-the-bus", gpu=1)
    cluster.break_gpu("remap-failure", gpu=2)
    old = cluster.gpus("n1")[2]
    cluster.output("sh", "-c", "printf 0x5f3c210400x7000 > /run/hardware/sys/devices/system/memory/soft_offline_page")

    def page_flags():
        with (cluster.folder / "nodes/n1/hardware/kpageflags").open("rb") as flags:
            return struct.unpack("<Q", os.pread(flags.fileno(), 8, 8 * 0x5F3C21))[0]

    assert (cluster.offlined_pages("n1"), page_flags()) == ([7, 0x5F3C21], 1 << 19)
    cluster.power_off("n1")
    assert not cluster.processes("1000") and not cluster.processes("slurmd")
    time.sleep(2)  # Slurm notices only a boot in a later second than the node's last answer

    assert run_cli("sandbox", "reboot", cluster.folder, "--node", "n1", "--swap-gpu", "2").returncode == 0
    _, found_again, new, _ = cluster.gpus("n1")
    assert not found_again.lost and not new.remap_failed and new.uuid != old.uuid and new.serial != old.serial
    assert new.uuid in [each.gpu.uuid for each in cluster.status().gpus]
    assert (cluster.offlined_pages("n1"), page_flags()) == ([], 0)
    wait_for(lambda: "unexpectedly rebooted" in cluster.drain_reason())


def test_the_controller_comes_back_with_its_jobs(make_bare_node):
    cluster = make_bare_node()
    job = cluster.start()

    cluster.stop_controller()
    assert "DOWN" in cluster.run("scontrol", "ping").stdout
    cluster.start_controller()

    assert cluster.field(job, "State") == "RUNNING"


def test_an_ordinary_user_reboots_a_node():
    sandbox = f"{sys.executable} -m slurmrecover sandbox"
    look = f'{sandbox} exec $d -- sh -c "cat {BOOT_ID}; systemctl is-active nvidia-persistenced"'
    script = (
        f'd=$(mktemp -d); trap "{sandbox} down $d; rm -r $d" EXIT; '
        f"{sandbox} up $d --nodes 1 --holder nvidia-persistenced >&2; {look}; {sandbox} reboot $d --node n1; {look}"
    )
    ran = run_with_open_checkout(f"{AS_ORDINARY_USER} sh -ec '{script}'")

    assert ran.returncode == 0, ran.stdout + ran.stderr
    before, _, after, service = ran.stdout.split()
    assert before != after and service == "active"


def test_a_folder_with_someone_elses_files_is_refused(tmp_path, run_cli):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/precious").touch()

    assert "choose an empty folder" in run_cli("sandbox", "up", tmp_path).stderr
    assert (tmp_path / "bin/precious").exists()


def test_a_wrong_line_for_slurm_is_named(tmp_path, run_cli):
    ran = run_cli("sandbox", "up", tmp_path, "--slurm-conf", "Foo=1")

    assert ran.returncode == 1 and "slurmctld did not start" in ran.stderr and "Foo" in ran.stderr


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("echo 0 > /proc/sys/user/max_user_namespaces", "needs user namespaces, which are disabled"),
        ("mount --bind /dev/null /proc/version", "where parts of /proc are covered"),
    ],
    ids=["no user namespaces", "a container's /proc"],
)
def test_refusal_where_its_namespaces_cannot_be_made(tmp_path, obstacle, words):
    # The obstacle belongs to the namespaces that this makes, not to the machine.
    script = (
        f"{obstacle} && "
        f"exec setpriv --inh-caps=-all --ambient-caps=-all {sys.executable} -m slurmrecover sandbox up {tmp_path}"
    )
    user = ["--map-user=65534", "--map-group=65534"] if os.getuid() == 0 else ["--map-current-user"]
    ran = subprocess.run(
        ["unshare", *user, "--mount", "--keep-caps", "sh", "-c", script], capture_output=True, text=True
    )

    assert ran.returncode == 1
    assert words in ran.stderr and "Traceback" not in ran.stderr


def test_the_demo_as_an_ordinary_user():
    ran = run_with_open_checkout(f"{AS_ORDINARY_USER} sh -c 'id -u; {sys.executable} -m slurmrecover demo'")

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert not ran.stdout.startswith("0\n")
    words = " ".join(ran.stdout.split())
    assert "Drained the node" in words and "resumed after step" in words and "bit-identical" in words


@pytest.mark.slow
def test_the_demo_from_the_wheel(wheel_venv):
    assert_demo_passes_from(wheel_venv)


@pytest.mark.slow
def test_the_demo_from_a_git_url(tmp_path):
    assert_demo_passes_from(tools.installed_from(f"git+{tools.ROOT.as_uri()}", tmp_path / "venv"))


def assert_demo_passes_from(venv):
    (venv / "share").symlink_to(Path(sys.prefix, "share"))  # spares unpacking Slurm again
    ran = subprocess.run([venv / "bin/slurmrecover", "demo"], capture_output=True, text=True, cwd="/")

    assert ran.returncode == 0 and "bit-identical" in ran.stdout, ran.stdout + ran.stderr


@pytest.mark.slow
def test_the_demo_with_torch(run_cli):
    ran = run_cli("demo", "--torch")

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "training on n[2-3]" in ran.stdout and "bit-identical" in ran.stdout
