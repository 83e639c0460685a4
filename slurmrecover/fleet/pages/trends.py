"""Faults for each GPU-hour, so that a large group does not look worse than a small one."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import sqlalchemy as sql

from slurmrecover.fleet.page import Chart, Column, Figure, Page, Part, Table, ratio
from slurmrecover.fleet.selection import GROUPS, UNKNOWN, Selection
from slurmrecover.fleet.store import schema
from slurmrecover.fleet.store.schema import DAY, HOUR, imported_days, imports, nodes
from slurmrecover.system.text import counted

_MILLION = 1e6
_MAX_LINES, _MAX_DAILY_POINTS = 6, 31
_WEEK = 7 * DAY
_MOST_HOURS, _FAR_ABOVE = 0.9, 4  # a rate is off the scale at 4 times that of nine GPU-hours in ten
RATE = "per million GPU-hours"


def rate(faults: float, gpu_hours: float) -> float | None:
    return ratio(faults * _MILLION, gpu_hours)


def _with_interval(count: int, gpu_hours: float) -> list[float | None]:
    """The rate, and Poisson's 95%, by Byar's approximation."""

    def bound(mean: int, deviations: float) -> float:
        return mean * (1 - 1 / (9 * mean) + deviations / (3 * math.sqrt(mean))) ** 3 if mean else 0.0

    return [rate(each, gpu_hours) for each in (count, bound(count, -1.96), bound(count + 1, 1.96))]


def gpu_hours(selection: Selection) -> list[Any]:
    """By period and group, from the daemons' samples and from imports."""
    sums, groups = selection.sums, nodes.c[tuple(GROUPS)]
    sampled = sql.select(sums.c.began, *groups, (sql.func.sum(sums.c.gpu_seconds) / HOUR).label("hours"))
    sampled = sampled.join(nodes, nodes.c.id == sums.c.node).where(sums.c.began >= selection.since, *selection.of_nodes)
    found = list(selection.rows(sampled.group_by(sums.c.began, *groups)))
    if _has_imported_hours(selection):
        table = imported_days
        imported = sql.select(*table.c[("began", *GROUPS)], (table.c.gpu_seconds / HOUR).label("hours"))
        found += selection.rows(imported.where(table.c.began >= selection.since, *selection.of_groups(table)))
    return found


def _has_imported_hours(selection: Selection) -> bool:
    """They are known by the day and for whole groups."""
    return selection.span == DAY and "node" not in selection.query


def _faults(selection: Selection) -> Sequence[Any]:
    """One that was imported with GPU-hours stays in their group, whatever its node has reported since."""
    table = schema.faults
    groups = (sql.func.coalesce(imports.c[name], nodes.c[name]).label(name) for name in GROUPS)
    query = sql.select(*table.c["node", "at", "kind", "label", "is_rated", "import_id"], *groups)
    query = query.select_from(table).join(nodes, nodes.c.id == table.c.node)
    query = query.outerjoin(imports, sql.and_(imports.c.id == table.c.import_id, table.c.is_rated))
    found = query.where(table.c.at >= selection.since, *selection.of_names).subquery()
    return selection.rows(sql.select(found).where(*selection.of_groups(found)).order_by("at"))


def page(selection: Selection) -> Page:
    faults, hours, by = _faults(selection), gpu_hours(selection), selection.choice("by", list(GROUPS))
    rated = [each for each in faults if each.is_rated and (each.import_id is None or _has_imported_hours(selection))]
    total = sum(each.hours for each in hours)
    figures = [
        Figure("faults", "Faults", len(faults), hint=f"on {counted(len({each.node for each in faults}), 'node')}"),
        Figure("gpu_hours", "GPU-hours", total, "number", "monitored"),
        Figure("rate", "Fault rate", rate(len(rated), total), "number", RATE),
        Figure("hours_between", "Between faults", ratio(total, len(rated)), "number", "GPU-hours"),
    ]
    tables = [_by_group(name, faults, rated, hours) for name in GROUPS]
    parts: list[Part] = [*_charts(selection, by, faults, rated, hours), *tables, _by_kind(faults)]
    lead = (
        "A fault is an incident that needed an action or interrupted a job. Drills and application bugs are not "
        "counted."
    )
    found = Page("Failure trends", lead, figures, parts, "/trends", switches={"by": GROUPS})
    if unrated := len(faults) - len(rated):
        fix = "To get rates, import them with --fleet-size, and choose whole days and no node name here."
        found.notices.append(
            f"{unrated:,} imported faults are left out of the rates, since their GPU-hours are unknown. {fix}"
        )
    return found


