"""From a fault in the sandbox to the dashboard in Chromium."""

import contextlib
import json
import re
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest
from browser import chromium, figure, follow, shown
from cluster import JOBS, wait_for
from collector import Collector, page

from slurmrecover.core.model.job_history import read_history
from slurmrecover.fleet import pages
from slurmrecover.fleet.store.database import Database
from slurmrecover.sandbox import dashboard

pytestmark = pytest.mark.extended

NAME = "<img src=x onerror=alert(1)>"


@pytest.mark.timeout(400)  # the first run unpacks Chromium
def test_a_fault_appears_and_is_followed_to_its_node_and_its_job(make_cluster, tmp_path):
    cluster = make_cluster(**dashboard.SETTINGS)
    with Collector(tmp_path / "db") as collector, chromium() as browser:
        dashboard.start_collector(cluster, tmp_path / "db")
        job = cluster.start(f"--job-name={NAME}", nodes=2, gpus=2)
        wait_for(lambda: collector.json("/now")["figures"]["in_service"] == 3)
        browser.get(collector.url)
        assert figure(browser, "out") == "0"

        began = cluster.break_gpu("remap-failure")
        cluster.wait_for_run(job, 1, nodes=2)
        took = time.time() - began
        cluster.wait_until_settled()
        wait_for(lambda: shown(browser, "#table-out .tag") == ["needs a person"])  # with no reload
        [story] = read_history(cluster.field(job, "Admin_Comment"))
        seconds = sum(story.phases.values())
        assert seconds == pytest.approx(took, abs=2) and figure(browser, "in_service") == "2"

        follow(browser, "#table-out td a")
        assert shown(browser, "h1") == ["n1"] and "NVRM: Xid" in shown(browser, "#table-faults .code")[0]
        assert [figure(browser, key) for key in ("state", "faults", "jobs")] == ["out", "1", "1"]
        wait_for(lambda: shown(browser, ".chart svg"))

        follow(browser, "#table-jobs td a")
        assert shown(browser, "h1") == [f"Job {job}"] and shown(browser, ".lead")[0].startswith(f"{NAME} · 4 GPUs on 2")
        assert figure(browser, "retries") == cluster.field(job, "RestartCnt") == "1"
        assert float(figure(browser, "seconds").split()[0]) == pytest.approx(seconds, abs=0.06)
        assert float(figure(browser, "lost_gpu_hours")) == pytest.approx(4 * seconds / 3600, rel=0.06)

        browser.get(f"{collector.url}/trends?zone=sandbox")
        assert figure(browser, "faults") == "1"
        for path in (each for each in pages.ROUTES if "{" not in each):
            browser.get(collector.url + path)
            loaded = browser.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
            assert {urlsplit(each).port for each in loaded} == {collector.port}
        assert browser.get_log("browser") == []


def test_an_outage_on_either_side_loses_nothing_and_explain_hears_from_the_collector(make_cluster, tmp_path):
    cluster = make_cluster(nodes=2, **dashboard.SETTINGS)
    job = cluster.start()
    cluster.reconfigure(mode="observe")  # which leaves no trail in the job's record
    with Collector(tmp_path / "db") as collector:

        def timeline():
            status, _ = collector.ask("/nodes/n1")
            return status == 200 and [each["text"] for each in collector.json("/nodes/n1")["tables"]["timeline"]][::-1]

        inside = dashboard.start_collector(cluster, tmp_path / "db")
        wait_for(timeline)
        cluster.output("sh", "-c", f"kill -KILL {inside}")
        cluster.break_gpu("contained-ecc")
        cluster.wait_for_event("job.requeue-withheld")
        wait_for(lambda: "Cannot send reports" in "".join(cluster.status().problems))
        told = cluster.output("slurmrecover", "explain", job, node="n2")
        assert "Could not reach the fleet collector" in told and "Xid 48" not in told
        cluster.crash_daemon()

        dashboard.start_collector(cluster, tmp_path / "db")

        wait_for(lambda: timeline() == [event.text for event in cluster.events()])
        told = cluster.output("slurmrecover", "explain", job, node="n2")
        assert "Xid 48" in told and "Would have requeued" in told and "Could not reach" not in told


