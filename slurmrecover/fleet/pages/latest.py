"""The latest faults, each with the job that it hit, what came of both, and who must act."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sql

from slurmrecover.fleet.page import AT, JOB, NODE, USER, Column, Table
from slurmrecover.fleet.pages import records, repairs
from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.store import results, schema
from slurmrecover.fleet.store.schema import DAY, interruptions, nodes

_MAX_FAULTS = 10
_FOR_THE_OWNER = (results.HELD, results.NOT_RESTARTED)
_COLUMNS = [
    *(AT, NODE, Column("fault", "Fault"), Column("part", "Part"), Column("explanation", "Meaning", "text")),
    *(JOB, USER, Column("result", "Job's result", "state"), Column("repair", "Repair", "state")),
    Column("must_act", "Must act", "state"),
]


def faults(selection: Selection, news: records.News) -> Table:
    """A fault that hit several jobs has a row for each."""
    table = schema.faults
    query = sql.select(table, nodes.c.name).join(nodes, nodes.c.id == table.c.node)
    query = query.where(table.c.at >= selection.now - DAY, *selection.of_nodes).order_by(table.c.at.desc())
    found = selection.rows(query.limit(_MAX_FAULTS))
    open_repairs = {(node.id, each.fault.key): each for node, status in news for each in status.repairs}
    hits, rows = _hits(selection, found), []
    for fault in found:
        repair = open_repairs.get((fault.node, fault.key))
        stage = repairs.stage_of(repair) if repair else "closed" if fault.import_id is None else ""
        for hit in hits[fault.node, fault.key] or [None]:
            result = hit and results.as_of(hit, selection.now)[0]
            people = ["admin"] * bool(repair and repairs.needs_admin(repair)) + ["owner"] * (result in _FOR_THE_OWNER)
            job = (hit.job, records.user_of(hit), result) if hit else (None, None, None)
            what = (fault.at, fault.name, fault.label, fault.part, fault.explanation)
            rows.append((*what, *job, stage, " and ".join(people) or "nobody"))
    return Table("faults", "Latest faults", _COLUMNS, rows, "None in the last 24 hours.")


def _hits(selection: Selection, found: Sequence[Any]) -> dict[tuple[int, str], list[Any]]:
    """Each as the node that led its recovery tells it, which may be another."""
    table = interruptions
    recent = (table.c.at >= selection.now - DAY, table.c.fault.in_({each.key for each in found}))
    told = selection.rows(sql.select(table).where(table.c.job.in_(sql.select(table.c.job).where(*recent))))
    leaders = {records.run_of(each): each for each in records.once_each(told)}
    hits: dict[tuple[int, str], list[Any]] = {(each.node, each.key): [] for each in found}
    for each in told:
        if (its := hits.get((each.node, each.fault))) is not None and leaders[records.run_of(each)] not in its:
            its.append(leaders[records.run_of(each)])
    return hits
