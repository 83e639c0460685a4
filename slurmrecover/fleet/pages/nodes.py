"""The list of nodes, and each node's own page."""

from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import msgspec
import sqlalchemy as sql

from slurmrecover.admin.nodes import OutNode
from slurmrecover.core.facts import Board
from slurmrecover.fleet.page import AT, JOB, MODEL, NODE, ZONE, Chart, Column, Figure, Page, Part, Table, ratio
from slurmrecover.fleet.pages import firmware, impact, records, repairs
from slurmrecover.fleet.selection import QueryError, Selection
from slurmrecover.fleet.store import boards, schema
from slurmrecover.fleet.store.schema import events, faults, interruptions, outages, points
from slurmrecover.protocol.fleet import Point, Status

_MAX_EVENTS, _MAX_PERIODS, _MAX_POINTS = 1000, 366, 1500
_SCORE = Column("score", "Score", "number")
TOLD = [Column("kind", "Kind", "state"), Column("text", "What happened", "text")]
EVIDENCE = [Column("fault", "Fault"), Column("part", "Part"), Column("explanation", "Meaning", "text")]
EVIDENCE += [*repairs.BOARD, Column("lines", "Kernel log lines", "code")]


def evidence(fault: Any) -> tuple[str | None, ...]:
    meaning = "; ".join(filter(None, [fault.explanation, fault.verdict]))
    return fault.label, fault.part, meaning, *repairs.board_cells(boards.decode(fault.board)), fault.lines


def list_page(selection: Selection) -> Page:
    counts = Counter(each.node for each in records.faults(selection))
    ranked = sorted(selection.nodes.values(), key=lambda node: (-(node.score or 0), -counts[node.id]))
    rows = [
        (each.name, records.state_of(selection, each), each.score, counts[each.id], *kind)
        for each in ranked
        for kind in [(each.gpus or None, each.model, each.zone, each.region, each.mode)]
    ]
    columns = [NODE, Column("state", "Now", "state"), _SCORE, Column("faults", "Faults", "count")]
    columns += [Column("gpus", "GPUs", "count"), MODEL, ZONE, Column("region", "Region"), Column("mode", "Mode")]
    table = Table("nodes", "Nodes", columns, rows, "No node matches.")
    return Page("Nodes", "The worst health score comes first. 0 is best.", (), [table], "/nodes")


def page(selection: Selection, name: str) -> Page:
    found = selection.rows(sql.select(schema.nodes).where(schema.nodes.c.name == name)) if name.isprintable() else []
    if not found and (listed := selection.slurm_out.get(name)):
        lead, path = "No daemon has reported from it.", f"/nodes/{quote(name, safe='')}"
        return Page(name, lead, path=path, has_range=False, has_filters=False, notices=[_in_slurm(listed)])
    if not found:
        raise QueryError(f"No node is named {name[:255]!r}. The Nodes page lists the known nodes.", 404)
    [node], now = found, selection.now
    status = records.status_of(node.status)
    selection.usual_range = "all" if node.source == schema.IMPORTED else "30d"

    def own(table: sql.Table) -> Sequence[Any]:
        query = sql.select(table).where(table.c.node == node.id, table.c.at >= selection.since)
        return selection.rows(query.order_by(table.c.at.desc()).limit(_MAX_EVENTS if table is events else None))

    failures, jobs = own(faults), own(interruptions)
    spans = selection.rows(sql.select(outages.c.began, outages.c.ended).where(outages.c.node == node.id))
    out = sum(max(0.0, (ended or now) - max(began, selection.since)) for began, ended in spans)
    state = records.state_of(selection, node)
    figures = [
        Figure("state", "Now", state, "word", f"mode {node.mode}" if node.mode else "", state in ("out", "silent")),
        Figure("score", "Health score", node.score, "number", "0 is best", node.is_wary),
        Figure("faults", "Faults", len(failures)),
        Figure("jobs", "Jobs broken", sum(each.occasion in records.BROKEN for each in jobs)),
        Figure("seconds_out", "Out of service", out or None, "seconds", "for its faults, in this range"),
        Figure(
            "report_age",
            "Last report",
            node.seen_at and max(0.0, now - node.seen_at),
            "seconds",
            "ago" * bool(node.seen_at),
        ),
    ]
    job_rows = [(each.at, *impact.job_cells(each), *impact.restart_cells(each, now)) for each in jobs]
    timeline = [(each.at, each.kind, each.text, each.job) for each in own(events)]
    parts: list[Part] = [
        *(each for each in _condition(status) if each.rows),
        Table(
            "faults", "Faults and their evidence", [AT, *EVIDENCE], [(each.at, *evidence(each)) for each in failures]
        ),
        Table("jobs", "Jobs interrupted", [AT, *impact.JOB_COLUMNS, *impact.RESTART_COLUMNS], job_rows),
        Table("timeline", "Timeline", [AT, *TOLD, JOB], timeline, "No events in this range."),
        *_charts(selection, node, status),
        *(each for each in _inventory(node, status) if each.rows),
    ]
    facts = [node.model and f"{node.gpus or '?'} x {node.model}", node.product, node.zone, node.region]
    lead = " · ".join(filter(None, facts)) or "Only its faults are known."
    shown = Page(name, lead, figures, parts, f"/nodes/{quote(name, safe='')}", has_filters=False)
    if name in selection.slurm_out:
        shown.notices.append(_in_slurm(selection.slurm_out[name]))
    if node.lost_events or node.lost_points:
        lost = f"{node.lost_points:,} samples and {node.lost_events:,} events"
        shown.notices.append(f"Its journal dropped {lost} before they could be sent.")
    return shown


