"""Heatmaps. A node is compared with those of its GPU model, and only while it works."""

from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

import sqlalchemy as sql

from slurmrecover.fleet.page import MODEL, NODE, ZONE, Cell, Column, Figure, Heatmap, Page, Part, Table, ratio
from slurmrecover.fleet.selection import UNKNOWN, Selection
from slurmrecover.fleet.store.schema import nodes

_MAX_PERIODS, _MAX_ROWS = 90, 400
_FEWEST_ALIKE = 5
_DEVIATIONS = 3.5 * 1.4826  # of the median deviation, which a few sick nodes cannot move
_LEAST_SECONDS = 600.0
_HOT = 85  # °C, about where a GPU slows down
_BRIEF = 2  # times as far must one period of an otherwise usual node deviate, since single ones are noisy


class _Measure(NamedTuple):
    title: str
    unit: str
    scale: tuple[int, int]
    shown: str
    judged: str
    sign: int  # of a bad deviation
    least: float  # that is worth a mark
    verdict: str
    note: str


_MEASURES = {
    "temperature": _Measure(
        "Temperature",
        "°C",
        (45, 90),
        "heat",
        "loaded_heat",
        1,
        5,
        "hot",
        "The hottest GPU. Only time under load counts for outliers.",
    ),
    "utilisation": _Measure(
        "Utilisation",
        "%",
        (0, 100),
        "use",
        "allocated_use",
        -1,
        20,
        "underused",
        "The mean of the GPUs. Only time allocated to jobs counts for outliers.",
    ),
}


class _Norm(NamedTuple):
    usual: float
    slack: float


def page(selection: Selection) -> Page:
    selection.usual_range = "24h"
    measure = _MEASURES[selection.choice("show", list(_MEASURES))]
    periods = selection.periods(_MAX_PERIODS)
    levels = _levels(selection, measure, periods[0])
    norms = _norms(levels, measure)

    def excess(node: Any, value: float | None) -> float:
        norm = norms.get(node.model)
        return measure.sign * (value - norm.usual) / norm.slack if norm and value is not None else 0.0

    def latest(node: Any) -> float | None:
        return node.heat if measure.shown == "heat" and node.silent_at and node.silent_at >= selection.now else None

    def urgency(node: Any) -> tuple[float, ...]:
        """A node that is hot now comes first, however usual its mean."""
        now = latest(node) or 0
        return now if now >= _HOT or (now and excess(node, now) > _BRIEF) else 0, excess(node, node.level), now

    ranked = sorted((each for each in levels if each.id in selection.nodes), key=urgency, reverse=True)
    rows = [
        (each.name, each.model, each.zone, each.level, norms[each.model].usual, measure.verdict)
        for each in ranked
        if excess(each, each.level) > 1
    ]
    anomalies = {row[0] for row in rows}
    shown = {each.id: each for each in (ranked if selection.is_whole else ranked[: min(selection.limit, _MAX_ROWS)])}
    sums, cells = selection.sums, {}
    values = (_mean(sums, measure.shown), _mean(sums, measure.judged))
    wanted = selection.among(sums) if selection.is_whole else [sums.c.node.in_(shown)]
    query = sql.select(sums.c.node, sums.c.began, *values).where(sums.c.began.in_(periods), *wanted)
    for key, began, value, judged in (row for row in selection.rows(query) if row[0] in shown):
        cells[key, began] = Cell(value, excess(shown[key], judged) > (1 if shown[key].name in anomalies else _BRIEF))
    by_node = Heatmap(
        "nodes",
        "The nodes that are hot now, or furthest from their GPU model's median"
        if measure.shown == "heat"
        else "The nodes furthest from their GPU model's median",
        measure.unit,
        measure.scale,
        periods,
        {each.name: [cells.get((key, began), Cell(None)) for began in periods] for key, each in shown.items()},
        of_nodes=True,
        mark="▲" if measure.sign > 0 else "▼",
        note=f"{len(shown):,} of {len(ranked):,}. {measure.note}",
        latest={each.name: latest(each) for each in shown.values()} if measure.shown == "heat" else None,
    )
    numbers = [Column("value", f"Its mean, {measure.unit}", "number"), Column("usual", "Its model's median", "number")]
    columns = [NODE, MODEL, ZONE, *numbers, Column("verdict", "", "state")]
    none = f"None. Finding outliers needs at least {_FEWEST_ALIKE} busy nodes of a GPU model."
    groups, mean = _by_group(selection, measure, periods)
    figures = [
        Figure("nodes", "Nodes sampled", len(ranked)),
        Figure("mean", f"Mean {measure.title.lower()}, {measure.unit}", mean, "number"),
        Figure("anomalies", "Anomalies", len(rows), hint="over the whole range", is_alarm=bool(rows)),
    ]
    parts: list[Part] = [groups, by_node, Table("anomalies", "Anomalies", columns, rows, none)]
    period = "hour" if selection.range == "24h" else f"day, for at most {_MAX_PERIODS} days"
    lead = f"{measure.title} each {period}, in UTC."
    switches = {"show": {key: each.title for key, each in _MEASURES.items()}}
    return Page("Heatmaps", lead, figures, parts, "/heat", switches=switches)


