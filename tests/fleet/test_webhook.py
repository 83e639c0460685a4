"""A webhook's messages, and the collector's posting of them."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cluster import wait_for
from collector import DAY, Collector, fault, report, restart
from msgspec.structs import replace

from slurmrecover.config import schema
from slurmrecover.core.facts import Facts
from slurmrecover.daemon.export import messages
from slurmrecover.fleet.store import ingest
from slurmrecover.fleet.store.database import Database
from slurmrecover.fleet.tasks.webhook import Webhook
from slurmrecover.protocol.fleet import Event, Posted

CAUSE = fault(1, 0.0, "Xid 79")


def note(number, code, text, job=None, at=None):
    return Event(number, at or time.time(), code.partition(".")[0], text, job, facts=Facts(code=code))


def message(form, *events):
    return json.loads(messages.body([messages.entry_of(node, event) for node, event in events], form))


def test_a_jobs_events_carry_its_user_account_name_and_array_id():
    found = message("json", ("n1", restart(2, CAUSE, 13, {}, target="12_1")))

    [event] = found["events"]
    assert [event[key] for key in ("job", "user", "account", "job_name", "array_id")] == [
        13,
        "ada",
        "vision",
        "train",
        "12_1",
    ]
    assert found["text"] == "n1: Over.\nJob 13: user ada, account vision, array task 12_1, name train"


def test_a_jobs_name_cannot_notify_a_channel_or_forge_a_link_or_a_line():
    found = message("slack", ("n1", restart(2, CAUSE, 7, {}, name="<!channel> @here & <http://a|b>\nn2: fake")))

    assert found.pop("text").split("\n")[1].endswith("&lt;!channel&gt; @\u2060here &amp; &lt;http://a|b&gt; n2: fake")
    assert found == {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def test_a_long_message_fits_slack_and_keeps_what_needs_a_person():
    events = [note(each, "node.drained", "&" * 1000) for each in range(50)] + [
        note(50, "alert.stays-out", "Replace it.")
    ]

    text = message("slack", *(("n1", each) for each in events))["text"]

    assert len(text) <= 4000 and text.endswith("n1: Replace it.\n... and 49 more lines.")


@pytest.mark.parametrize(
    ("url", "chosen", "form"),
    [
        ("https://hooks.slack.com/services/T/B/X", "auto", "slack"),
        ("https://hooks.slack.com.example/", "auto", "json"),
        ("https://chat.example/hooks/x", "slack", "slack"),
    ],
)
def test_slacks_url_gets_slacks_form(url, chosen, form):
    assert messages.format_for(schema.Webhook(format=chosen), url) == form


@pytest.fixture
def receiver():
    """It answers the first message with 503."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204 if server.bodies[1:] else 503)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}/secret"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_one_event_on_many_nodes_is_one_message_that_outlasts_a_restart_and_a_failure(receiver, tmp_path):
    now, own = time.time(), messages.fingerprint(receiver.url)
    events = [note(1, "node.drained", "Long ago.", at=now - 2 * DAY), note(2, "fault.seen", "A program's own bug.")]
    events += [fault(3, now, "mlx5_0/1 is down")]
    reports = [
        report(f"gpu{each:02}", [*events, note(4, "node.drained", f"Drained gpu{each:02}.")]) for each in range(64)
    ]
    reports[0] = replace(reports[0], posted=Posted(own, 4))
    reports[1] = replace(reports[1], posted=Posted("another webhook", 4))
    with contextlib.closing(Database(str(tmp_path / "db"))) as database, database.writing() as connection:
        ingest.store(connection, reports * 2, now, choose=Webhook(database, schema.Webhook(receiver.url)).choose)

    with Collector(tmp_path / "db", "--webhook-delay=0.1", SLURMRECOVER_WEBHOOK_URL=receiver.url) as collector:
        refused, taken = wait_for(lambda: receiver.bodies[1:] and receiver.bodies)
        assert refused == taken and len(taken["events"]) == 2 * 63
        assert taken["text"].split("\n") == [
            "gpu[01-63] (63 nodes): mlx5_0/1 is down",
            "gpu[01-63] (63 nodes, as on gpu01): Drained gpu01.",
        ]

        cause = fault(1, now)
        status, _ = collector.post(report("n1", [restart(1, cause, 7, {}), note(2, "job.resumed", "It goes on.", 7)]))
        wait_for(lambda: receiver.bodies[2:])
        assert status == 200 and [each["user"] for each in receiver.bodies[2]["events"]] == ["ada", "ada"]
        assert json.loads(collector.post(report("n2"))[1])["webhook"] == own
