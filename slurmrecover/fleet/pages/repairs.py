"""The repair queue."""

from collections import Counter
from typing import Any

import sqlalchemy as sql

from slurmrecover.core.facts import Board
from slurmrecover.fleet.page import AT, NODE, ZONE, Column, Figure, Page, Table
from slurmrecover.fleet.pages import records
from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.store import boards
from slurmrecover.fleet.store.schema import DAY, faults, nodes
from slurmrecover.protocol.fleet import Repair

STAGE, WHY, NEXT = Column("stage", "Stage", "state"), Column("reason", "Why", "text"), Column("next", "Next", "text")
BOARD = [Column("serial", "Serial"), Column("slot", "Slot"), Column("part_number", "Part number")]
_REPLACED_DAYS = 30
PERSON, _WAITING = "needs a person", "waiting"
_NEXT = {
    "kept-out": "See slurmrecover report, repair it, and run slurmrecover release.",
    "withheld": "Its mode or its config keeps the daemon from repairing it.",
    "awaiting-budget": "It is still in service, and will be drained when the drain budget allows.",
    "awaiting-idle": "It is repaired when its jobs have ended.",
    "awaiting-link": "Check the cable. The node returns when the port is up.",
    "reset-when-idle": "It is reset once the GPU is idle.",
}


def stage_of(repair: Repair) -> str:
    return PERSON if repair.needs_person else _WAITING if repair.fault.phase in _NEXT else repair.fault.phase


def reason_of(repair: Repair) -> str:
    fault = repair.fault
    return f"{fault.label} on {fault.part}: {'; '.join(filter(None, [fault.explanation, fault.verdict]))}"


def words_of(repair: Repair) -> tuple[str, str, str]:
    """Its stage, why it is open, and what comes next."""
    return stage_of(repair), reason_of(repair), _NEXT.get(repair.fault.phase, "The daemon is repairing it.")


def needs_admin(repair: Repair) -> bool:
    return repair.needs_person or repair.fault.phase in ("withheld", "awaiting-link")


def board_cells(board: Board) -> tuple[str | None, ...]:
    return board.serial or None, board.slot or None, board.part_number or None


def _queue(selection: Selection, news: records.News) -> list[tuple[Any, ...]]:
    """A GPU is named as it was stored with its fault, since the daemon forgets it at a swap."""
    keys = {each.fault.key for _, status in news for each in status.repairs}
    query = sql.select(*faults.c["node", "key", "board"]).where(faults.c.node.in_([node.id for node, _ in news]))
    stored = {(node, key): boards.decode(board) for node, key, board in selection.rows(query) if key in keys}
    rows = []
    for node, status in news:
        for each in status.repairs:
            stage, reason, then = words_of(each)
            board = boards.filled(
                stored.get((node.id, each.fault.key), Board()), boards.of_fault(node.boards, each.fault)
            )
            seconds = max(0.0, selection.now - each.fault.at)
            rows.append((node.name, node.zone, stage, seconds, reason, *board_cells(board), then))
    return rows


def _replaced(selection: Selection) -> Table:
    """The faults of GPUs that their node no longer has, for the return to the vendor."""
    recent = (faults.c.at >= selection.now - _REPLACED_DAYS * DAY, faults.c.board.contains('"uuid"'))
    query = sql.select(*nodes.c["name", "status"], *faults.c["at", "label", "board"]).join(
        faults, faults.c.node == nodes.c.id
    )
    rows = []
    for fault in selection.rows(query.where(*recent, *selection.of_nodes).order_by(faults.c.at.desc())):
        board, cards = boards.decode(fault.board), records.status_of(fault.status).cards
        if successor := next((each for each in cards if each.pci == board.pci and each.uuid != board.uuid), None):
            rows.append((fault.at, fault.name, fault.label, *board_cells(board), successor.serial))
    columns = [AT, NODE, Column("fault", "Fault"), *BOARD, Column("new_serial", "Now in its slot")]
    return Table("replaced", "GPUs replaced after a fault", columns, rows, f"None in the last {_REPLACED_DAYS} days.")


def page(selection: Selection) -> Page:
    rows = _queue(selection, news := records.with_news(selection))
    rows.sort(key=lambda row: (row[2] != PERSON, -row[3]))
    failing = [
        (node.name, node.zone, each.check, each.text, each.fix)
        for node, status in news
        for each in status.findings
        if each.level == "failure" and not status.repairs
    ]
    stages = Counter(row[2] for row in rows)
    figures = [
        Figure("need_a_person", "Need a person", stages[PERSON], is_alarm=stages[PERSON] > 0),
        Figure("waiting", "Waiting", stages[_WAITING]),
        Figure("under_way", "Under way", len(rows) - stages[PERSON] - stages[_WAITING]),
        Figure("oldest", "Oldest", max((row[3] for row in rows), default=None), "seconds"),
    ]
    columns = [NODE, ZONE, STAGE, Column("seconds", "Open for", "seconds"), WHY, *BOARD, NEXT]
    checks = [NODE, ZONE, Column("check", "Check"), Column("text", "Finding", "text"), Column("fix", "Fix", "text")]
    parts = [
        Table("queue", "Queue", columns, rows, "Nothing waits for a repair."),
        Table("checks", "Failed checks without an open repair", checks, failing),
        _replaced(selection),
    ]
    lead = "Repairs that need a person come first, oldest first."
    return Page("Repairs", lead, figures, parts, "/repairs", has_range=False, is_live=True)
