"""What the daemon tells Prometheus, a webhook and NHC."""

import json
import re

import pytest
import tools
from cluster import JOBS, wait_for
from prometheus_client.parser import text_string_to_metric_families

from slurmrecover.system.resources import bundled

pytestmark = pytest.mark.extended

SCRAPE = """\
import socket, urllib.request
idlers = [socket.create_connection(("127.0.0.1", 9877)) for _ in range(8)]
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:9877/metrics").read().decode())
"""
NHC = f'die() {{ echo "died: $2"; }}; . {bundled("plugins/slurmrecover.nhc")}; check_slurmrecover'


def values(text):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {
        (each.name.removeprefix("slurmrecover_"), *dict(sorted(each.labels.items())).values()): each.value
        for each in samples
    }


def test_the_metrics_tell_of_a_recovery_and_a_quarantine_and_promtool_accepts_them(make_cluster):
    cluster = make_cluster(nodes=1, metrics={"textfile": "/run/sandbox/n1.prom", "port": 9877, "interval": 0.5})
    job = cluster.start()
    cluster.break_gpu("contained-ecc")
    cluster.wait_for_run(job, 1)
    cluster.wait_until_settled()
    cluster.break_gpu("remap-failure", gpu=2)
    wait_for(lambda: values(cluster.read("n1.prom")).get(("node_state", "needs-person")))

    for text in (cluster.read("n1.prom"), cluster.output(cluster.python, "-c", SCRAPE) + "\n"):
        checked, found = tools.promtool("check", "metrics", input=text), values(text)
        assert (checked.returncode, checked.stderr) == (0, "")
        assert found["faults_total", "xid", "xid-48", "error"] >= 2
        assert (
            found["recovery_phase_seconds_count", "requeue"]
            == found["actions_total", "done", "resetting", "repair"]
            == 1
        )
        assert found["node_state", "held"] == found["node_state", "quarantined"] == found["mode", "act"] == 1
        assert found["source_up", "kernel log"] == found["source_up", "NVML"] == 1
        assert sum(value for key, value in found.items() if key[:2] == ("budget_used", "resets")) == 1
        assert found["budget_limit", "resets"] == 3
        alerted = set(re.findall(r"slurmrecover_(\w+)", bundled("monitoring/alerts.yaml").read_text()))
        assert alerted <= {key[0] for key in found}


def test_the_webhook_gets_each_event_of_an_incident_once_it_is_back_also_across_a_restart(make_cluster):
    webhook = {"url": "http://127.0.0.1:8099/secret", "token_file": "/run/sandbox/token", "delay": 0.1}
    cluster = make_cluster(nodes=1, webhook=webhook)
    (cluster.folder / "token").touch(0o600)
    (cluster.folder / "token").write_text("sesame\r\n")
    (cluster.folder / "down").touch()
    cluster.output("sh", "-c", f"setsid {cluster.python} {JOBS / 'receiver.py'} >/dev/null 2>&1 &")

    cluster.break_gpu("app-error", gpu=1)
    cluster.break_gpu("contained-ecc")
    cluster.wait_for_event("node.resumed")
    wait_for(lambda: cluster.read("refused").count("\n") >= 2)
    assert "answered 503" in cluster.status().problems[0] and "secret" not in cluster.status().problems[0]
    cluster.stop_daemon()
    (cluster.folder / "down").unlink()
    cluster.restart_daemon()

    wait_for(lambda: "back in service" in cluster.read("posted"))
    headers, bodies = zip(*(line.split("\t") for line in cluster.read("posted").splitlines()), strict=True)
    posted = [event["text"] for body in bodies for event in json.loads(body)["events"]]
    assert posted == [event.text for event in cluster.events() if event.incident == 2]
    assert set(headers) == {"Bearer sesame"} and cluster.status().problems == []


def test_nhcs_check_fails_only_while_its_drain_covers_a_fault_of_ours(make_cluster):
    cluster = make_cluster(nodes=1)
    cluster.output("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=NHC: /scratch is full")
    assert cluster.output("bash", "-c", NHC) == ""

    cluster.break_gpu("remap-failure")
    cluster.wait_until_settled()
    cluster.stop_daemon()
    failed = cluster.run("bash", "-c", NHC)
    assert failed.returncode == 1 and "died: check_slurmrecover:  slurmrecover holds the node for Xid" in failed.stdout

    cluster.output("scontrol", "update", "NodeName=n1", "State=RESUME")
    assert cluster.output("bash", "-c", NHC) == ""
