"""A job's own page, and its story for `explain`."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sql

from slurmrecover.core.model.anomalies import Anomaly
from slurmrecover.fleet.page import AT, NODE, Column, Figure, Page, Table
from slurmrecover.fleet.pages import impact, records
from slurmrecover.fleet.pages.nodes import EVIDENCE, TOLD, evidence
from slurmrecover.fleet.selection import QueryError, Selection
from slurmrecover.fleet.store import results
from slurmrecover.fleet.store.schema import events, faults, interruptions, nodes
from slurmrecover.protocol import daemon as wire
from slurmrecover.system import text

_MAX_ROWS = 1000


def is_job_id(words: str) -> bool:
    return re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", words) is not None


def _number(connection: sql.Connection, job: str) -> int:
    """A task of an array has one of its own."""
    if not is_job_id(job):
        raise QueryError(f"{job[:40]!r} is not a job id; give one like 1234 or 1234_7.")
    if job.isdecimal():
        return int(job)
    return connection.scalar(sql.select(interruptions.c.job).where(interruptions.c.target == job).limit(1)) or -1


def _rows(connection: sql.Connection, table: sql.Table, *conditions: sql.ColumnElement[bool]) -> Sequence[Any]:
    """The newest, oldest first."""
    query = sql.select(table, nodes.c.name.label("host")).join(nodes, nodes.c.id == table.c.node).where(*conditions)
    return connection.execute(query.order_by(table.c.at.desc()).limit(_MAX_ROWS)).all()[::-1]


def history(connection: sql.Connection, job: str, owner: int | None) -> wire.History:
    number = _number(connection, job)

    def rows(table: sql.Table) -> Sequence[Any]:
        return _rows(connection, table, table.c.job == number, sql.true() if owner is None else table.c.uid == owner)

    told = (results.story_of(each.story) for each in rows(interruptions))
    stories = {story.key: story for story in sorted(told, key=lambda each: each.fullness)}
    anomalies = [msgspec.json.decode(each.sighting, type=Anomaly) for each in rows(events) if each.sighting]
    return wire.History([stories[key] for key in sorted(stories)], anomalies)


def page(selection: Selection, job: str) -> Page:
    connection = selection.connection
    number = _number(connection, job)
    hits, told = (_rows(connection, table, table.c.job == number) for table in (interruptions, events))
    if not (hits or told):
        known = (
            "Only jobs that were interrupted or reported an anomaly are recorded. For an array's tasks, search for "
            "its id."
        )
        raise QueryError(f"No node has reported job {job}. {known}", 404)
    causes = sorted({(each.node, each.fault) for each in hits if each.fault})
    around = _rows(connection, events, _among(events.c.node, events.c.fault, causes), events.c.job.is_(None))
    once = records.once_each(hits)
    real, now = [each for each in once if each.occasion not in records.PLANNED], selection.now
    counted = [each for each in real if each.result == results.RESTARTED]
    figures = [
        Figure("interruptions", "Interruptions", len(once)),
        Figure("retries", "Retries", len(counted)),
        Figure("seconds", "Time in recoveries", sum(results.as_of(each, now)[1] or 0 for each in real), "seconds"),
        Figure("lost_gpu_hours", "GPU-hours lost", sum(records.lost_gpu_hours(each, now) for each in real), "number"),
        impact.steps_redone(counted),
    ]
    runs = [
        (each.at, each.attempt + 1, each.host, *impact.restart_cells(each, now), story.saved_step, story.outcome)
        for each in once[::-1]
        for story in [results.story_of(each.story)]
    ]
    columns = [AT, Column("run", "Run", "count"), NODE, *impact.RESTART_COLUMNS]
    columns += [Column("saved_step", "Saved step", "count"), Column("outcome", "Outcome", "text")]
    proof = [
        (each.host, *evidence(each)) for each in _rows(connection, faults, _among(faults.c.node, faults.c.key, causes))
    ]
    timeline = sorted((each.at, each.host, each.kind, each.text) for each in (*told, *around))
    parts = [
        Table("interruptions", "Interruptions", columns, runs),
        Table("faults", "Faults and their evidence", [NODE, *EVIDENCE], proof),
        Table("timeline", "Timeline", [AT, NODE, *TOLD], timeline, "Its events are no longer kept."),
        impact.phases([results.story_of(each.story).spent for each in counted]),
    ]
    lead = "It was not interrupted."
    for last in hits[-1:]:
        size = f"{text.counted(last.gpus, 'GPU')} on {text.counted(last.nodes, 'node')}"
        owner = [f"user {records.user_of(last)}", last.account and f"account {last.account}"]
        task = f"array task {last.target}" * ("_" in last.target)
        lead = " · ".join(filter(None, [last.name, size, f"partition {last.partition}", *owner, task]))
    is_live = any(results.as_of(each, now)[0] in (results.UNDER_WAY, results.WAITING, results.HELD) for each in once)
    return Page(f"Job {job}", lead, figures, parts, f"/jobs/{job}", has_range=False, has_filters=False, is_live=is_live)


def _among(node: sql.Column[int], key: sql.Column[str], pairs: list[tuple[int, str]]) -> sql.ColumnElement[bool]:
    return sql.and_(node.in_({each for each, _ in pairs}), sql.tuple_(node, key).in_(pairs))
