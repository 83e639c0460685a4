"""Stores nodes' reports. A report's rows and its receipt are one transaction."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sqlalchemy as sql
from msgspec.structs import replace

from slurmrecover.core.facts import FaultFacts, RunFacts
from slurmrecover.core.model.job_history import Interruption
from slurmrecover.fleet.store import boards, imports, results, schema
from slurmrecover.fleet.store.database import Row, claim_nodes, put
from slurmrecover.fleet.store.rollups import Rollups, sums_of
from slurmrecover.fleet.store.rows import as_json, fault_row, word
from slurmrecover.protocol.fleet import Event, Place, Point, Receipt, Report
from slurmrecover.system.text import printable

_CLOCK_SLACK = 300.0
_MISSED_REPORTS, _LEAST_SILENCE = 3, 20.0
_KEYS_AT_ONCE = 500
_MAX_NUMBER = 2**62
_MAX_SAMPLE_AGE = 900.0  # of one that stands for now
Chooser = Callable[[Report], Iterable[object]]  # of what a webhook is to post


def store(
    connection: sql.Connection,
    reports: Sequence[Report],
    now: float,
    source: str = schema.DAEMON,
    choose: Chooser | None = None,
) -> list[Receipt]:
    names, batch = {report.node for report in reports}, _Batch(now, choose)
    nodes = claim_nodes(connection, names, source, imports.hand_over)
    before = {name: (node["model"], node["first_at"]) for name, node in nodes.items()}
    receipts = [batch.take(nodes[report.node], report) for report in reports]
    put(connection, schema.nodes, (node | {"source": source} for node in nodes.values()))
    batch.write(connection)
    results.take_restarts(connection, (each for report in reports for each in report.status.restarts), now)
    imports.drop_what_daemons_tell(
        connection, (node for name, node in nodes.items() if node["first_at"] != before[name][1])
    )
    if any(node["model"] != before[name][0] for name, node in nodes.items()):
        imports.match_models(connection)
    return receipts


def _receipt(node: Row) -> Receipt:
    return Receipt(Place(node["event_id"], node["event_at"]), Place(node["point_id"], node["point_at"]))


def _add_resumptions(connection: sql.Connection, jobs: Sequence[int]) -> None:
    """The node with rank 0 times the first step, and may report before the node that led the recovery, or after it."""
    table, timed = schema.interruptions, schema.interruptions.alias()
    same = [table.c[name] == timed.c[name] for name in ("job", "attempt", "key", "launch")]
    query = sql.select(table, timed.c.story.label("timed")).join(timed, sql.and_(*same, timed.c.node == schema.NO_NODE))
    for start in range(0, len(jobs), _KEYS_AT_ONCE):
        some = query.where(table.c.job.in_(jobs[start : start + _KEYS_AT_ONCE]), table.c.node != schema.NO_NODE)
        for row in connection.execute(some).all():
            story, later = results.story_of(row.story), results.story_of(row.timed)
            if not story.resumption:
                story = replace(story, resumption=later.resumption, resumed_step=later.resumed_step)
                results.update(connection, row._asdict(), **results.cells_of(story, row.at))


def _keep_boards(connection: sql.Connection, rows: dict[tuple[Any, ...], Row]) -> None:
    """What a fault's first events said about its GPU stands, since the later ones may follow a swap."""
    table, keys = schema.faults, list(rows)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        nodes, faults = zip(*keys[start : start + _KEYS_AT_ONCE], strict=True)
        query = sql.select(*table.c["node", "key", "board"]).where(
            table.c.node.in_(set(nodes)), table.c.key.in_(faults)
        )
        for node, key, board in connection.execute(query):
            if row := rows.get((node, key)):
                row["board"] = as_json(boards.filled(boards.decode(board), boards.decode(row["board"])))


