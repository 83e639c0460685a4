"""Who may report and read: by tokens, by MUNGE with a real munged, and by their user on loopback."""

import base64
import contextlib
import ctypes
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from cluster import wait_for
from collector import Collector, fault, report, restart
from msgspec.structs import replace
from users import ORDINARY_UID

from slurmrecover.cli import main
from slurmrecover.config import schema
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet import local_peer
from slurmrecover.fleet.certificate import own_certificate
from slurmrecover.protocol import fleet_client
from slurmrecover.protocol.fleet import REPORTS, munge_payload
from slurmrecover.sandbox.programs import find_programs
from slurmrecover.system import munge


@contextlib.contextmanager
def as_ordinary_user():
    os.seteuid(ORDINARY_UID)
    try:
        yield
    finally:
        os.seteuid(0)


def assert_a_user_reads_only_their_own_jobs(settings):
    cause = fault(1, time.time() - 60)
    jobs = [restart(2, cause, 7, {"flush": 1.0}, uid=ORDINARY_UID), restart(3, cause, 8, {"flush": 1.0}, uid=1000)]
    fleet_client.post(settings, report("n7", [cause, *jobs]))
    assert fleet_client.history(settings, "8", None).interruptions

    with as_ordinary_user():
        found = [
            fleet_client.history(settings, *asked).interruptions for asked in (("7", None), ("8", None), ("8", 1000))
        ]
        assert list(map(len, found)) == [1, 0, 0]
        for refused in (
            lambda: fleet_client.post(settings, report("forged")),
            lambda: fleet_client.page(settings, "now", {}),
        ):
            with pytest.raises(SlurmRecoverError, match=f"403. User {ORDINARY_UID} may read only their own jobs"):
                refused()
    assert [each["node"] for each in json.loads(fleet_client.page(settings, "nodes", {}))["tables"]["nodes"]] == ["n7"]


@pytest.mark.needs_root
def test_on_loopback_another_user_cannot_write_and_reads_only_their_own_jobs(tmp_path):
    with Collector(tmp_path / "db") as collector:
        assert_a_user_reads_only_their_own_jobs(schema.Fleet(collector.url))
        assert collector.ask("/", Host="elsewhere.example")[0] == 403


def test_a_caller_that_has_closed_its_socket_is_not_taken_for_root():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(address := server.getsockname()):
            connection, client = server.accept()
            assert local_peer.uid_of(client, address) == os.getuid()
        with connection:
            assert local_peer.uid_of(client, address) is None


@pytest.fixture
def munged():
    """Its socket, and the environment in which a process finds its library."""
    programs = find_programs()
    for library in (each for folder in programs.library_folders for each in folder.glob("libmunge.so.2")):
        ctypes.CDLL(str(library))  # which this process then finds by its name
    environment = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, programs.library_folders))}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        files = [f"--{each}-file={folder}/{each}" for each in ("key", "pid", "seed")]
        command = [programs.paths["munged"], "--foreground", "--force", f"--socket={folder}/socket", *files]
        with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL) as process:
            try:
                wait_for((folder / "socket").exists)
                yield str(folder / "socket"), environment
            finally:
                process.kill()


