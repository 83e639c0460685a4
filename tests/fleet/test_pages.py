"""What the pages say about nodes that others took out, jobs that wait, failed GPUs, heat and a whole week."""

import json
import time

import pytest
from click.testing import CliRunner
from collector import DAY, H100, HOUR, NOW, fault, needs_person, page, point, report, restart, store, with_slow_postgres
from msgspec.structs import replace
from node import RECORD

from slurmrecover.admin.nodes import OutNode
from slurmrecover.cli import main
from slurmrecover.fleet import tasks
from slurmrecover.fleet.pages import now as now_page
from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.tasks import slurm
from slurmrecover.protocol.fleet import Card, Restart

REQUEUE = {"requeue": 0.7, "flush": 2.0}
CAUSE = fault(1, NOW - 100)


def cells(rows, *keys):
    return [tuple(each[key] for key in keys) for each in rows]


def test_a_node_that_is_down_or_that_nhc_drained_is_out_of_service(database):
    def notices(now):
        with database.reading() as connection:
            return " ".join(now_page.notices(Selection(connection, {}, now)))

    store(database, *(report(f"n{each}") for each in range(1, 7)))
    assert "no data from Slurm" in notices(NOW)
    down = OutNode("n7", "down", "slurm", "Slurm", "Not responding", NOW - HOUR, "look at it", True)
    drained = OutNode("n2", "drained", "nhc", "NHC", "NHC: /scratch is full", NOW - 60, "NHC returns it", False)
    repaired = OutNode("n3", "drained", "repair", "slurmrecover", "Xid 48", NOW - 60, "it returns", False)

    slurm.store(database, [down, drained, repaired], [], NOW - 1)

    figures, tables = page(database, "/")
    assert (figures["in_service"], figures["out"], notices(NOW)) == (5, 2, "")
    assert cells(tables["out"], "node", "seconds", "stage", "reason", "by") == [
        ("n7", HOUR, "needs a person", "down: Not responding", "Slurm"),
        ("n2", 60, "drained", "NHC: /scratch is full", "NHC"),
    ]
    assert page(database, "/nodes/{name:path}", "n2")[0]["state"] == "out"
    assert page(database, "/nodes/{name:path}", "n7") == ({}, {})
    assert cells(page(database, "/", zone="hall-1")[1]["out"], "node") == [("n2",)]
    tasks.note_problem(database, tasks.SLURM, "It is away.")
    assert "last responded" in notices(NOW + 60) and "no data from Slurm" in notices(NOW + HOUR)
    assert page(database, "/", now=NOW + HOUR)[0]["out"] == 0


def result(database, now):
    [row] = page(database, "/impact", now=now)[1]["interruptions"]
    return row["result"], row["seconds"]


@with_slow_postgres
@pytest.mark.parametrize(
    "story", [{"outcome": ""}, {"outcome_code": "job.queued"}], ids=["while its daemon watches", "after that"]
)
def test_a_job_with_nowhere_to_run_is_waiting_at_a_growing_cost(database, story):
    store(database, report("n1", [CAUSE, restart(2, CAUSE, 7, REQUEUE, gpus=36, **story)]))

    assert [result(database, now) for now in (NOW, NOW + 100)] == [("waiting", 100), ("waiting", 200)]
    figures, _ = page(database, "/impact")
    assert (figures["retries"], figures["lost_gpu_hours"]) == (0, 1)
    assert cells(page(database, "/")[1]["recoveries"], "job", "phase", "user", "seconds") == [
        (7, "waiting", "ada", 100)
    ]
    assert result(database, NOW + 2 * DAY) == ("unknown", pytest.approx(2.7))

    store(database, report("n2", restarts=(Restart(7, 1, NOW + 50),)), now=NOW + 60)

    assert result(database, NOW + HOUR) == ("restarted", pytest.approx(150))


@with_slow_postgres
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"state": "PENDING", "node_list": ""}, ("waiting", 100 + HOUR)),
        ({"state": "PENDING", "node_list": "", "priority": 0}, ("held", 100 + HOUR)),
        ({"state": "CANCELLED", "node_list": ""}, ("cancelled", 160)),
        ({"state": "COMPLETED", "started_wall": NOW + 20}, ("restarted", 120)),
        ({"id": 8}, ("waiting", 100 + HOUR)),
    ],
)
def test_slurm_tells_how_a_long_wait_has_ended(database, record, expected):
    store(database, report("n1", [CAUSE, restart(2, CAUSE, 7, REQUEUE, outcome_code="job.queued")]))

    slurm.store(database, [], [replace(RECORD, restarts=1, **record)], NOW + 60)

    assert result(database, NOW + HOUR) == pytest.approx(expected)