def _mean(sums: sql.Table, name: str) -> sql.ColumnElement[Any]:
    return sums.c[name] / sql.func.nullif(sums.c[f"{name}_seconds"], 0, type_=sql.Double)


def _totals(sums: sql.Table, name: str) -> list[sql.Label[Any]]:
    return [sql.func.sum(sums.c[name]).label("amount"), sql.func.sum(sums.c[f"{name}_seconds"]).label("seconds")]


def _levels(selection: Selection, measure: _Measure, since: int) -> list[Any]:
    """Of all nodes, so that a filter does not change what is usual."""
    sums = selection.sums
    totals = (
        sql.select(sums.c.node, *_totals(sums, measure.judged)).where(sums.c.began >= since).group_by("node").subquery()
    )
    level = sql.case((totals.c.seconds >= _LEAST_SECONDS, totals.c.amount / totals.c.seconds)).label("level")
    query = sql.select(*nodes.c["id", "name", "model", "zone", "heat", "silent_at"], level).join(
        totals, totals.c.node == nodes.c.id
    )
    return list(selection.rows(query.where(nodes.c.gpus > 0).order_by("name")))


def _norms(levels: list[Any], measure: _Measure) -> dict[str, _Norm]:
    by_model = defaultdict[str, list[float]](list)
    for each in levels:
        by_model[each.model] += [] if each.level is None else [each.level]
    usual = {model: median(values) for model, values in by_model.items() if len(values) >= _FEWEST_ALIKE}
    spread = {model: median(abs(value - middle) for value in by_model[model]) for model, middle in usual.items()}
    return {model: _Norm(usual[model], max(measure.least, _DEVIATIONS * spread[model])) for model in usual}


def _by_group(selection: Selection, measure: _Measure, periods: list[int]) -> tuple[Heatmap, float | None]:
    sums, keys = selection.sums, (selection.sums.c.began, nodes.c.zone, nodes.c.model)
    query = sql.select(*keys, *_totals(sums, measure.shown)).join(nodes, nodes.c.id == sums.c.node)
    found = selection.rows(query.where(sums.c.began >= periods[0], *selection.of_nodes).group_by(*keys))
    cells = {
        (" · ".join(filter(None, [each.zone, each.model])) or UNKNOWN, each.began): Cell(each.amount / each.seconds)
        for each in found
        if each.seconds
    }
    names = sorted({name for name, _ in cells})[:_MAX_ROWS]
    rows = {name: [cells.get((name, began), Cell(None)) for began in periods] for name in names}
    mean = ratio(sum(each.amount for each in found), sum(each.seconds for each in found))
    return Heatmap("groups", "By zone and model", measure.unit, measure.scale, periods, dict(rows)), mean
