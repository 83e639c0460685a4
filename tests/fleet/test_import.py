"""Past faults from logs, spreadsheets and traces."""

import gzip
import json
import time
from datetime import datetime, timezone

import pytest
import tools
from click.testing import CliRunner
from collector import DAY, H100, HOUR, fault, only_sqlite, page, point, report, store, with_slow_postgres
from msgspec.structs import replace

from slurmrecover.cli import main
from slurmrecover.fleet.importing import files
from slurmrecover.fleet.importing.past import Options

TRACE = tools.ROOT.parent / "shared/fault-trace/fault_trace.json"
PLAIN = "node,start,end,xid\ngpu1,2025-03-04 14:07,2025-03-04 16:07,79\ngpu2,2025-03-21 09:30,,48\n"
HOURS = 10 * 8 * 18 * 24  # of PLAIN, on ten nodes
SPELLINGS = [
    PLAIN.encode("utf-8-sig").replace(b"\n", b"\r\n"),
    PLAIN.replace(",", "\t").encode("utf-16"),
    b"Faults, first quarter;;;\n\nHost;Start;End;XID\n"
    b"gpu1;04.03.2025 14:07;04.03.2025 16:07;79,0\ngpu2;21.03.25 9:30;;48\n;;;\n",
    b"Node name,When,Resolved,Xid\ngpu1,3/4/2025 2:07 PM,3/4/2025 4:07 PM,79\ngpu2,3/21/2025 9:30 AM,,48\nTotal,,,2\n",
    b'sep=,\nxid,host,date,time,end\n79,gpu1,"Mar 4, 2025",14:07,2025-03-04T17:07+01:00\n48,gpu2,21-Mar-2025,09:30,\n',
    b"node,start,end,xid\ngpu1,45720.58819444,1741104420,Xid 79\ngpu2,1742549400000,,48\n",
]


def utc(*parts):
    return datetime(*parts, tzinfo=timezone.utc).timestamp()


@pytest.fixture
def load(location, tmp_path):
    def run(content, *options, name="faults.csv"):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        arguments = ["fleet", "import", f"--db={location}", "--timezone=UTC", *options, str(path)]
        return CliRunner().invoke(main, arguments, catch_exceptions=False).output

    return run


@pytest.fixture
def fleet(location):
    return lambda command, *words: CliRunner().invoke(main, ["fleet", command, f"--db={location}", *words]).output


def rates(database, by="model"):
    return [(each[by], each["faults"], each["gpu_hours"]) for each in whole(database, "/trends")[1][by]]


def whole(database, path, *arguments):
    return page(database, path, *arguments, now=time.time(), range="all")


@pytest.mark.parametrize("content", [PLAIN.encode(), *SPELLINGS])
def test_a_csv_reads_the_same_however_a_spreadsheet_saved_it(content, tmp_path):
    (path := tmp_path / "faults.csv").write_bytes(content)

    found = files.read([str(path)], Options({}, zone=timezone.utc), pytest.fail)

    assert [(each.node, each.fault.label, each.fault.at, each.ended) for each in found] == [
        ("gpu1", "Xid 79", utc(2025, 3, 4, 14, 7), utc(2025, 3, 4, 16, 7)),
        ("gpu2", "Xid 48", utc(2025, 3, 21, 9, 30), None),
    ]


@only_sqlite
@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("a,03/04/2025", "line 3: '03/04/2025' is ambiguous; give --dates"),
        ("a,13/04/2025\nb,04/13/2025", "write them all one way"),
        ("a,March 4", "line 3: cannot read 'March 4', because it lacks the year"),
        ("a,2025-03-04 10:00 XYZ", "time zone is unknown"),
        (",2025-03-04", "line 3 has no node"),
        ("a,Mar 4, 2025", "more cells than headings"),
        ("gpu[01-03],2025-03-04", "is a list of nodes"),
        ("a,2099-01-01", "in the future"),
    ],
)
def test_what_is_ambiguous_is_named_and_nothing_is_stored(load, database, rows, words):
    assert words in load(f"node,start\ngood,2025-01-01\n{rows}\n")
    assert whole(database, "/nodes")[1]["nodes"] == []


