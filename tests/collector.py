"""A collector process, and reports to give it."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
from urllib.parse import urlsplit

import msgspec
import pytest

from slurmrecover.core.facts import Board, Facts, FaultFacts, RunFacts
from slurmrecover.core.model.job_history import Interruption
from slurmrecover.fleet import exports, pages
from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.store import ingest
from slurmrecover.protocol.fleet import NOTHING_YET, REPORTS, Event, Inventory, Point, Repair, Report, Status

HOUR, DAY = 3600, 86400
NOW = 20_000 * DAY + 12 * HOUR
H100 = Inventory("H100", 8, "hall-1", "north", "server", {"driver": "570"})
only_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)
with_slow_postgres = pytest.mark.parametrize(
    "location", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)], indirect=True
)


def report(node="n1", events=(), points=(), after=NOTHING_YET, inventory=H100, at=NOW, **status):
    return Report(node, at, 60.0, inventory, Status(**status), after, list(events), list(points))


def point(number, at, seconds=60.0, heat=60, use=90, held=8):
    return Point(number, at, seconds, 0.0, (heat,) * 8, (use,) * 8, (500,) * 8, (True,) * held + (False,) * (8 - held))


def fault(number, at, label="Xid 48", is_out=False, **board):
    facts = FaultFacts(
        number, float(at), "xid", label, "a memory error", "GPU 0", "", "", (f"NVRM: {label}",), Board(**board)
    )
    return Event(number, at, "fault", label, facts=Facts(is_out, facts))


def restart(number, cause, job, phases, gpus=16, name="train", node="n1", uid=1000, user="ada", target=None, **story):
    story = {"attempt": 0, "outcome": "Over."} | story
    told = Interruption(node=node, gpu="GPU 0", codes=(), cause="", at=cause.at, phases=phases, **story)
    run = RunFacts(target or str(job), name, "gpu", 2, gpus, user, "vision")
    facts = Facts(cause.facts.is_out, cause.facts.fault, run, told.outcome_code)
    return Event(number, cause.at + sum(phases.values()), "job", told.outcome, job, uid, facts, told)


def needs_person(cause):
    """The status of a node that this fault keeps out."""
    kept_out = msgspec.structs.replace(cause.facts.fault, phase="kept-out", verdict="replace it")
    return {"is_out": True, "repairs": (Repair(kept_out, needs_person=True),)}


def store(database, *reports, now=NOW):
    with database.writing() as connection:
        return ingest.store(connection, reports, now)


def page(database, path, *arguments, now=NOW, **query):
    with database.reading() as connection:
        selection = Selection(connection, query, now)
        found = exports.as_plain_data(pages.labelled(pages.ROUTES[path](selection, *arguments), selection), selection)
    return found["figures"], found["tables"]


class Collector:
    def __init__(self, location, *options, **environment):
        options = (f"--db={location}", "--slurm-interval=0", *map(str, options))  # not this machine's own Slurm
        self._command = [sys.executable, "-m", "slurmrecover", "fleet", "serve", *options]
        self._environment, self.port = os.environ | environment, 0

    def __enter__(self):
        self.process = subprocess.Popen(
            [*self._command, f"--port={self.port}"], stderr=subprocess.PIPE, text=True, env=self._environment
        )
        said = self.process.stderr.readline()
        assert said.startswith("Serving"), said + self.process.stderr.read()
        self.url = said.split()[-1].rstrip("/")
        self.port = urlsplit(self.url).port
        return self

    def __exit__(self, *_):
        self.process.kill()
        assert "Traceback" not in (said := self.process.communicate()[1]), said

    def ask(self, path, body=None, token=None, method=None, **headers):
        headers = (
            {"Content-Type": "application/json"} | headers | ({"Authorization": f"Bearer {token}"} if token else {})
        )
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def post(self, sent, token=None):
        return self.ask(REPORTS, msgspec.json.encode(msgspec.structs.replace(sent, at=time.time())), token)

    def json(self, path, token=None):
        status, text = self.ask(f"/api/v1{path}", token=token)
        assert status == 200, text
        return json.loads(text)
