"""What neither a user, nor a bad disk, nor a wrong config may do to the daemon."""

import contextlib
import json
import os
import select
import signal
import socket
import sqlite3
import sys
import tempfile
import time
from pathlib import Path
from typing import get_args

import msgspec
import pytest
from cluster import SLEEPER, Cluster, wait_for
from users import AS_ORDINARY_USER, ORDINARY_UID, run_with_open_checkout

from slurmrecover.core.model.faults import Remedy
from slurmrecover.protocol import daemon as wire

pytestmark = pytest.mark.extended

STATE = "/run/sandbox/nodes/n1/state"
GARBAGE = b"not a database\n" * 1000


@pytest.fixture
def connect():
    """Connects to a socket of n1's daemon as an ordinary user, whom the kernel names at that moment."""
    with contextlib.ExitStack() as opened:

        def connect(cluster, request=b"", name="control.sock", uid=ORDINARY_UID):
            client = opened.enter_context(socket.socket(socket.AF_UNIX))
            folder = os.open(cluster.folder / "nodes/n1/run", os.O_PATH)
            os.seteuid(uid)
            try:
                client.connect(f"/proc/self/fd/{folder}/{name}")
            finally:
                os.seteuid(os.getuid())
                os.close(folder)
            client.settimeout(30)
            if request:
                client.sendall(request if isinstance(request, bytes) else msgspec.json.encode(request) + b"\n")
            return client

        yield connect


def refusal(client):
    with client.makefile("rb") as replies:
        return json.loads(replies.readline()).get("error", "")


def is_hung_up(client):
    poller = select.poll()
    poller.register(client, select.POLLHUP)
    return bool(poller.poll(0))


def assert_fault_is_repaired(cluster, gpu=0):
    drains = cluster.controller_log().count("state set to DRAIN")
    cluster.break_gpu("contained-ecc", gpu=gpu)
    wait_for(lambda: cluster.resets()[gpu] == 1)
    cluster.wait_until_settled()
    assert (cluster.controller_log().count("state set to DRAIN"), cluster.drain_reason()) == (drains + 1, "")
    cluster.assert_nothing_left_behind()


@pytest.mark.needs_root
def test_a_user_cannot_send_what_is_for_admins(make_cluster, connect):
    cluster = make_cluster(nodes=1)
    job = int(cluster.start())
    cluster.break_gpu("remap-failure", gpu=3)
    cluster.wait_until_settled()
    before = cluster.status(), cluster.events()
    requests = [
        wire.Prolog(job + 1, ORDINARY_UID, frozenset({1}), 0),
        wire.Epilog(job, ORDINARY_UID, frozenset({0}), nodes=1, failed=True),
        wire.SetPause(True),
        wire.Release(),
        wire.Reload(),
        wire.AskEvidence(),
        wire.DrainIfFailing(),
        wire.Evacuate(job, "n1", "fans"),
        wire.SiteFinding("mine", "node", Remedy.DRAIN, "it is slow"),
        wire.Verify(),
    ]
    assert set(map(type, requests)) == set(get_args(wire.ForAdmins))

    for request in requests:
        assert refusal(connect(cluster, request)) == "Only root may do that."
    for request in (wire.AskKeeper(job), wire.Poll(job), wire.Report(job, acknowledged=True)):
        assert "not a job of yours" in refusal(connect(cluster, request))
    assert "does not understand" in refusal(connect(cluster, b'{"op": "fault", "code": 79}\n'))
    with pytest.raises(PermissionError):
        connect(cluster, name=wire.ADMIN_SOCKET)

    assert refusal(connect(cluster, wire.AskStatus())) == ""
    after = cluster.status()
    assert (after.mode, after.gpus, after.incidents) == ("act", before[0].gpus, before[0].incidents)
    assert cluster.events() == before[1]


