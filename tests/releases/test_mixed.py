"""A job and its node may be of different releases, since containers pin old libraries and sites upgrade late."""

import contextlib
import json
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from cluster import wait_for
from collector import page

from slurmrecover.fleet.store.database import Database
from slurmrecover.sandbox import dashboard
from slurmrecover.system.resources import bundled

COUNTER = Path(__file__).with_name("counter.py")


def replace_in(script, old, new):
    assert str(old) in script.read_text()
    script.write_text(script.read_text().replace(str(old), str(new)))


def swap_daemon(cluster, old_python, new_python, keeps_journal=True):
    cluster.stop_daemon()
    if not keeps_journal:  # an older release refuses a newer one's
        shutil.rmtree(cluster.folder / "nodes/n1/state")
    replace_in(cluster.folder / "bin/slurmrecover", old_python, new_python)
    cluster.restart_daemon()


def fault_and_resume(cluster, job):
    """On n2, from a step that only the keeper's flush can have written. Returns the job's interruption."""
    cluster.wait_for_output(job, "step 4 begins with 4 on n1")
    assert not list(cluster.folder.glob("ckpt/*/step-*"))

    cluster.break_gpu("contained-ecc")

    found = cluster.wait_for_output(job, r"(?s)resumed after step (\d+) .*\nstep (\d+) begins with (\d+) on n2")
    resumed, last = int(found[1]), int(re.findall(r"step (\d+) begins with \d+ on n1", found.string)[-1])
    assert int(found[2]) == int(found[3]) == resumed + 1 and resumed >= max(2, last - 3)

    def explained():
        [entry] = json.loads(cluster.output("slurmrecover", "explain", "--json", job, node="n2"))["interruptions"]
        return entry.get("resumed_step") == resumed and entry

    entry = wait_for(explained)
    (cluster.folder / "end").touch()
    return entry


def test_the_old_library_is_requeued_through_the_old_hook(make_cluster, release):
    cluster = make_cluster(nodes=2)
    for script in ("bin/slurm-prolog", "bin/slurm-epilog"):
        hook = "plugins/slurmrecover_hook.py"
        replace_in(cluster.folder / script, bundled(hook), release.source / hook)
    job = cluster.submit(f"srun {release.python} -u {COUNTER}")

    entry = fault_and_resume(cluster, job)

    assert entry["saved_step"] == entry["resumed_step"]
    assert cluster.read(f"{job}.out").count(f"library {release.source}") == 2
    assert cluster.field(job, "RestartCnt") == "1"


def test_the_old_launcher_restarts_in_place(make_cluster, release):
    cluster = make_cluster(nodes=2)
    launcher = f"{release.python} -m slurmrecover run --spares 1"
    job = cluster.submit(f"{launcher} -- srun {release.python} -u {COUNTER}", "--nodes=2", "--no-requeue")

    assert fault_and_resume(cluster, job)["launch"] == 1
    cluster.wait_for_state(job, "COMPLETED")


@pytest.mark.parametrize("is_upgraded", [False, True], ids=["old daemon", "upgraded daemon"])
def test_the_new_library_is_flushed_by_an_old_keeper(make_cluster, release, is_upgraded):
    cluster = make_cluster(nodes=2)
    swap_daemon(cluster, sys.executable, release.python, keeps_journal=False)
    job = cluster.submit(f"srun {sys.executable} -u {COUNTER}")
    cluster.wait_for_output(job, "step 1 begins")
    assert len(cluster.processes(str(release.python))) >= 2 and cluster.processes("slurmrecover.keeper")
    if is_upgraded:
        swap_daemon(cluster, release.python, sys.executable)
        assert len(cluster.processes(str(release.python))) == 1  # the keeper

    entry = fault_and_resume(cluster, job)

    assert entry["saved_step"] == entry["resumed_step"]


@pytest.mark.slow
def test_an_old_daemon_reports_to_the_new_collector(make_cluster, release, tmp_path):
    def latest():
        return [
            (each["job"], each["user"], each["result"]) for each in page(database, "/", now=time.time())[1]["faults"]
        ]

    cluster = make_cluster(nodes=2, **dashboard.SETTINGS)
    swap_daemon(cluster, sys.executable, release.python, keeps_journal=False)
    with contextlib.closing(Database(str(tmp_path / "db"))) as database:
        dashboard.start_collector(cluster, tmp_path / "db")
        job = cluster.start()

        cluster.break_gpu("contained-ecc")

        wait_for(lambda: latest() == [(int(job), f"uid {cluster.field(job, 'UserID')}", "restarted")])