def test_a_second_import_adds_only_the_rates(load, database):
    assert "Imported 2 faults on 2 nodes" in load(PLAIN, "--model=H100")
    assert whole(database, "/trends")[0]["rate"] is None

    assert "It replaces import 1" in load(SPELLINGS[2], "--fleet-size=10")

    [row] = whole(database, "/trends")[1]["model"]
    assert (row["model"], row["faults"], row["gpu_hours"]) == ("H100", 2, HOURS)
    assert whole(database, "/nodes/{name:path}", "gpu1")[0]["seconds_out"] == 2 * HOUR


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_an_imports_rate_stays_when_its_nodes_report_a_longer_model_name(load, database, is_imported_first):
    inventory = replace(H100, model="NVIDIA H100 80GB HBM3")
    reports = [report(name, points=[point(1, time.time(), 0)], inventory=inventory) for name in ("GPU1", "gpu9")]
    steps = [lambda: load(PLAIN, "--model=H100", "--fleet-size=10"), lambda: store(database, *reports, now=time.time())]

    for step in steps[:: 1 if is_imported_first else -1]:
        step()

    assert rates(database) == [(inventory.model, 2, HOURS)]
    assert rates(database, "zone") == [("(unknown)", 2, HOURS), ("hall-1", 0, 0)]
    assert page(database, "/trends", now=time.time(), range="all", model=inventory.model)[0]["rate"] == 2e6 / HOURS
    nodes = [(each["node"], each["faults"], each["model"]) for each in whole(database, "/nodes")[1]["nodes"]]
    assert sorted(nodes) == [("GPU1", 1, inventory.model), ("gpu2", 1, inventory.model), ("gpu9", 0, inventory.model)]


@only_sqlite
def test_a_model_that_fits_two_of_the_fleets_keeps_its_name(load, database):
    load(PLAIN, "--model=H100", "--fleet-size=10")

    for name, model in (("a", "NVIDIA H100 PCIe"), ("b", "NVIDIA H100 80GB HBM3")):
        store(database, report(name, inventory=replace(H100, model=model)))

    assert rates(database) == [("H100", 2, HOURS)]


@with_slow_postgres
@pytest.mark.parametrize(
    ("content", "option", "name", "expected"),
    [
        (PLAIN, "--model=H200", "faults.csv", ("H200", "a", HOURS, 2 * HOUR)),
        (PLAIN, "--zone=b", "faults.csv", ("H100", "b", HOURS, 2 * HOUR)),
        (PLAIN, "--timezone=Europe/Berlin", "copy.csv", ("H100", "a", HOURS, 2 * HOUR)),
        (PLAIN.replace("03-21", "03-12"), "--gpus=8", "faults.csv", ("H100", "a", HOURS / 2, 2 * HOUR)),
        (PLAIN.replace("14:07", "15:07"), "--gpus=8", "second.csv", ("H100", "a", HOURS, HOUR)),
        (PLAIN.replace("16:07", "14:37"), "--gpus=8", "faults.csv", ("H100", "a", HOURS, HOUR / 2)),
    ],
    ids=["model", "zone", "time zone", "day", "start", "end"],
)
def test_a_corrected_import_replaces_the_first_and_can_be_undone(
    load, fleet, database, content, option, name, expected
):
    def state():
        [(model, faults, hours)], [(zone, _, _)] = rates(database), rates(database, "zone")
        assert faults == 2
        return model, zone, hours, whole(database, "/nodes/{name:path}", "gpu1")[0]["seconds_out"]

    load(PLAIN, "--model=H100", "--zone=a", "--fleet-size=10")

    assert "It replaces import 1" in load(content, option, name=name)
    assert state() == expected
    assert [each["import"] for each in json.loads(fleet("imports", "--json"))["imports"]] == [2]
    assert "Import 1 is active again" in fleet("undo-import")
    assert state() == ("H100", "a", HOURS, 2 * HOUR)
    assert "No import 2 is active" in fleet("undo-import", "2")
    fleet("undo-import", "1")
    assert rates(database) == whole(database, "/nodes")[1]["nodes"] == []


