"""Adds users, results, GPUs' serials, Slurm's list of nodes, the webhook's queue, and imports that can be undone."""

import json
from collections import defaultdict
from typing import Any

import sqlalchemy as sql
from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text

revision, down_revision = "2", "1"
_DAY = 86400
_LABELS = ("model", "zone", "region")
_Row = dict[str, Any]


def upgrade() -> None:
    _add("nodes", Column("boards", Text, nullable=False, server_default="[]"), Column("heat", Double))
    _add("faults", Column("board", Text, nullable=False, server_default="{}"), Column("import_id", Integer))
    _add("outages", Column("is_imported", Boolean, nullable=False, server_default=sql.false()))
    texts = (Column(name, Text, nullable=False, server_default="") for name in ("user_name", "account", "result"))
    _add("interruptions", *texts, Column("checked_at", Double))
    op.execute(
        "UPDATE interruptions SET result = CASE WHEN is_restarted THEN 'restarted' "
        """WHEN story LIKE '%"outcome"%' THEN 'not restarted' ELSE 'under way' END"""
    )
    with op.batch_alter_table("interruptions") as table:
        table.drop_column("is_restarted")
    op.create_index("interruptions_followed", "interruptions", ["checked_at"])
    op.create_table("slurm_out", Column("name", Text, primary_key=True), *_required(Text, "json"))
    op.create_table(
        "tasks", Column("name", Text, primary_key=True), Column("done_at", Double), *_required(Text, "problem")
    )
    op.create_table(
        "outbox", Column("id", Integer, primary_key=True), *_required(Double, "at"), *_required(Text, "json")
    )
    imports = op.create_table(
        "imports",
        Column("id", Integer, primary_key=True),
        *_required(Text, "files", "label", *_LABELS, "faults"),
        *_required(BigInteger, "began", "ended"),
        *_required(Integer, "gpus"),
        *(Column(name, Integer) for name in ("fleet_size", "replaced_by")),
    )
    _record_imports(op.get_bind(), imports)


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _add(table: str, *columns: Column[Any]) -> None:
    for column in columns:
        op.add_column(table, column)


def _record_imports(connection: sql.Connection, imports: sql.Table) -> None:
    """Each stretch of imported GPU-hours becomes an import with its faults, and all other imported faults one more."""
    names = ("nodes", "faults", "outages", "imported_days")
    nodes, faults, outages, days = (sql.Table(name, sql.MetaData(), autoload_with=connection) for name in names)
    stretches, by_stretch = _stretches(connection, days), defaultdict[int | None, list[Any]](list)
    query = sql.select(faults, *nodes.c[("name", "gpus", *_LABELS)], outages.c.ended).join(
        nodes, nodes.c.id == faults.c.node
    )
    query = query.outerjoin(outages, sql.and_(outages.c.node == faults.c.node, outages.c.began == faults.c.at))
    for fault in (
        connection.execute(query.where(faults.c.key.contains(" "))).mappings().all()
    ):  # no daemon's key has one
        fitting = (place for place, each in enumerate(stretches) if each["began"] <= fault["at"] < each["ended"])
        closest = max(fitting, key=lambda at: sum(stretches[at][name] == fault[name] for name in _LABELS), default=None)
        by_stretch[closest if fault["is_rated"] else None].append(fault)
    for place in [*range(len(stretches)), *[None] * (None in by_stretch)]:
        row = _import_row(by_stretch[place], None if place is None else stretches[place])
        number = connection.execute(imports.insert().values(row).returning(imports.c.id)).scalar_one()
        for fault in by_stretch[place]:
            its = (faults.c.node == fault["node"], faults.c.key == fault["key"])
            connection.execute(faults.update().where(*its).values(import_id=number))
            its = (outages.c.node == fault["node"], outages.c.began == fault["at"])
            connection.execute(outages.update().where(*its).values(is_imported=True))


def _stretches(connection: sql.Connection, days: sql.Table) -> list[_Row]:
    found: list[_Row] = []
    for day in connection.execute(sql.select(days).order_by(*_LABELS, "began")).mappings():
        alike = {name: day[name] for name in (*_LABELS, "gpu_seconds")}
        if not (found and found[-1]["ended"] == day["began"] and alike.items() <= found[-1].items()):
            found.append(alike | {"began": day["began"]})
        found[-1]["ended"] = day["began"] + _DAY
    return found


def _import_row(own: list[Any], stretch: _Row | None) -> _Row:
    words = ("at", "kind", "label", "explanation", "part", "phase", "verdict")
    past = [
        {
            "node": each["name"],
            "key": each["key"],
            "fault": {"number": 0, "lines": each["lines"].splitlines(), **{name: each[name] for name in words}},
            "ended": each["ended"],
            "labels": {name: each[name] for name in _LABELS if each[name] and not stretch},
        }
        for each in own
    ]
    row: _Row = {"files": "", "faults": json.dumps(past), "gpus": max((each["gpus"] for each in own), default=0) or 8}
    if stretch is None:
        first, last = (int(pick(each["at"] for each in own) // _DAY) * _DAY for pick in (min, max))
        return row | dict.fromkeys(("label", *_LABELS), "") | {"began": first, "ended": last + _DAY}
    in_all = round(stretch["gpu_seconds"] / _DAY)
    gpus = 1 if in_all % row["gpus"] else row["gpus"]
    kept = {name: stretch[name] for name in (*_LABELS, "began", "ended")}
    return row | kept | {"label": stretch["model"], "gpus": gpus, "fleet_size": in_all // gpus}