def test_oversized_slow_and_deaf_clients_are_cut_off_while_a_fault_is_repaired(make_cluster, connect):
    cluster = make_cluster(nodes=1)
    with contextlib.closing(sqlite3.connect(cluster.folder / "nodes/n1/state/journal.sqlite")) as journal, journal:
        journal.execute("INSERT INTO events (at, kind, text) VALUES (0, 'daemon', ?)", ["more than fits " * 200_000])
    status = b'{"op": "status"}'

    assert refusal(connect(cluster, status.ljust(8191) + b"\n")) == ""
    assert refusal(connect(cluster, status.ljust(8193) + b"\n")) == "A request may have 8192 bytes at most."
    assert refusal(connect(cluster, b"x" * 10_000)) == "A request may have 8192 bytes at most."
    for nonsense in (b"\xff\xfe\n", b"[" * 8000 + b"\n", b'{"op": "events", "limit": -1}\n'):
        assert "does not understand" in refusal(connect(cluster, nonsense))
    silent, trickling, deaf = connect(cluster), connect(cluster, b"{"), connect(cluster, wire.AskEvents())
    cluster.break_gpu("contained-ecc")

    def trickle():
        with contextlib.suppress(BrokenPipeError):
            trickling.send(b" ")
        return is_hung_up(trickling)

    wait_for(trickle, seconds=30)
    assert refusal(silent) == refusal(trickling) == "A request must arrive within 5 s."
    wait_for(lambda: is_hung_up(deaf), seconds=30)
    with deaf.makefile("rb") as replies:
        part = replies.read()
    assert part.startswith(b'{"events"') and not part.endswith(b"\n")
    cluster.wait_for_event("node.resumed")
    assert (cluster.resets(), cluster.drain_reason()) == ([1, 0, 0, 0], "")


@pytest.mark.needs_root
def test_a_crowd_of_clients_is_refused_while_a_job_is_recovered(make_cluster, connect):
    cluster = make_cluster(nodes=2)
    job = cluster.start()
    first, *others, last = range(ORDINARY_UID - 5, ORDINARY_UID)

    crowd = [connect(cluster, uid=first) for _ in range(128)]
    assert "128 per user" in refusal(connect(cluster, uid=first))
    assert refusal(connect(cluster, wire.AskStatus(), uid=last)) == ""
    crowd += [connect(cluster, uid=uid) for uid in others for _ in range(128)]
    assert "Too many connections" in refusal(connect(cluster, uid=last))
    assert cluster.status().mode == "act"
    cluster.break_gpu("contained-ecc")

    assert cluster.wait_for_run(job, 1) == ["n2"]
    assert {refusal(client) for client in crowd} == {"A request must arrive within 5 s."}
    greedy = [connect(cluster, wire.AskEvents(), uid=first) for _ in range(100)]
    assert "Too many requests of yours" in refusal(greedy[-1]) + refusal(greedy[-2])
    assert refusal(greedy[0]) == refusal(connect(cluster, wire.AskEvents(), uid=last)) == ""
    cluster.wait_until_settled()
    assert (cluster.resets(), cluster.drain_reason()) == ([1, 0, 0, 0], "")
    cluster.assert_nothing_left_behind()


def test_an_output_file_that_links_to_a_file_closed_to_its_owner_is_not_touched():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        cluster, secret = Cluster(Path(folder)), Path(folder, "secret")
        secret.write_text("the admin's own\n")
        secret.chmod(0o400)
        up = f"{sys.executable} -m slurmrecover sandbox up {folder} --nodes 1 --reset-seconds 0"
        assert run_with_open_checkout(f"{up} --slurm-conf SchedulerParameters=batch_sched_delay=0").returncode == 0
        try:
            sbatch = [*AS_ORDINARY_USER.split(), "sbatch", "--parsable", "--gres=gpu:1", "--mem=100", "-o%j.out"]
            linked = cluster.output(*sbatch, "--wrap", f"ln -sf secret $SLURM_JOB_ID.out; {SLEEPER}")
            cluster.wait_for_run(linked, 0)
            honest = cluster.output(*sbatch, "--wrap", SLEEPER)
            cluster.wait_for_run(honest, 0)

            cluster.break_gpu("nvlink-fatal")

            cluster.wait_for_output(honest, "slurmrecover")
            cluster.wait_for_run(honest, 1)
            cluster.wait_until_settled()
            assert cluster.field(linked, "RestartCnt") == "1"
            assert "Permission denied" in cluster.output("slurmrecover", "events")
            assert secret.read_text() == "the admin's own\n"
            assert [path.name for path in cluster.folder.glob(f"{linked}.out*")] == [f"{linked}.out"]
            cluster.assert_nothing_left_behind()
        finally:
            cluster.down()


