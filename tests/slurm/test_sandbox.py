import json
import os
import subprocess
import sys
from pathlib import Path

from cluster import wait_for
from users import AS_ORDINARY_USER, run_with_open_checkout

PID_NAMESPACE = "readlink /proc/self/ns/pid"


def processes_in(namespace):
    found = []
    for link in Path("/proc").glob("[0-9]*/ns/pid"):
        try:
            if os.readlink(link) == namespace and "State:\tZ" not in (link.parents[1] / "status").read_text():
                found.append(link)
        except OSError:
            continue
    return found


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


def test_a_folder_with_someone_elses_files_is_refused(tmp_path, run_cli):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/precious").touch()

    assert "choose an empty folder" in run_cli("sandbox", "up", tmp_path).stderr
    assert (tmp_path / "bin/precious").exists()


def test_a_wrong_line_for_slurm_is_named(tmp_path, run_cli):
    ran = run_cli("sandbox", "up", tmp_path, "--slurm-conf", "Foo=1")

    assert ran.returncode == 1 and "slurmctld did not start" in ran.stderr and "Foo" in ran.stderr


def test_refusal_where_user_namespaces_are_off(tmp_path):
    # The limit belongs to the user namespace that this makes, not to the machine.
    script = (
        "echo 0 > /proc/sys/user/max_user_namespaces && "
        f"exec setpriv --inh-caps=-all --ambient-caps=-all {sys.executable} -m slurmrecover sandbox up {tmp_path}"
    )
    user = ["--map-user=65534", "--map-group=65534"] if os.getuid() == 0 else ["--map-current-user"]
    ran = subprocess.run(["unshare", *user, "--keep-caps", "sh", "-c", script], capture_output=True, text=True)

    assert ran.returncode == 1
    assert "needs user namespaces, which are switched off" in ran.stderr and "Traceback" not in ran.stderr


def test_the_demo_as_an_ordinary_user():
    ran = run_with_open_checkout(f"{AS_ORDINARY_USER} sh -c 'id -u; {sys.executable} -m slurmrecover demo'")

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert not ran.stdout.startswith("0\n")
    words = " ".join(ran.stdout.split())
    assert "Drained the node" in words and "resumed after step" in words and "bit-identical" in words


def test_the_demo_with_torch(run_cli):
    ran = run_cli("demo", "--torch")

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "training on n[2-3]" in ran.stdout and "bit-identical" in ran.stdout
