"""What several pages read."""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sql

from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.store import results, schema
from slurmrecover.fleet.store.schema import interruptions, nodes
from slurmrecover.protocol.fleet import Status

BROKEN = ("hit", "turned away")  # the occasions that are a node's fault
PLANNED = ("drill", "evacuated")  # which count in no cost
status_of = msgspec.json.Decoder(Status).decode
News = list[tuple[Any, Status]]


def is_silent(node: Any, now: float) -> bool:
    return node.silent_at is not None and node.silent_at < now


def state_of(selection: Selection, node: Any) -> str:
    if node.out_since is not None or node.name in selection.slurm_out:
        return "out"
    if node.silent_at is None:
        return "imported" if node.source == schema.IMPORTED else "retired"
    return "silent" if is_silent(node, selection.now) else "wary" if node.is_wary else "in service"


def with_news(selection: Selection) -> News:
    query = sql.select(nodes).where(nodes.c.has_news, *selection.of_nodes).order_by("name")
    return [(node, status_of(node.status)) for node in selection.rows(query)]


def faults(selection: Selection) -> Sequence[Any]:
    table = schema.faults
    query = sql.select(*table.c["node", "at", "kind", "label"]).order_by("at")
    found = selection.rows(query.where(table.c.at >= selection.since, *selection.among(table)))
    return [each for each in found if each.node in selection.nodes]


def restarts(selection: Selection) -> list[Any]:
    """Without those that were planned."""
    query = sql.select(interruptions).where(
        interruptions.c.at >= selection.since, interruptions.c.occasion.not_in(PLANNED)
    )
    found = selection.rows(query.where(*selection.among(interruptions)))
    return once_each([each for each in found if each.node in selection.nodes])


def once_each(found: Sequence[Any]) -> list[Any]:
    """Several nodes can tell of one interruption, and the one that led its recovery counts. The newest first."""
    fullest_last = sorted(found, key=lambda each: (results.RANKED.index(each.result), each.seconds))
    return sorted({run_of(each): each for each in fullest_last}.values(), key=lambda each: -each.at)


def run_of(restart: Any) -> tuple[int, int, int]:
    return restart.job, restart.attempt, restart.launch


def user_of(restart: Any) -> str:
    return str(restart.user_name or ("" if restart.uid is None else f"uid {restart.uid}"))


def lost_gpu_hours(restart: Any, now: float) -> float:
    return float(restart.gpus * (results.as_of(restart, now)[1] or 0.0) / schema.HOUR)


def seconds_out(selection: Selection) -> dict[int, float]:
    table, totals = schema.outages, dict[int, float]()
    query = sql.select(*table.c["node", "began", "ended"]).where(
        sql.func.coalesce(table.c.ended, selection.now) >= selection.since
    )
    for node, began, ended in selection.rows(query.where(*selection.among(table))):
        if node in selection.nodes:
            length = (selection.now if ended is None else ended) - max(began, selection.since)
            totals[node] = totals.get(node, 0.0) + max(0.0, length)
    return totals
