"""The nodes and the stretch of time that a URL asks for."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
import sqlalchemy as sql

from slurmrecover.admin.nodes import OutNode
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet import tasks
from slurmrecover.fleet.store import schema
from slurmrecover.fleet.store.schema import DAY, HOUR, nodes

RANGES = {"24h": "24 hours", "7d": "7 days", "30d": "30 days", "90d": "90 days", "all": "All time"}
GROUPS = {"model": "GPU model", "zone": "Zone", "region": "Region"}
UNKNOWN = "(unknown)"
_ROWS = 25
_MAX_SLURM_AGE = 900.0  # of its list of nodes, which then no longer counts


class QueryError(SlurmRecoverError):
    def __init__(self, text: str, status: int = 400) -> None:
        super().__init__(text)
        self.status = status


def whole_number(name: str, text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise QueryError(f"{name} must be a whole number, not {text[:40]!r}.")
    return int(text)


class Selection:
    """A range is whole hours or days in UTC, so that counts and GPU-hours cover the same time."""

    def __init__(
        self, connection: sql.Connection, query: Mapping[str, str], now: float, is_whole: bool = False
    ) -> None:
        """`is_whole` is for an export, which has the rows that a page leaves out."""
        self.connection, self.now, self.is_whole = connection, now, is_whole
        self.query = {key: value for key, value in query.items() if value}
        if not all(map(str.isprintable, self.query.values())):
            raise QueryError("A filter must not contain control characters.")
        self.usual_range = "30d"
        self.limit = whole_number("rows", self.query.get("rows", str(_ROWS)))
        self.choice("range", list(RANGES))

    def choice(self, name: str, choices: Sequence[str]) -> str:
        if (chosen := self.query.get(name, choices[0])) not in choices:
            raise QueryError(f"{name} must be one of {', '.join(choices)}, not {chosen[:40]!r}.")
        return chosen

    @property
    def range(self) -> str:
        return self.query.get("range", self.usual_range)

    @property
    def span(self) -> int:
        return HOUR if self.range == "24h" else DAY

    @property
    def sums(self) -> sql.Table:
        return schema.hours if self.span == HOUR else schema.days

    @property
    def since(self) -> int:
        return 0 if self.range == "all" else (int(self.now // self.span) - int(self.range[:-1]) + 1) * self.span

    def periods(self, most: int) -> list[int]:
        """When each of the last ones began."""
        return list(range(self.since, int(self.now) + 1, self.span)[-most:])

    def of_groups(self, table: sql.FromClause) -> list[sql.ColumnElement[bool]]:
        chosen = {name: self.query[name] for name in GROUPS if name in self.query}
        return [table.c[name] == ("" if value == UNKNOWN else value) for name, value in chosen.items()]

    @property
    def of_names(self) -> list[sql.ColumnElement[bool]]:
        return [nodes.c.name.icontains(self.query["node"], autoescape=True)] if "node" in self.query else []

    @property
    def of_nodes(self) -> list[sql.ColumnElement[bool]]:
        return [*self.of_groups(nodes), *self.of_names]

    def among(self, table: sql.Table) -> list[sql.ColumnElement[bool]]:
        return [table.c.node.in_(sql.select(nodes.c.id).where(*self.of_nodes))] if self.of_nodes else []

    def rows(self, query: sql.Executable) -> Sequence[Any]:
        return self.connection.execute(query).all()

    @cached_property
    def nodes(self) -> dict[int, Any]:
        columns = (each for each in nodes.c if each.name not in ("status", "versions", "boards"))
        return {row.id: row for row in self.rows(sql.select(*columns).where(*self.of_nodes).order_by("name"))}

    @cached_property
    def tasks(self) -> dict[str, Any]:
        return {row.name: row for row in self.rows(sql.select(schema.tasks))}

    @property
    def hears_slurm(self) -> bool:
        task = self.tasks.get(tasks.SLURM)
        return bool(task and task.done_at and self.now - task.done_at < _MAX_SLURM_AGE)

    @cached_property
    def slurm_out(self) -> dict[str, OutNode]:
        """Whatever the filters. A repair whose end a daemon has reported since Slurm was asked is over."""
        if not self.hears_slurm:
            return {}
        is_back = sql.and_(nodes.c.out_since.is_(None), nodes.c.seen_at > self.tasks[tasks.SLURM].done_at)
        query = sql.select(schema.slurm_out.c.json, is_back).outerjoin(nodes, nodes.c.name == schema.slurm_out.c.name)
        found = ((msgspec.json.decode(text, type=OutNode), is_back) for text, is_back in self.rows(query))
        return {each.node: each for each, is_back in found if not (is_back and each.kind == "repair")}

    def choices(self) -> dict[str, list[str]]:
        found = self.rows(sql.union(*(sql.select(*each.c[tuple(GROUPS)]) for each in (nodes, schema.imported_days))))
        return {name: sorted({getattr(row, name) or UNKNOWN for row in found}) for name in GROUPS}