def _in_slurm(node: OutNode) -> str:
    return f"In Slurm it is {node.state}, by {node.by}: {node.reason}. Next, {node.next}."


def _condition(status: Status) -> list[Table]:
    open_ones = [(each.fault.at, repairs.stage_of(each), repairs.reason_of(each)) for each in status.repairs]
    terms = [(each.name, each.points, "; ".join(each.reasons), each.advice) for each in status.terms]
    findings = [(each.level, each.check, each.text, each.fix) for each in status.findings]
    scored = [Column("term", "Term"), Column("points", "Adds", "number"), Column("reasons", "Why", "text")]
    checked = [Column("level", "", "state"), Column("check", "Check"), Column("text", "Finding", "text")]
    return [
        Table("repairs", "Open repairs", [AT, repairs.STAGE, repairs.WHY], open_ones),
        Table("terms", "Health score breakdown", [*scored, Column("advice", "To do", "text")], terms),
        Table("findings", "Checks", [*checked, Column("fix", "Fix", "text")], findings),
    ]


def _inventory(node: Any, status: Status) -> list[Table]:
    columns = [Column("gpu", "GPU"), Column("pci", "PCI"), Column("uuid", "UUID", "text"), *repairs.BOARD]
    known = boards.by_uuid(node.boards)
    cards = [
        (each.name, each.pci, each.uuid, *repairs.board_cells(board), each.condition, each.score)
        for each in status.cards
        for board in [known.get(each.uuid, Board(serial=each.serial or ""))]
    ]
    return [
        Table("gpus", "GPUs", [*columns, Column("condition", "Condition"), _SCORE], cards),
        Table(
            "versions", "Versions", [firmware.PART, firmware.VERSION], list(firmware.versions_of(node.versions).items())
        ),
    ]


def _charts(selection: Selection, node: Any, status: Status) -> list[Chart]:
    """Each GPU's samples while they are kept, and the sums for the range."""
    query = sql.select(points.c.at, points.c.json).where(points.c.node == node.id).order_by(points.c.at.desc())
    recent = {at: msgspec.json.decode(text, type=Point) for at, text in selection.rows(query.limit(_MAX_POINTS))[::-1]}
    heats: dict[str, Sequence[float | None]] = {
        card.name: [each.temperature[place] if place < len(each.temperature) else None for each in recent.values()]
        for place, card in enumerate(status.cards)
    }
    sums = selection.sums
    query = sql.select(sums).where(sums.c.began.in_(selection.periods(_MAX_PERIODS)), sums.c.node == node.id)
    rows = selection.rows(query.order_by("began"))
    means: dict[str, Sequence[float | None]] = {
        "Health score": [ratio(each.score, each.seconds) for each in rows],
        "Hottest GPU, °C": [ratio(each.heat, each.heat_seconds) for each in rows],
        "Utilisation, %": [ratio(each.use, each.use_seconds) for each in rows],
    }
    return [
        Chart("Each GPU's latest temperatures", "°C", list(recent), heats, from_zero=False),
        Chart("Means over the range", "", [each.began for each in rows], means if len(rows) > 1 else {}),
    ]
