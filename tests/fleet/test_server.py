"""The collector's limits, credentials and formats, over HTTP."""

import csv
import io
import json
import re
import socket
import time

import msgspec
import pytest
import tools
from collector import Collector, fault, point, report, restart

from slurmrecover.fleet import pages
from slurmrecover.protocol.fleet import MAX_BYTES, REPORTS

GOOD = msgspec.to_builtins(report())
MALFORMED = [
    b"",
    b"\xff\xfe",
    b"[]",
    b'{"more":' + b"[" * 100_000,
    *(
        json.dumps(GOOD | change).encode()
        for change in (
            {"version": 2},
            {"node": ""},
            {"node": "a\nb"},
            {"node": "\ud800"},
            {"at": float("nan")},
            {"interval": -1},
            {"points": [msgspec.to_builtins(point(1, 1.0))] * 121},
            {"events": [{"id": 2**63, "at": 0, "kind": "", "text": ""}]},
        )
    ),
]


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("fleet") / "fleet.sqlite") as running:
        yield running


def test_a_malformed_report_is_refused_and_one_with_a_later_releases_field_is_not(collector):
    assert {collector.ask(REPORTS, body)[0] for body in MALFORMED} == {400}
    assert collector.ask(REPORTS, json.dumps(GOOD), **{"Content-Type": "text/plain"})[0] == 415
    assert collector.ask(REPORTS, json.dumps(GOOD | {"new": 1}))[0] == 200


def test_an_oversized_report_is_refused_unread_and_a_stalled_one_holds_nobody_up(collector):
    head = f"POST {REPORTS} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection(("127.0.0.1", collector.port)) as stalled:
        stalled.sendall(head.encode() % 100 + b"{")
        with socket.create_connection(("127.0.0.1", collector.port), timeout=5) as large:
            large.sendall(head.encode() % (MAX_BYTES + 1))
            assert large.recv(12) == b"HTTP/1.1 413"
        assert collector.post(report("patient"))[0] == 200


def test_a_node_that_reports_too_often_is_refused_alone(collector):
    statuses = [collector.post(report("eager"))[0] for _ in range(60)]

    assert statuses[:20] == [200] * 20 and 429 in statuses
    assert collector.post(report("calm"))[0] == 200


def test_names_stay_text_in_pages_csv_and_the_terminal(collector, run_cli):
    name, formula = "<script>alert(1)</script>/'\"?#", '=HYPERLINK(1),\x1b[2J"<b>'
    cause = fault(1, time.time() - 60, formula)
    assert collector.post(report(name, [cause, restart(2, cause, 31, {"flush": 1.0}, name=formula)]))[0] == 200

    link = re.search(r'href="(/nodes/%3Cscript[^"]*)"', collector.ask("/impact")[1])[1]
    for path in (link, "/jobs/31", *(each for each in pages.ROUTES if "{" not in each), "/trends?zone=%3Cb%3E"):
        status, text = collector.ask(path)
        assert status == 200 and "<script>" not in text and "<b>" not in text, path
    [row] = csv.DictReader(io.StringIO(collector.ask("/impact?csv=interruptions")[1]))
    assert (row["node"], row["name"]) == (name, "'" + formula.replace("\x1b", " "))
    shown = run_cli("fleet", "status", "--url", collector.url).stdout
    assert name in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/trends?range=week", 400, "range must be one of 24h"),
        ("/nodes?rows=-1", 400, "whole number"),
        ("/nodes?node=%00", 400, "control characters"),
        ("/nodes/nobody", 404, "No node is named"),
        ("/jobs/9999999999", 404, "No node has reported job"),
        ("/api/v1/jobs/x", 400, "not a job id"),
        ("/heat?csv=x", 404, "tables are groups"),
    ],
)
def test_a_wrong_url_says_what_is_wrong(collector, path, status, words):
    found, text = collector.ask(path)
    assert found == status and words in text


def test_systemd_finds_the_collectors_unit_sound_and_hardened(run_cli, tmp_path):
    (unit := tmp_path / "slurmrecover-fleet.service").write_text(run_cli("fleet", "unit").stdout)

    verified = tools.systemd_analyze("verify", "--recursive-errors=no", unit)
    judged = tools.systemd_analyze("security", "--offline=true", unit)

    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")
    assert float(re.search(r"exposure level for \S+ ([0-9.]+)", judged.stdout)[1]) <= 2, judged.stdout
