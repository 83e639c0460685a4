"""What keeps breaking, and what breaks the most jobs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from slurmrecover.fleet.page import MODEL, NODE, Column, Figure, Page, Table, ratio
from slurmrecover.fleet.pages import records, trends
from slurmrecover.fleet.pages.impact import LOST
from slurmrecover.fleet.selection import UNKNOWN, Selection
from slurmrecover.system.text import counted

_JOBS = Column("jobs", "Jobs interrupted", "count")


def page(selection: Selection) -> Page:
    faults = records.faults(selection)
    broken = [each for each in records.restarts(selection) if each.occasion in records.BROKEN]
    repeats = _repeats(selection, faults)
    theirs = sum(row[1] for row in repeats.rows)
    figures = [
        Figure("faults", "Faults", len(faults), hint=f"on {counted(len({each.node for each in faults}), 'node')}"),
        Figure("offenders", "Repeat offenders", len(repeats.rows), hint="nodes with two or more faults"),
        Figure("share", "Their share", ratio(theirs, len(faults)), "percent", "of all faults"),
        Figure("jobs", "Jobs interrupted", len(broken), hint="counted at each fault"),
    ]
    lead = "The nodes that fail repeatedly, and the hosts and models that interrupt the most jobs."
    return Page("Offenders", lead, figures, [repeats, *_breakers(selection, broken)], "/offenders")


def _repeats(selection: Selection, faults: Sequence[Any]) -> Table:
    by_node, out, rows = defaultdict[int, list[Any]](list), records.seconds_out(selection), []
    for fault in faults:
        by_node[fault.node].append(fault)
    for key, own in by_node.items():
        if len(own) > 1:
            node, [(label, count)] = selection.nodes[key], Counter(each.label for each in own).most_common(1)
            state = records.state_of(selection, node)
            rows.append((node.name, len(own), f"{label} ({count}x)", out.get(key), own[-1].at, node.model, state))
    columns = [NODE, Column("faults", "Faults", "count", has_bars=True), Column("commonest", "Most often", "text")]
    columns += [Column("seconds_out", "Out for", "seconds"), Column("last_at", "Last (UTC)", "time"), MODEL]
    rows.sort(key=lambda row: (-row[1], -row[4]))
    return Table(
        "repeats", "Repeat offenders", [*columns, Column("state", "Now", "state")], rows, "No node failed twice."
    )


def _breakers(selection: Selection, broken: list[Any]) -> list[Table]:
    jobs, lost, hours = Counter[int | str](), defaultdict[int | str, float](float), defaultdict[str, float](float)
    for each in broken:
        for key in (each.node, selection.nodes[each.node].model):
            jobs[key] += 1
            lost[key] += records.lost_gpu_hours(each, selection.now)
    for each in trends.gpu_hours(selection) if broken else ():
        hours[each.model] += each.hours
    worst = sorted(jobs, key=lambda key: (-jobs[key], -lost[key]))
    hosts = [(node.name, node.model, jobs[key], lost[key]) for key in worst if (node := selection.nodes.get(key))]  # type: ignore[arg-type]
    models = [
        (key or UNKNOWN, jobs[key], trends.rate(jobs[key], hours[key]), lost[key])
        for key in worst
        if isinstance(key, str)
    ]
    per_hour, none = Column("rate", f"Jobs {trends.RATE}", "number", has_bars=True), "No job was interrupted."
    return [
        Table(
            "hosts",
            "Hosts that interrupt the most jobs",
            [NODE, MODEL, _JOBS._replace(has_bars=True), LOST],
            hosts,
            none,
        ),
        Table("models", "Models that interrupt the most jobs", [MODEL, _JOBS, per_hour, LOST], models, none),
    ]
