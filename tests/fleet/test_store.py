"""The store and the pages' figures, on SQLite and on PostgreSQL."""

import pytest
import sqlalchemy as sql
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from collector import DAY, H100, HOUR, NOW, fault, needs_person, page, point, report, restart, store
from msgspec.structs import replace

from slurmrecover.core.facts import Facts
from slurmrecover.core.health.checks import Finding
from slurmrecover.core.model.job_history import Resumption
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet import generated, pages
from slurmrecover.fleet.pages import jobs
from slurmrecover.fleet.store import retention, schema
from slurmrecover.fleet.store.database import Database
from slurmrecover.protocol.fleet import Budget, Event, Place, Receipt, Run

REQUEUE = {"drain": 1.0, "requeue": 2.0, "flush": 33.0}


def count(database, table):
    with database.reading() as connection:
        return connection.scalar(sql.select(sql.func.count()).select_from(table))


def test_the_migrations_give_the_schema_that_the_code_uses(database):
    with database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("UPDATE alembic_version SET version_num = '99'", "newer slurmrecover"),
        ("DROP TABLE alembic_version", "another"),
    ],
)
def test_a_database_that_is_not_ours_is_left_alone(database, location, change, words):
    store(database, report())
    with database.writing() as connection:
        connection.exec_driver_sql(change)

    with pytest.raises(SlurmRecoverError, match=words):
        Database(location)
    assert count(database, schema.nodes) == 1


def test_a_report_whose_receipt_was_lost_counts_once(database):
    first = report(events=[fault(1, NOW - 90)], points=[point(1, NOW - 120), point(2, NOW - 60)])
    longer = replace(first, points=[*first.points, point(3, NOW)])

    receipts = store(database, first, first) + store(database, longer)

    assert receipts == [Receipt(Place(1, NOW - 90), Place(2, NOW - 60))] * 3
    store(database, report(points=[point(3, NOW)], after=receipts[0]))
    figures, _ = page(database, "/trends")
    assert (figures["faults"], figures["gpu_hours"]) == (1, pytest.approx(3 * 8 / 60))


def test_rates_go_by_gpu_hours_and_not_by_counts(database):
    a100 = replace(H100, model="A100", zone="hall-2")
    store(
        database,
        report("big", [fault(each, NOW - each) for each in (1, 2, 3)], [point(1, NOW, 1000 * HOUR)]),
        report("small", [fault(1, NOW - 2 * DAY)], [point(1, NOW - 2 * DAY, 125 * HOUR)], inventory=a100),
    )

    _, tables = page(database, "/trends")
    assert [(each["model"], each["faults"], each["rate"]) for each in tables["model"]] == [
        ("A100", 1, 1000),
        ("H100", 3, 375),
    ]
    # The exact Poisson interval for 3 is 0.619 to 8.767.
    assert [tables["model"][1][end] / 125 for end in ("low", "high")] == pytest.approx([0.619, 8.767], rel=0.03)
    assert [each["rate"] for each in tables["region"]] == [pytest.approx(4e6 / 9000)]
    assert page(database, "/trends", zone="hall-2")[0]["rate"] == 1000
    assert page(database, "/trends", range="24h")[0]["rate"] == 375
    assert page(database, "/trends", node="%")[0]["faults"] == 0


def test_an_interruption_counts_once_whoever_tells_of_it(database):
    cause, other = fault(1, NOW - HOUR, is_out=True), fault(1, NOW - HOUR + 1)
    events = [cause, restart(2, cause, 7, {"drain": 1.0}), restart(3, cause, 7, REQUEUE, gpus=200)]
    events += [restart(4, cause, 8, REQUEUE, drill=True), restart(5, cause, 9, {"drain": 1.0, "requeue": 1.0})]
    events.append(restart(5, cause, 10, REQUEUE, evacuated=True))
    late_flush = replace(events[2].interruption, saved_step=40)
    events += [Event(6, NOW - HOUR + 900, "job", "Flushed.", 7, 1000, Facts(), late_flush)]
    follower = report("n2", [other, restart(2, other, 7, {"fence": 50.0}, node="n2")])
    store(database, report("n1", events, [point(1, NOW, 12.25 * HOUR)]), follower)

    figures, tables = page(database, "/impact")

    assert figures == {
        "retries": 1,
        "recovery": 36,
        "steps_redone": None,
        "lost_gpu_hours": 2,
        "out_gpu_hours": 2,
        "allocated_gpu_hours": 98,
        "goodput": 0.98,
    }
    assert {each["phase"]: each["median"] for each in tables["phases"]} == REQUEUE
    assert [(each["node"], each["jobs"]) for each in page(database, "/offenders")[1]["hosts"]] == [("n1", 2)]
    [shown] = page(database, "/jobs/{job}", "7")[1]["interruptions"]
    assert (shown["node"], shown["gpus"], shown["saved_step"]) == ("n1", 200, 40)
    with database.reading() as connection:
        assert jobs.history(connection, "7", 1000).interruptions == [late_flush]
        assert jobs.history(connection, "7", 1001).interruptions == []