WEBHOOK = "http://127.0.0.1:8099/"
BY_MUNGE = {"munge": True, "munge_socket": "/run/munge/socket"}


@contextlib.contextmanager
def watched(cluster, path, *options):
    """Yields what gives a page's figures and tables, from a collector that can ask Slurm."""
    with contextlib.closing(Database(str(path))) as database:
        dashboard.start_collector(cluster, path, *options)
        yield lambda *route, **query: page(database, *route, now=time.time(), **query)


def start_receiver(cluster):
    (cluster.folder / "token").write_text("sesame")
    (cluster.folder / "url").write_text(WEBHOOK)
    cluster.output("sh", "-c", f"setsid {cluster.python} {JOBS / 'receiver.py'} >/dev/null 2>&1 &")
    return ["--webhook-url-file=/run/sandbox/url", "--webhook-token-file=/run/sandbox/token", "--webhook-delay=0.5"]


def posted(cluster):
    lines = cluster.read("posted").split("\n")[:-1]
    return [event for line in lines for event in json.loads(line.partition("\t")[2])["events"]]


@pytest.mark.needs_root
def test_an_import_is_followed_by_daemons_that_report_by_munge_of_a_job_with_nowhere_to_run(
    make_cluster, run_cli, tmp_path
):
    (sheet := tmp_path / "faults.csv").write_text("Host,Date,Xid Code\nN1.site,2025-01-01,79\nn2,2025-03-31,48\n")
    run_cli("fleet", "import", "--db", tmp_path / "db", "--model=H100", "--fleet-size=20", sheet, check=True)
    settings = dashboard.SETTINGS | {"fleet": dashboard.SETTINGS["fleet"] | BY_MUNGE}
    cluster = make_cluster(**settings, jobs={"start_timeout": 0})
    options = ("--munge", "--munge-socket=/run/munge/socket", "--slurm-interval=0.5", *start_receiver(cluster))
    with watched(cluster, tmp_path / "db", *options) as look:
        job = cluster.start("--job-name=llama", "--account=vision", "--array=5", "--nodelist=n1")
        cluster.output("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=no power")
        cluster.output("scontrol", "update", "NodeName=n3", "State=DRAIN", "Reason=NHC: /scratch is full")
        wait_for(lambda: [each["mode"] for each in look("/nodes")[1]["nodes"]] == ["act"] * 3)
        wait_for(lambda: look("/")[0]["out"] == 2)
        assert look("/")[0]["in_service"] == 1
        assert {each["node"]: each["by"] for each in look("/")[1]["out"]} == {"n2": "root", "n3": "NHC"}
        [model] = look("/trends", range="all")[1]["model"]
        assert model["model"] == cluster.gpus("n1")[0].model != "H100" and round(model["rate"], 1) == 5.8

        serial = cluster.gpus("n1")[0].serial
        cluster.break_gpu("off-the-bus")
        cluster.wait_for_event("job.queued")
        latest = wait_for(lambda: [each for each in look("/")[1]["faults"] if each["result"] == "waiting"])[0]
        assert (latest["job"], latest["user"]) == (int(job), "root")
        assert 0 < look("/impact")[0]["lost_gpu_hours"] < look("/impact")[0]["lost_gpu_hours"]
        [found] = look("/find", q="llama")[1]["jobs"]
        assert (found["account"], found["array_id"]) == ("vision", f"{job}_5")
        [repair] = look("/repairs")[1]["queue"]
        assert (repair["serial"], repair["slot"], repair["part_number"]) == (serial, "1", "692-2G520-0200-000")

        [told] = wait_for(lambda: [each for each in posted(cluster) if each["code"] == "job.queued"])
        assert [told[key] for key in ("user", "account", "job_name", "array_id")] == [
            "root",
            "vision",
            "llama",
            f"{job}_5",
        ]
        cluster.output("scancel", job)
        wait_for(lambda: look("/")[1]["faults"][0]["result"] == "cancelled")
        assert look("/impact")[0]["retries"] == look("/")[0]["recoveries"] == 0