def test_a_damaged_journal_is_kept_and_a_drain_that_it_recorded_waits_for_a_release(make_cluster):
    cluster = make_cluster(nodes=1)
    state = cluster.folder / "nodes/n1/state"

    def damage():
        cluster.stop_daemon()
        for path in state.glob("journal.sqlite-*"):
            path.unlink()
        (state / "journal.sqlite").write_bytes(GARBAGE)

    damage()
    cluster.break_gpu("off-the-bus")
    cluster.restart_daemon()

    wait_for(lambda: cluster.drain_reason().startswith("slurmrecover: Xid 79"))
    [kept] = state.glob("journal.sqlite.damaged-*[0-9]")
    assert kept.read_bytes() == GARBAGE
    alert = cluster.wait_for_event("alert.journal-damaged")
    assert alert.kind == "alert" and kept.name in alert.text
    cluster.wait_until_settled()

    damage()
    cluster.output("scontrol", "update", "NodeName=n1", "Comment=a tool of the site's has overwritten ours")
    cluster.reboot("n1")  # so that the kernel log does not tell of the fault again
    time.sleep(2)  # Slurm sets a node down that is resumed in its first seconds
    cluster.break_gpu("contained-ecc", gpu=1)

    cluster.wait_for_event("node.out-for-another-fault")
    assert cluster.resets() == [0, 1, 0, 0]
    assert cluster.drain_reason().startswith("slurmrecover: Xid 79")
    assert "record of why is lost" in cluster.output("slurmrecover", "status")
    assert len(list(state.glob("journal.sqlite.damaged-*[0-9]"))) == 2

    assert "back in service" in cluster.output("slurmrecover", "release")
    cluster.start(gpus=4)
    assert cluster.drain_reason() == ""
    cluster.assert_nothing_left_behind()


@pytest.mark.needs_root
def test_a_full_disk_stops_no_drain_and_the_journal_returns_to_it(make_cluster):
    cluster = make_cluster(nodes=1)
    cluster.stop_daemon()
    cluster.output("mount", "--no-mtab", "-t", "tmpfs", "-o", "size=8m", "tmpfs", STATE)

    def fill():
        assert "No space left" in cluster.run("dd", "if=/dev/zero", f"of={STATE}/filler", "bs=1M", "count=9").stderr

    def make_room_and_crash():
        assert "The journal cannot be written" in cluster.output("slurmrecover", "status")
        cluster.output("rm", f"{STATE}/filler")
        wait_for(lambda: not cluster.status().problems)
        before = cluster.events()
        cluster.crash_daemon()
        assert cluster.events()[: len(before)] == before

    fill()
    cluster.restart_daemon()
    assert_fault_is_repaired(cluster)
    make_room_and_crash()

    fill()
    cluster.break_gpu("remap-failure", gpu=1)
    wait_for(lambda: "must be replaced" in cluster.drain_reason())
    cluster.wait_until_settled()
    make_room_and_crash()

    status = cluster.status()
    assert [(each.phase, each.quarantined) for each in status.incidents] == [("kept-out", True)]
    assert status.gpus[0].probation_ends and cluster.resets() == [1, 0, 0, 0]


@pytest.mark.parametrize("how", ["command", "SIGHUP"])
def test_a_wrong_config_keeps_the_old_one_and_a_right_one_takes_effect(make_cluster, how):
    cluster = make_cluster(nodes=1, mode="observe")
    path = cluster.folder / "nodes/n1/config.yaml"
    acting = path.read_text().replace("mode: observe", "mode: act")
    cluster.break_gpu("contained-ecc")
    cluster.wait_until_settled()

    def reload(text):
        path.write_text(text)
        if how == "command":
            return cluster.run("slurmrecover", "config", "reload")
        return cluster.signal_daemon("n1", signal.SIGHUP)

    for mistake, why in (
        ("budgets: {drians: 1}", "unknown key 'budgets.drians'; did you mean 'drains'?"),
        ("rules: {named: {coolant: {action: drain}}}", "coolant"),
    ):
        ran = reload(acting + mistake)
        alert = cluster.wait_for_event("alert.config-refused", saying=why)
        assert alert.kind == "alert" and "The old config stays in effect" in alert.text
        assert ran is None or (ran.returncode == 1 and why in ran.stderr and "old config stays" in ran.stderr)
    assert (cluster.status().mode, cluster.resets()) == ("observe", [0, 0, 0, 0])
    assert "DRAIN" not in cluster.controller_log()

    ran = reload(acting + "gpus: {poll_interval: 1}")

    assert ran is None or ran.stdout.startswith("Reloaded the config. Changes under gpus need a restart.\n")
    assert ran is None or "is handled now: Xid 48" in ran.stdout
    cluster.wait_for_event("daemon.needs-restart", saying="gpus")
    cluster.wait_for_event("node.resumed")
    assert (cluster.status().mode, cluster.resets(), cluster.drain_reason()) == ("act", [1, 0, 0, 0], "")
    assert cluster.read("log/slurmrecover-n1.out").count("event=Watching") == 1
    cluster.assert_nothing_left_behind()
