"""Keeps each import whole, and derives the rows of faults, outages and GPU-hours from those that are in force.

So an import can be replaced or undone by changing its one row, and deriving them again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sql
from msgspec import Struct

from slurmrecover.core.facts import FaultFacts
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet.store import names, schema
from slurmrecover.fleet.store.database import Row, claim_nodes, put
from slurmrecover.fleet.store.rows import fault_row
from slurmrecover.fleet.store.schema import DAY, IMPORTED, faults, imports, nodes, outages

LABELS = ("model", "zone", "region")
_IN_FORCE = imports.c.replaced_by.is_(None)


class PastFault(Struct, frozen=True):
    node: str
    key: str  # the same in two imports of one fault
    fault: FaultFacts
    ended: float | None = None
    labels: dict[str, str] = {}  # that its row gives its node


faults_of = msgspec.json.Decoder(list[PastFault]).decode


def in_force(connection: sql.Connection) -> Sequence[Any]:
    return connection.execute(sql.select(imports).where(_IN_FORCE).order_by("id")).all()


def add(connection: sql.Connection, row: Row, replaced: Collection[int]) -> int:
    number: int = connection.execute(imports.insert().values(row).returning(imports.c.id)).scalar_one()
    connection.execute(imports.update().where(imports.c.id.in_(replaced)).values(replaced_by=number))
    _derive(connection)
    match_models(connection)
    return number


def undo(connection: sql.Connection, number: int | None) -> tuple[int, list[int]]:
    """By default the last one. Returns its number, and those of the imports that are in force again."""
    numbers = [each.id for each in in_force(connection)]
    if not numbers or number not in (None, *numbers):
        raise SlurmRecoverError(f"No import {f'{number} ' * bool(number)}is active; see slurmrecover fleet imports.")
    number = number or numbers[-1]
    restoring = imports.update().where(imports.c.replaced_by == number).values(replaced_by=None)
    restored = sorted(connection.scalars(restoring.returning(imports.c.id)))
    connection.execute(imports.delete().where(imports.c.id == number))
    _derive(connection)
    match_models(connection)
    return number, restored


def match_models(connection: sql.Connection) -> None:
    """Gives each import the daemons' name for its model: that of its own nodes, or until they report, of any."""
    reported, has_changed = sql.select(nodes.c.model).where(nodes.c.source == schema.DAEMON).distinct(), False
    for number, label, model in connection.execute(
        sql.select(*imports.c["id", "label", "model"]).where(_IN_FORCE)
    ).all():
        own = reported.where(nodes.c.id.in_(sql.select(faults.c.node).where(faults.c.import_id == number)))
        found = names.full_model(label, connection.scalars(own).all() or connection.scalars(reported).all())
        if found != model:
            connection.execute(imports.update().where(imports.c.id == number).values(model=found))
            has_changed = True
    if has_changed:
        _derive(connection)


def hand_over(connection: sql.Connection, newcomers: Collection[str]) -> None:
    """An imported node takes the name by which its daemon first reports."""
    imported = connection.scalars(sql.select(nodes.c.name).where(nodes.c.source == IMPORTED)).all()
    unified = names.unify(imported, newcomers)
    for new, old in {unified[name]: name for name in imported if unified[name] in newcomers}.items():
        connection.execute(nodes.update().where(nodes.c.name == old).values(name=new))


def drop_what_daemons_tell(connection: sql.Connection, some: Iterable[Row]) -> None:
    """A daemon's first reports reach back as far as its journal does."""
    for node in some:
        its = (faults.c.node == node["id"], faults.c.at >= node["first_at"], faults.c.import_id.is_not(None))
        connection.execute(faults.delete().where(*its))


def _derive(connection: sql.Connection) -> None:
    connection.execute(faults.delete().where(faults.c.import_id.is_not(None)))
    connection.execute(outages.delete().where(outages.c.is_imported))
    connection.execute(schema.imported_days.delete())
    rows = in_force(connection)
    past = [(row, each) for row in rows for each in faults_of(row.faults)]
    by_name = _claim(connection, past)
    found: dict[tuple[int, str], tuple[Row, float | None]] = {}
    # Of two imports of one fault, that with rates counts, and else the later one.
    for row, each in sorted(past, key=lambda pair: bool(pair[0].fleet_size)):
        node = by_name[each.node]
        if each.fault.at < (node["first_at"] or float("inf")):
            cells = fault_row(node["id"], each.key, each.fault, row.id, bool(row.fleet_size))
            found[node["id"], cells["key"]] = cells, each.ended
    put(connection, faults, (cells for cells, _ in found.values()), "keep")
    put(
        connection,
        outages,
        _outages([(cells["node"], cells["at"], end) for cells, end in found.values() if end]),
        "keep",
    )
    for row in (each for each in rows if each.fleet_size):
        day = {name: getattr(row, name) for name in LABELS} | {"gpu_seconds": row.fleet_size * row.gpus * DAY}
        put(connection, schema.imported_days, (day | {"began": each} for each in range(row.began, row.ended, DAY)))


def _claim(connection: sql.Connection, past: Sequence[tuple[Any, PastFault]]) -> dict[str, Row]:
    """The row of each name's node. Those that only imports know get their labels anew, or are dropped."""
    sources = {row.name: row.source for row in connection.execute(sql.select(nodes.c.name, nodes.c.source))}
    spelt = {each.node for _, each in past}
    unified = names.unify(spelt, {name for name, source in sources.items() if source != IMPORTED})
    claimed = claim_nodes(connection, {unified[name] for name in spelt}, IMPORTED)
    for name in (name for name, source in sources.items() if source == IMPORTED and name not in claimed):
        connection.execute(nodes.delete().where(nodes.c.name == name, nodes.c.source == IMPORTED))
    labels = defaultdict[str, dict[str, Any]](lambda: dict.fromkeys(LABELS, ""))
    for row, each in past:
        given = {name: getattr(row, name) for name in LABELS if getattr(row, name)}
        labels[unified[each.node]] |= given | each.labels | {"gpus": row.gpus}
    put(connection, nodes, (node | labels[name] for name, node in claimed.items() if node["source"] == IMPORTED))
    return {name: claimed[unified[name]] for name in spelt}


def _outages(spans: list[tuple[int, float, float]]) -> list[Row]:
    """Those of a node that overlap become one."""
    merged: list[Row] = []
    for node, began, ended in sorted(spans):
        if merged and merged[-1]["node"] == node and began <= merged[-1]["ended"]:
            merged[-1]["ended"] = max(merged[-1]["ended"], ended)
        else:
            merged.append({"node": node, "began": began, "ended": ended, "is_imported": True})
    return merged
