"""Deletes what has grown old, a little at a time, so that no report waits long for it."""

from typing import NamedTuple

import sqlalchemy as sql

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet.store import schema
from slurmrecover.fleet.store.database import Database
from slurmrecover.fleet.store.schema import DAY

_NODES_AT_ONCE = 200


class Retention(NamedTuple):
    """In days."""

    samples: float = 1
    hours: float = 7
    events: float = 90
    history: float | None = None  # faults, interruptions, outages and daily sums


def prune(database: Database, keep: Retention, now: float) -> None:
    by_node = [(schema.points.c.at, keep.samples), (schema.events.c.at, keep.events)]
    by_time = [(schema.hours.c.began, keep.hours)]
    if keep.history:
        by_node += [(each, keep.history) for each in (schema.faults.c.at, schema.interruptions.c.at)]
        by_node.append((schema.outages.c.ended, keep.history))
        by_time += [(each.c.began, keep.history) for each in (schema.days, schema.imported_days)]
        by_time.append((schema.imports.c.ended, keep.history))
    with database.reading() as connection:
        nodes = [schema.NO_NODE, *connection.scalars(sql.select(schema.nodes.c.id).order_by("id"))]
        deletions = [
            column.table.delete().where(column == began)
            for column, days in by_time
            for began in connection.scalars(sql.select(column).where(column < int(now - days * DAY)).distinct())
        ]
    for start in range(0, len(nodes), _NODES_AT_ONCE):
        some = nodes[start : start + _NODES_AT_ONCE]
        deletions += [
            column.table.delete().where(column.table.c.node.in_(some), column < now - days * DAY)
            for column, days in by_node
        ]
    for deletion in deletions:
        with database.writing() as connection:
            connection.execute(deletion)


def retire(database: Database, names: list[str], now: float) -> None:
    """Their history stays, and their next report brings them back."""
    nodes, outages = schema.nodes, schema.outages
    with database.writing() as connection:
        for name in names:
            if (node := connection.scalar(sql.select(nodes.c.id).where(nodes.c.name == name))) is None:
                raise SlurmRecoverError(f"The database has no node {name!r}, so nothing was changed.")
            cleared = dict.fromkeys(("silent_at", "out_since")) | dict.fromkeys(("has_news", "is_wary"), False)
            connection.execute(nodes.update().where(nodes.c.id == node).values(cleared))
            open_ones = outages.update().where(outages.c.node == node, outages.c.ended.is_(None))
            connection.execute(open_ones.values(ended=now))