@pytest.mark.parametrize("order", ["leader first", "leader last", "together"])
def test_the_time_to_the_first_step_counts_whichever_node_reports_first(database, order):
    cause = fault(1, NOW - HOUR)
    restarted = restart(2, cause, 7, REQUEUE, gpus=100)
    timed = replace(restarted.interruption, resumption=Resumption(41, {"start-up": 30.0, "first-step": 6.0}, 9))
    leader = report("n1", [cause, restarted])
    rank_0 = report("n2", [Event(1, NOW - 60, "job", "It goes on.", 7, 1000, Facts(), timed)])
    batches = {"leader first": [[leader], [rank_0]], "leader last": [[rank_0], [leader]]}

    for reports in batches.get(order, [[rank_0, leader]]):
        store(database, *reports)

    figures, tables = page(database, "/impact")
    assert [figures[key] for key in ("retries", "recovery", "lost_gpu_hours", "steps_redone")] == [1, 72, 2, 9]
    assert [(each["node"], each["timed_until"]) for each in tables["interruptions"]] == [("n1", "until its first step")]
    assert {each["phase"]: each["median"] for each in tables["phases"]} == timed.spent
    with database.reading() as connection:
        assert jobs.history(connection, "7", 1000).interruptions == [timed]
    retention.prune(database, retention.Retention(history=1), NOW + 2 * DAY)
    assert count(database, schema.interruptions) == 0


def test_now_shows_who_is_out_or_silent_and_what_is_left_of_the_budget(database):
    broken = fault(1, NOW - HOUR, is_out=True)
    busy = {"runs": (Run(7, "train", "flushing", NOW),), "budgets": (Budget("resets", "GPU 0", 3, 3),)}
    store(database, report("quiet", at=NOW - 200), now=NOW - 200)
    store(database, report("n1", [broken], **needs_person(broken), **busy), report("n2", at=NOW + DAY))

    figures, tables = page(database, "/")

    assert figures == {"in_service": 1, "out": 1, "recoveries": 1, "silent": 1, "wary": 0, "drains_left": 1}
    assert (tables["out"][0]["seconds"], tables["budgets"][0]["state"]) == (HOUR, "spent")
    assert tables["problems"] == [{"node": "n2", "problem": "Its clock is off by +86,400 s."}]
    assert page(database, "/repairs")[1]["queue"][0]["reason"].endswith("a memory error; replace it")
    retention.retire(database, ["quiet", "n1"], NOW)
    assert [page(database, "/")[0][key] for key in ("out", "silent")] == [0, 0]


def test_a_node_is_an_anomaly_only_against_working_nodes_of_its_model(database):
    def node(name, model, **gauges):
        return report(name, points=[point(1, NOW, HOUR, **gauges)], inventory=replace(H100, model=model))

    alike = [
        node(f"{model}-{each}", model, heat=heat + each) for model, heat in (("a", 55), ("b", 75)) for each in range(6)
    ]
    odd = [node("hot", "a", heat=76), node("slow", "b", heat=60, use=20), node("idle", "b", heat=30, use=0, held=0)]
    store(database, *alike, *odd)

    for show, wanted in (("temperature", "hot"), ("utilisation", "slow")):
        _, tables = page(database, "/heat", show=show)
        assert [each["node"] for each in tables["anomalies"]] == [wanted]
        assert [each["name"] for each in tables["nodes"] if each["is_anomaly"]] == [wanted]


def test_firmware_is_held_against_the_golden_config_and_against_the_like(database):
    old, drift = replace(H100, versions={"driver": "535"}), Finding("advice", "the driver is 535", check="firmware")
    others = report("n4", inventory=replace(old, model="A100"))
    store(database, report("n1"), report("n2"), report("n3", inventory=old, findings=(drift,)), others)

    _, tables = page(database, "/firmware")

    assert tables["drifted"] == [{"node": "n3", "text": "the driver is 535"}]
    assert [(each["node"], each["usual"]) for each in tables["unlike"]] == [("n3", "570")]


def test_retention_takes_the_detail_and_keeps_the_figures(database):
    ages = [100 * DAY, 8 * DAY, 2 * DAY, 60]
    rows = [[make(number, NOW - age) for number, age in enumerate(ages, 1)] for make in (fault, point)]
    store(database, report("n1", *rows))
    before, tables = page(database, "/trends", range="all"), (schema.points, schema.hours, schema.events, schema.days)

    retention.prune(database, retention.Retention(), NOW)

    assert [count(database, each) for each in tables] == [1, 2, 3, 4]
    assert page(database, "/trends", range="all") == before
    retention.prune(database, retention.Retention(history=30), NOW)
    assert page(database, "/trends", range="all")[0]["faults"] == count(database, schema.days) == 3


def test_no_value_that_the_wire_allows_sinks_a_batch_or_a_page(database):
    text, cause = "'; DROP TABLE nodes; --\x00\x1b[2J" + "x" * 9000, fault(2**62 - 1, 1e11, "\x00")
    story = restart(
        1, replace(cause, at=-1e11), 2**62 - 1, {"flush": 1e308, text: -1e308}, name=text, attempt=2**63 - 1
    )
    odd = report("n'1", [replace(story, at=0.0), cause], [point(1, -1e11, 0.0)], inventory=replace(H100, model=text))
    store(database, replace(odd, at=-1e11, status=replace(odd.status, problems=(text,))), report("n2"))

    for path in (each for each in pages.ROUTES if "{" not in each):
        assert page(database, path, range="all")[1]
    assert page(database, "/nodes/{name:path}", "n'1", range="all")[0]["faults"] == 1


def test_generated_data_fills_every_page(database):
    generated.fill(database, 100, 30, NOW, samples=3)

    for path in (each for each in pages.ROUTES if "{" not in each):
        assert any(page(database, path)[1].values()) or path == "/repairs"
    assert sorted(each["node"] for each in page(database, "/heat")[1]["anomalies"]) == [
        "generated-00017",
        "generated-00100",
    ]