def _by_group(name: str, faults: Sequence[Any], rated: list[Any], hours: list[Any]) -> Table:
    counts, rated_counts = (Counter(getattr(each, name) for each in some) for some in (faults, rated))
    watched = defaultdict[str, float](float)
    for each in hours:
        watched[getattr(each, name)] += each.hours
    rows: list[tuple[Any, ...]] = [
        (group or UNKNOWN, counts[group], watched[group], *_with_interval(rated_counts[group], watched[group]))
        for group in sorted({*counts, *watched})
    ]
    columns = [Column(name, GROUPS[name]), Column("faults", "Faults", "count")]
    numbers = {"gpu_hours": "GPU-hours", "rate": f"Faults {RATE}", "low": "95% from", "high": "95% to"}
    columns += [Column(key, title, "number", has_bars=key == "rate") for key, title in numbers.items()]
    title = f"By {GROUPS[name] if name == 'model' else name}"
    return Table(name, title, columns, sorted(rows, key=lambda row: -(row[3] or 0)), "No data in this range.")


def _by_kind(faults: Sequence[Any]) -> Table:
    counts = Counter((each.kind, each.label) for each in faults)
    rows = [(label, kind, count, count / len(faults)) for (kind, label), count in counts.most_common()]
    columns = [Column("fault", "Fault", "text"), Column("kind", "Kind"), Column("faults", "Faults", "count")]
    return Table(
        "kinds",
        "By fault",
        [*columns, Column("share", "Share", "percent", has_bars=True)],
        rows,
        "No fault in this range.",
    )


def _top(points: list[tuple[float, float]]) -> float | None:
    """Where the axis ends, if a few of these pairs of a rate and its GPU-hours would flatten all the others."""
    if not (points := sorted(each for each in points if each[0])):
        return None
    below = list(accumulate(hours for _, hours in points))
    usual = points[bisect_left(below, _MOST_HOURS * below[-1])][0]
    on_scale = max(value for value, _ in points if value <= _FAR_ABOVE * usual)
    return 1.2 * on_scale if on_scale < points[-1][0] else None


def _charts(selection: Selection, by: str, faults: Sequence[Any], rated: list[Any], hours: list[Any]) -> list[Chart]:
    if not (times := [each.began for each in hours] + [each.at for each in faults]):
        return []
    first, last = int(min(times) // selection.span * selection.span), int(max(times))
    span = selection.span if last - first <= _MAX_DAILY_POINTS * selection.span else _WEEK
    periods, each_period = range(first, last + 1, span), {HOUR: "hour", DAY: "day", _WEEK: "week"}[span]
    watched = defaultdict[str, list[float]](lambda: [0.0] * len(periods))
    for each in hours:
        watched[getattr(each, by)][(each.began - first) // span] += each.hours
    counts = Counter((getattr(each, by), int(each.at - first) // span) for each in rated)
    largest = sorted(watched, key=lambda group: -sum(watched[group]))[:_MAX_LINES]
    rates: dict[str, Sequence[float | None]] = {
        group or UNKNOWN: [rate(counts[group, place], some) for place, some in enumerate(watched[group])]
        for group in sorted(largest)
    }
    points = [
        (rate(counts[group, place], some) or 0.0, some)
        for group in largest
        for place, some in enumerate(watched[group])
    ]
    notes = [f"The {_MAX_LINES} largest of {len(watched)}."] * (len(watched) > _MAX_LINES)
    if top := _top(points):
        notes.append(
            "▲ is off the scale, which one fault in few GPU-hours can cause. The tables give each rate's confidence "
            "interval."
        )
    if rated or not faults:
        return [Chart(f"Fault rate each {each_period}", RATE, list(periods), rates, top=top, note=" ".join(notes))]
    totals = Counter(int(each.at - first) // span for each in faults)
    bars: dict[str, Sequence[float | None]] = {"Faults": [totals[place] for place in range(len(periods))]}
    return [Chart(f"Faults each {each_period}", "faults", list(periods), bars, is_bars=True)]