def test_the_latest_faults_name_each_job_its_result_and_who_must_act(database):
    mild, grave, idle = fault(1, NOW - 300), fault(1, NOW - 200, "Xid 79", is_out=True), fault(1, NOW - 100)
    codes = {8: "job.ended", 9: "job.held", 10: "job.following"}
    hits = [restart(job, grave, job, REQUEUE if job < 10 else {}, outcome_code=code) for job, code in codes.items()]
    led = restart(2, mild, 10, REQUEUE, outcome_code="job.restarted")
    store(
        database, report("n1", [mild, led]), report("n2", [grave, *hits], **needs_person(grave)), report("n3", [idle])
    )

    rows = cells(page(database, "/")[1]["faults"], "node", "job", "result", "repair", "must_act")

    assert sorted(rows, key=str) == [
        ("n1", 10, "restarted", "closed", "nobody"),
        ("n2", 10, "restarted", "needs a person", "admin"),
        ("n2", 8, "cancelled", "needs a person", "admin"),
        ("n2", 9, "held", "needs a person", "admin and owner"),
        ("n3", None, None, "closed", "nobody"),
    ]


@with_slow_postgres
@pytest.mark.parametrize("known", [{"uuid": "GPU-old"}, {}], ids=["off the bus", "missing at boot"])
def test_a_failed_gpus_serial_slot_and_part_stay_with_its_fault_also_after_a_swap(database, known):
    ticket, keys = [("1650", "4", "692-2G520")], ("serial", "slot", "part_number")
    sound = Card("GPU 0", "0000:18:00", "GPU-old", "1650", "", 0, "4", "692-2G520")
    lost = fault(1, NOW - 50, "Xid 79", is_out=True, pci=sound.pci, **known)
    store(database, report(cards=(sound,)), now=NOW - 100)

    [after] = store(database, report("n1", [lost], cards=(replace(sound, serial=None),), **needs_person(lost)))

    assert cells(page(database, "/repairs")[1]["queue"], *keys) == ticket
    assert cells(page(database, "/nodes/{name:path}", "n1")[1]["gpus"], *keys) == ticket
    new = replace(sound, uuid="GPU-new", serial="1777")
    store(database, report("n1", [replace(lost, id=2)], after=after, cards=(new,), **needs_person(lost)))
    _, tables = page(database, "/repairs")
    assert (
        cells(tables["queue"], *keys) == cells(page(database, "/nodes/{name:path}", "n1")[1]["faults"], *keys) == ticket
    )
    assert cells(tables["replaced"], "serial", "new_serial") == [("1650", "1777")]


def test_a_search_finds_jobs_by_user_account_name_and_array(database):
    hits = [restart(2, CAUSE, 13, REQUEUE, target="12_1"), restart(3, CAUSE, 12, REQUEUE, target="12_2")]
    hits.append(restart(4, CAUSE, 120, REQUEUE, name="100%_Llama", user="", uid=65534))
    store(database, report("n1", [CAUSE, *hits]))

    wanted = {"ADA": [12, 13], "vision": [12, 13, 120], "llama": [120], "12": [12, 13], "12_1": [13], "%": [120]}
    for words, jobs in (wanted | {"uid 65534": [120], "nobody": []}).items():
        assert sorted(each["job"] for each in page(database, "/find", q=words)[1]["jobs"]) == jobs, words


def test_a_weeks_summary_is_one_command(database, location):
    now = time.time()
    old, new = fault(1, now - 8 * DAY), fault(2, now - HOUR, "Xid 79", is_out=True)
    events = [old, new, restart(3, new, 7, {"flush": 36.0}, gpus=100)]
    store(database, report("n1", events, [point(1, now)], inventory=H100, at=now, **needs_person(new)), now=now)

    text, as_json = (
        CliRunner().invoke(main, ["fleet", "summary", f"--db={location}", *more]).output for more in ([], ["--json"])
    )

    figures, tables = (json.loads(as_json)[key] for key in ("figures", "tables"))
    assert [figures[key] for key in ("faults", "faults_before", "retries", "lost_gpu_hours", "out")] == [1, 1, 1, 1, 1]
    assert cells(tables["users"], "user", "account", "jobs") == [("ada", "vision", 1)]
    assert text.startswith("Summary. Since") and "replace it" in text and "ada" in text
