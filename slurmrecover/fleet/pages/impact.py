"""What faults cost."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

import sqlalchemy as sql

from slurmrecover.admin.explain import PHASES, timed_until
from slurmrecover.fleet.page import AT, JOB, NODE, USER, Chart, Column, Figure, Page, Part, Table, ratio
from slurmrecover.fleet.pages import records
from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.store import results
from slurmrecover.fleet.store.schema import HOUR

_MAX_PERIODS = 366
_TIMED = {
    **dict.fromkeys((results.WAITING, results.HELD), "until now"),
    results.CANCELLED: "until it was cancelled",
    results.UNKNOWN: "until it was last seen waiting",
}
LOST = Column("lost_gpu_hours", "GPU-hours lost", "number")
JOB_COLUMNS = [JOB, Column("name", "Name"), USER, Column("account", "Account"), Column("array_id", "Array task")]
RESTART_COLUMNS = [
    Column("occasion", "Occasion"),
    Column("gpus", "GPUs", "count"),
    Column("seconds", "Recovery", "seconds"),
    LOST,
    Column("result", "Result", "state"),
    Column("timed_until", "Timed"),
    Column("steps_redone", "Steps redone", "count"),
]


def job_cells(each: Any) -> tuple[Any, ...]:
    return each.job, each.name, records.user_of(each), each.account, each.target if "_" in each.target else None


def restart_cells(each: Any, now: float) -> tuple[Any, ...]:
    story, (result, seconds) = results.story_of(each.story), results.as_of(each, now)
    until = timed_until(story) if result == results.RESTARTED else _TIMED.get(result)
    return each.occasion, each.gpus, seconds, records.lost_gpu_hours(each, now), result, until, story.steps_redone


def interruptions(selection: Selection, found: Sequence[Any], key: str, title: str, if_empty: str = "None.") -> Table:
    rows = [
        (each.at, *job_cells(each), selection.nodes[each.node].name, *restart_cells(each, selection.now))
        for each in found
    ]
    return Table(key, title, [AT, *JOB_COLUMNS, NODE, *RESTART_COLUMNS], rows, if_empty)


def steps_redone(restarted: Sequence[Any]) -> Figure:
    counts = [count for each in restarted if (count := results.story_of(each.story).steps_redone) is not None]
    hint = f"unknown for {len(restarted) - len(counts):,} of {len(restarted):,}" * (len(counts) < len(restarted))
    return Figure("steps_redone", "Steps redone", sum(counts) if counts or not restarted else None, hint=hint)


def page(selection: Selection) -> Page:
    found, sums = records.restarts(selection), selection.sums
    restarted = [each for each in found if each.result == results.RESTARTED]
    query = sql.select(sql.func.sum(sums.c.allocated_seconds)).where(sums.c.began >= selection.since)
    allocated = (selection.rows(query.where(*selection.among(sums)))[0][0] or 0.0) / HOUR
    lost = sum(records.lost_gpu_hours(each, selection.now) for each in found)
    out = sum(selection.nodes[key].gpus * seconds for key, seconds in records.seconds_out(selection).items()) / HOUR
    times = sorted(each.seconds for each in restarted)
    rest = Counter(results.as_of(each, selection.now)[0] for each in found if each.result != results.RESTARTED)
    others = "besides " * bool(rest) + ", ".join(f"{count:,} {result}" for result, count in rest.most_common())
    figures = [
        Figure("retries", "Retries", len(restarted), hint=others),
        Figure("recovery", "Recovery time", median(times) if times else None, "seconds", "median"),
        steps_redone(restarted),
        Figure("lost_gpu_hours", "Lost by jobs", lost, "number", "GPU-hours in recoveries"),
        Figure("out_gpu_hours", "Lost by nodes", out, "number", "GPU-hours out of service"),
        Figure("allocated_gpu_hours", "Allocated to jobs", allocated, "number", "GPU-hours"),
        Figure("goodput", "Goodput", ratio(allocated, allocated and allocated + lost), "percent", "an upper bound"),
    ]
    lead = (
        "Goodput is the GPU-hours allocated to jobs, divided by that plus the GPU-hours lost in recoveries. A "
        "recovery lasts until the job's first step or, if it reports no steps, until it runs again. The cost of "
        "a job that is still waiting keeps growing. Redone steps and jobs that were not requeued are not counted."
    )
    parts: list[Part] = [
        _chart(selection, restarted),
        phases([results.story_of(each.story).spent for each in restarted]),
        interruptions(selection, found, "interruptions", "Interruptions"),
    ]
    return Page("Impact", lead, figures, parts, "/impact")


def phases(spent: Sequence[dict[str, float]]) -> Table:
    by_phase = defaultdict[str, list[float]](list)
    for each in spent:
        for phase, seconds in each.items():
            by_phase[phase].append(seconds)
    total, rows = sum(map(sum, by_phase.values())), []
    for phase in (each for each in dict.fromkeys([*PHASES, *by_phase]) if each in by_phase):
        times = sorted(by_phase[phase])
        high = times[math.ceil(0.9 * len(times)) - 1]
        rows.append((phase, PHASES.get(phase, ""), len(times), median(times), high, ratio(sum(times), total)))
    columns = [Column("phase", "Phase"), Column("meaning", "Meaning", "text"), Column("count", "Times", "count")]
    columns += [Column("median", "Median", "seconds"), Column("p90", "90th percentile", "seconds")]
    columns.append(Column("share", "Share of the time", "percent", has_bars=True))
    return Table("phases", "Recovery time by phase", columns, rows, "No job was restarted.")


def _chart(selection: Selection, restarted: list[Any]) -> Chart:
    span = selection.span
    counts = Counter((each.occasion, each.at // span * span) for each in restarted)
    first = min((began for _, began in counts), default=0) if selection.range == "all" else 0
    periods = [each for each in selection.periods(_MAX_PERIODS) if each >= first]
    occasions = Counter(each.occasion for each in restarted).most_common()
    series: dict[str, Sequence[float | None]] = {
        occasion: [counts[occasion, began] for began in periods] for occasion, _ in occasions
    }
    return Chart(f"Retries each {'hour' if span == HOUR else 'day'}", "retries", periods, series, is_bars=True)