@pytest.mark.slow
def test_a_swapped_gpu_keeps_its_serial_and_a_cancel_during_the_wait_is_no_restart(make_cluster, tmp_path):
    cluster = make_cluster(nodes=1, **dashboard.SETTINGS)
    with watched(cluster, tmp_path / "db", "--slurm-interval=0") as look:
        job, old = cluster.start(), cluster.gpus("n1")[0].serial
        cluster.break_gpu("remap-failure")
        cluster.wait_for_event("job.released")
        wait_for(lambda: [each["result"] for each in look("/")[1]["faults"]] == ["waiting"])
        cluster.output("scancel", job)
        wait_for(
            lambda: [(each["result"], each["must_act"]) for each in look("/")[1]["faults"]] == [("cancelled", "admin")]
        )

        cluster.swap_gpu("n1", 0)
        cluster.reboot_through_slurm()
        cluster.wait_for_event("node.resumed")
        dashboard.start_collector(cluster, tmp_path / "db")  # the first went down with the node

        [replaced] = wait_for(lambda: look("/")[0]["in_service"] and look("/repairs")[1]["replaced"])
        assert (replaced["serial"], replaced["new_serial"]) == (old, cluster.gpus("n1")[0].serial)


@pytest.mark.slow
def test_nodes_leave_their_webhook_to_the_collector_and_post_by_themselves_while_it_is_away(make_cluster, tmp_path):
    def resumed():
        return sorted(each["node"] for each in posted(cluster) if each["code"] == "node.resumed")

    webhook = {"url": WEBHOOK, "token_file": "/run/sandbox/token", "delay": 0.1}
    cluster = make_cluster(nodes=2, webhook=webhook, **dashboard.SETTINGS)
    inside = dashboard.start_collector(cluster, tmp_path / "db", *start_receiver(cluster), "--webhook-delay=8")
    with Collector(tmp_path / "db") as collector:
        wait_for(lambda: collector.json("/heat")["figures"]["nodes"] == 2)

    for node in ("n1", "n2"):
        cluster.break_gpu("contained-ecc", node)

    wait_for(lambda: resumed() == ["n1", "n2"])
    assert '"node":"n[1-2]"' in cluster.read("posted") and '"version":1,"node":"n1"' not in cluster.read("posted")
    cluster.output("sh", "-c", f"kill -KILL {inside}")
    job = cluster.start("--job-name=llama", "--nodelist=n1", gpus=4)
    cluster.break_gpu("contained-ecc", gpu=1)
    wait_for(lambda: resumed() == ["n1", "n1", "n2"])
    assert {(each["job"], each["job_name"]) for each in posted(cluster) if each["job"]} == {(int(job), "llama")}
    assert len({(each["node"], each["id"]) for each in posted(cluster)}) == len(posted(cluster))


@pytest.mark.slow
def test_the_demo_shows_its_sandbox_beside_nodes_that_are_labelled_as_generated():
    command = [sys.executable, "-m", "slurmrecover", "demo", "--dashboard", "--port=0", "--generated=8"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo, chromium() as browser:
        try:
            lines = iter(demo.stdout)
            url = next(found[0] for line in lines if (found := re.search(r"http://\S+", line)))
            assert any("sandbox fault" in line for line in lines)
            browser.get(f"{url}impact?zone=sandbox")
            assert figure(browser, "retries") == "1" and "generated data" in shown(browser, "#content .notice")[0]
        finally:
            demo.terminate()
    assert demo.returncode == 0