class _Batch:
    def __init__(self, now: float, choose: Chooser | None) -> None:
        self._now, self._choose = now, choose
        self._to_post: list[Row] = []
        self._rows: dict[sql.Table, dict[tuple[Any, ...], Row]] = defaultdict(dict)
        self._amendments: list[Row] = []  # of stories whose recovery had closed
        self._rollups = Rollups()

    def take(self, node: Row, report: Report) -> Receipt:
        known = _receipt(node)
        node["boards"] = boards.with_cards(node["boards"], report.status.cards, self._now)
        if report.after and report.after.event == known.event:
            self._advance(node, "event", report.events)
            for event in report.events:
                self._take_event(node, event)
            if self._choose:
                self._to_post += ({"at": self._now, "json": as_json(each)} for each in self._choose(report))
            if not report.has_more_events:
                self._set_service(node, report.status.is_out, self._time(report.at))
        if report.after and report.after.point == known.point:
            self._advance(node, "point", report.points)
            for point in report.points:
                self._take_point(node, point)
        self._take_status(node, report)
        return _receipt(node)

    def write(self, connection: sql.Connection) -> None:
        _keep_boards(connection, self._rows[schema.faults])
        for table, rows in self._rows.items():
            put(connection, table, rows.values())
        for row in self._amendments:
            results.update(connection, row, story=row["story"])
        _add_resumptions(connection, sorted({row["job"] for row in self._rows[schema.interruptions].values()}))
        if self._to_post:
            connection.execute(schema.outbox.insert(), self._to_post)
        self._rollups.write(connection)

    def _add(self, table: sql.Table, row: Row) -> None:
        self._rows[table][tuple(row[key.name] for key in table.primary_key)] = row

    def _time(self, moment: float) -> float:
        """One from a clock that is far ahead would stay the newest for years."""
        return max(0.0, moment) if moment <= self._now + _CLOCK_SLACK else self._now

    def _advance(self, node: Row, stream: str, rows: Sequence[Event | Point]) -> None:
        if not rows:
            return
        if node[f"{stream}_id"]:
            lost = node[f"lost_{stream}s"] + max(0, rows[0].id - node[f"{stream}_id"] - 1)
            node[f"lost_{stream}s"] = min(lost, _MAX_NUMBER)
        node[f"{stream}_id"], node[f"{stream}_at"] = rows[-1].id, rows[-1].at
        node["first_at"] = min(node["first_at"] or math.inf, self._time(rows[0].at))

    def _take_event(self, node: Row, event: Event) -> None:
        at, fault, run = self._time(event.at), event.facts.fault, event.facts.run
        shared = {"node": node["id"], "job": event.job, "uid": event.uid, "fault": fault and word(fault.key)}
        told = {"kind": word(event.kind), "text": printable(event.text)}
        anomaly = event.anomaly and as_json(event.anomaly)
        self._add(schema.events, {**shared, **told, "at": at, "number": event.id, "sighting": anomaly})
        if fault:
            self._take_fault(node, fault)
        if event.interruption and event.job is not None:
            row = shared | self._interruption(event.interruption, run) | results.cells_of(event.interruption, at)
            if event.interruption.resumption:
                self._add(schema.interruptions, row | {"node": schema.NO_NODE})
            else:
                self._add(schema.interruptions, row) if run else self._amendments.append(row)
        self._set_service(node, event.facts.is_out, at)

    def _take_fault(self, node: Row, fault: FaultFacts) -> None:
        board = boards.of_fault(node["boards"], fault)
        if earlier := self._rows[schema.faults].get((node["id"], word(fault.key))):
            board = boards.filled(boards.decode(earlier["board"]), board)
        self._add(schema.faults, fault_row(node["id"], fault.key, replace(fault, at=self._time(fault.at), board=board)))

    def _interruption(self, story: Interruption, run: RunFacts | None) -> Row:
        run = run or RunFacts("", "", "", 0, 0)
        occasions = {
            "drill": story.drill,
            "evacuated": story.evacuated,
            "hang": story.hang,
            "turned away": story.turned_away,
        }
        occasions |= {"failure": story.failure is not None, "time limit": story.continuation}
        occasions |= {
            "dead node": story.has_returned or bool(story.dead_nodes),
            "asked by its launcher": story.by_launcher,
        }
        occasions |= {"moved early": story.early, "moved for a repair": story.moved, "hit": True}
        attempt, launch = (min(max(0, each), _MAX_NUMBER) for each in (story.attempt, story.launch))
        return {
            "attempt": attempt,
            "launch": launch,
            "key": story.at,
            "at": self._time(story.at),
            "nodes": run.nodes,
            "gpus": run.gpus,
            **{name: word(getattr(run, name)) for name in ("target", "name", "partition", "account")},
            "user_name": word(run.user),
            "occasion": next(name for name, holds in occasions.items() if holds),
        }

    def _set_service(self, node: Row, is_out: bool, at: float) -> None:
        if is_out != (node["out_since"] is not None):
            began = at if is_out else node["out_since"]
            ended = None if is_out else max(at, began)
            self._add(schema.outages, {"node": node["id"], "began": began, "ended": ended, "is_imported": False})
            node["out_since"] = at if is_out else None

    def _take_point(self, node: Row, point: Point) -> None:
        at = self._time(point.at)
        self._add(schema.points, {"node": node["id"], "at": at, "json": as_json(point)})
        self._rollups.add(node["id"], at, sums_of(point))
        heats = (each for each in point.temperature if each is not None and self._now - at < _MAX_SAMPLE_AGE)
        node["heat"] = max(heats, default=None)

    def _take_status(self, node: Row, report: Report) -> None:
        status, inventory, error = report.status, report.inventory, report.at - self._now
        fails = any(each.level == "failure" for each in status.findings)
        has_news = status.repairs or status.runs or status.budgets or status.problems or status.is_out or fails
        node.update(
            {name: word(getattr(inventory, name)) for name in ("zone", "region", "product")},
            # A node whose driver lists no GPU any more still belongs with its like.
            model=word(inventory.model) or node["model"],
            gpus=inventory.gpus or node["gpus"],
            versions=as_json({word(part): word(version) for part, version in sorted(inventory.versions.items())}),
            mode=word(status.mode),
            status=as_json(status),
            score=status.score,
            is_wary=status.is_degraded,
            has_news=bool(has_news),
            has_drift=any(each.check == "firmware" for each in status.findings),
            seen_at=self._now,
            silent_at=self._now + max(_LEAST_SILENCE, _MISSED_REPORTS * report.interval),
            clock_error=error if abs(error) > _CLOCK_SLACK else None,
        )