@pytest.mark.needs_root
def test_by_munge_root_reports_a_user_reads_their_own_jobs_and_a_credential_serves_one_request(munged, tmp_path):
    path, environment = munged
    with Collector(tmp_path / "db", "--munge", f"--munge-socket={path}", **environment) as collector:
        settings = schema.Fleet(collector.url, munge=True, munge_socket=path)
        assert_a_user_reads_only_their_own_jobs(settings)

        body, other = (msgspec.json.encode(report(name)) for name in ("n1", "n2"))
        first, second, third = (f"Munge {munge.encode(munge_payload(REPORTS, body), path)}" for _ in range(3))
        assert collector.ask(REPORTS, body, Authorization=first)[0] == 200
        for target, sent, credential, words in (
            (REPORTS, body, first, "Replayed"),
            (REPORTS, other, second, "made for another request"),
            ("/api/v1/now", None, third, "made for another request"),
            (REPORTS, body, "Munge MUNGE:guess:", "MUNGE said"),
            (REPORTS, body, "", "Give a MUNGE credential"),
        ):
            status, text = collector.ask(target, sent, Authorization=credential)
            assert status == 401 and words in text
    with pytest.raises(SlurmRecoverError, match="munged does not answer"):
        fleet_client.post(replace(settings, munge_socket=str(tmp_path / "none")), report())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--address=192.0.2.1", "give --credentials or --munge"),
        ("--address=192.0.2.1 --munge", "in the clear; give --tls-name"),
        ("--tls-name=a/b", "is not a host name"),
        ("--tls-key=key.pem", "Give either --tls-name, or --tls-cert"),
    ],
)
def test_a_collector_that_would_leak_does_not_start(tmp_path, options, words):
    refused = CliRunner().invoke(main, ["fleet", "serve", f"--db={tmp_path}/db", *options.split()])

    assert refused.exit_code and words in refused.output


def test_a_token_is_not_sent_to_another_host_in_the_clear(tmp_path):
    """The token's file is missing, so nothing can be sent either way."""
    settings = schema.Fleet("http://collector.invalid:9878", token_file=str(tmp_path / "token"))

    with pytest.raises(SlurmRecoverError, match="in the clear; use https://"):
        fleet_client.post(settings, report())
    with pytest.raises(SlurmRecoverError, match="token cannot be read"):
        fleet_client.post(replace(settings, allow_http=True), report())


def test_nodes_write_only_as_themselves_and_viewers_only_read(run_cli, tmp_path):
    def issue(*options):
        return run_cli("fleet", "token", "--credentials", tmp_path / "credentials", *options, check=True).stdout.strip()

    issue("--node", "n[1-2]", "-o", tmp_path)
    first, viewer = (tmp_path / "n1.token").read_text().strip(), issue("--viewer", "ops")
    assert (tmp_path / "n1.token").stat().st_mode & 0o077 == 0 and first not in (tmp_path / "credentials").read_text()

    with Collector(tmp_path / "db", "--credentials", tmp_path / "credentials") as collector:
        posts = [("n1", first), ("n2", first), ("ops", viewer), ("n1", None), ("n1", "guess")]
        assert [collector.post(report(node), token)[0] for node, token in posts] == [200, 403, 403, 401, 401]
        for path in ("/", "/api/v1/nodes", "/nodes?csv=nodes"):
            assert [collector.ask(path, token=token)[0] for token in (viewer, first, None)] == [200, 403, 401]
        assert (
            collector.ask("/", Authorization=f"Basic {base64.b64encode(f'ops:{viewer}'.encode()).decode()}")[0] == 200
        )
        assert [each["node"] for each in collector.json("/nodes", viewer)["tables"]["nodes"]] == ["n1"]
        second = issue("--node", "n1")
        assert [collector.post(report(), token)[0] for token in (first, second)] == [401, 200]


def test_the_collector_makes_its_certificate_once_and_a_node_trusts_only_that(tmp_path):
    certificate, key = tmp_path / "127.0.0.1.crt", tmp_path / "127.0.0.1.key"

    with Collector(tmp_path / "db", "--tls-name=127.0.0.1", STATE_DIRECTORY=str(tmp_path)) as collector:
        settings, made = schema.Fleet(collector.url, ca_file=str(certificate)), certificate.read_bytes()
        assert fleet_client.post(settings, report(events=[fault(5, 1.0)])).event.id == 5
        with pytest.raises(SlurmRecoverError, match="certificate is not trusted"):
            fleet_client.post(replace(settings, ca_file=None), report())

    assert key.stat().st_mode & 0o077 == 0
    assert own_certificate("127.0.0.1", tmp_path) == (certificate, key) and certificate.read_bytes() == made