@only_sqlite
def test_a_later_export_by_the_same_name_is_added_unless_told_otherwise(load, fleet, database):
    load(PLAIN)

    said = load("node,start,xid\ngpu2,2025-03-21 09:30,48\ngpu3,2025-04-02 10:00,48\n")

    assert "give --replace 1" in said and "1 of them were already known" in said
    assert whole(database, "/trends")[0]["faults"] == 3 and "2025-04-02" in fleet("imports")
    assert "No import 7 is active" in load(PLAIN, "--replace=7")
    load(PLAIN.replace("03-", "01-"), "--add")
    assert whole(database, "/trends")[0]["faults"] == 5
    load(PLAIN, "--replace=1", "--replace=2", "--replace=3")
    assert whole(database, "/trends")[0]["faults"] == 2


def test_rows_of_one_day_are_two_faults_and_headings_and_nodes_are_found_by_any_spelling(load, database):
    said = load(
        "Host Name,Failure Date,Xid Code,GPU Serial Number,Ticket\n"
        "GPU017.site,2025-03-04,79,165,\ngpu017,2025-03-04,79,165,\n"
        "gpu017,2025-03-05 10:15,48,,\ngpu017,2025-03-05 10:15,48,,\ngpu017,2025-03-05 10:15,48,,T-2\n"
        "n1.east,2025-03-04,,,\nn1.west,2025-03-04,,,\n10.0.0.1,2025-03-04,,,\n10.0.0.2,2025-03-04,,,\n"
    )

    assert "these columns are not used: 'Ticket'" in said and "1 were skipped: they are duplicates" in said
    nodes = {each["node"]: each["faults"] for each in whole(database, "/nodes")[1]["nodes"]}
    assert nodes == {"gpu017": 4, "n1.east": 1, "n1.west": 1, "10.0.0.1": 1, "10.0.0.2": 1}
    found = whole(database, "/nodes/{name:path}", "gpu017")[1]["faults"]
    assert [(each["fault"], each["serial"]) for each in found] == [("Xid 48", None)] * 2 + [("Xid 79", "165")] * 2


@only_sqlite
def test_an_imported_fault_gives_way_to_the_daemon_that_tells_of_it_later(load, database):
    load(PLAIN)

    store(database, report("gpu2", [fault(1, utc(2025, 3, 21, 9, 29, 59))]), now=time.time())

    assert whole(database, "/trends")[0]["faults"] == 2


def test_a_fault_that_a_daemon_has_told_of_is_not_imported_too(load, database):
    store(database, report("gpu2", [fault(1, utc(2025, 3, 21, 9, 29, 59))]), now=time.time())

    assert "1 were skipped" in load(PLAIN)
    assert whole(database, "/trends")[0]["faults"] == 2


def test_a_logs_burst_is_one_fault_and_a_programs_own_bug_is_none(load, database):
    log = (tools.ROOT / "tests/fixtures/memory-fault.log").read_bytes()
    log += b"Mar  3 05:00:00 gpu18 kernel: NVRM: Xid (PCI:0000:b7:00): 13, pid=7, Graphics Exception\n"

    assert "Imported 1 fault on 1 node." in load(gzip.compress(log), name="kern.log.gz")

    [found] = whole(database, "/nodes/{name:path}", "gpu17")[1]["faults"]
    assert found["fault"] == "Xid 48" and time.gmtime(found["at"])[1:6] == (3, 3, 2, 14, 7)


def test_a_traces_overlapping_faults_are_one_outage(load, database):
    days = [(1, "start", "GPU"), (2, "start", "NIC"), (3, "end", "GPU"), (4.5, "end", "NIC")]
    trace = [
        {"node_id": "a", "event_time": day, "event_type": f"fault_{what}", "fault_type": {"Class": kind}}
        for day, what, kind in days
    ]
    load(json.dumps(trace), "--start=2025-01-01")

    [row] = whole(database, "/offenders")[1]["repeats"]
    assert (row["faults"], row["seconds_out"], row["last_at"]) == (2, 3.5 * DAY, utc(2025, 1, 3))


if TRACE.exists():

    def test_the_public_trace_has_its_faults_and_its_worst_node(load, database):
        assert "Imported 584 faults" in load(TRACE.read_bytes(), "--fleet-size=400")

        figures, tables = whole(database, "/offenders")
        assert figures["faults"] == 584
        assert (tables["repeats"][0]["node"][:8], tables["repeats"][0]["faults"]) == ("e7b02619", 14)
