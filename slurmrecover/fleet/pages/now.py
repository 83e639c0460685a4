"""What is broken now."""

from typing import Any

import sqlalchemy as sql

from slurmrecover.core.repair.budget import limit_for
from slurmrecover.fleet import tasks
from slurmrecover.fleet.page import AT, JOB, NODE, USER, ZONE, Column, Figure, Page, Table, in_words
from slurmrecover.fleet.pages import impact, latest, records, repairs
from slurmrecover.fleet.selection import GROUPS, Selection
from slurmrecover.fleet.store import results
from slurmrecover.fleet.store.schema import interruptions, nodes


def page(selection: Selection) -> Page:
    news, now = records.with_news(selection), selection.now
    expected = [node for node in selection.nodes.values() if node.silent_at is not None]
    states = {node.name: records.state_of(selection, node) for node in expected}
    out, runs = out_of_service(selection, news), _runs(selection, news)
    silent = _silent([node for node in expected if records.is_silent(node, now)], now)
    people = sum(row[3] == repairs.PERSON for row in out.rows)
    used, limit = _drain_budget(selection)
    observing = sum(node.mode != "act" for node in expected)
    over = sum(status.is_over_budget for _, status in news)
    of_all = f"of {len({*states, *(row[0] for row in out.rows)}):,} nodes"
    of_all += f"; {observing:,} only observe" if observing else ""
    waiting = sum(row[3] in (results.WAITING, results.HELD) for row in runs.rows)
    figures = [
        Figure(
            "in_service", "In service", sum(each in ("in service", "wary") for each in states.values()), hint=of_all
        ),
        Figure("out", "Out of service", len(out.rows), hint=f"{people:,} need a person", is_alarm=people > 0),
        Figure("recoveries", "Jobs recovering", len(runs.rows), hint=f"{waiting:,} in the queue" * bool(waiting)),
        Figure("silent", "Silent", len(silent.rows), hint="missed three reports", is_alarm=bool(silent.rows)),
        Figure("wary", "Wary", sum(node.is_wary for node in expected), hint="with a high health score"),
        Figure(
            "drains_left",
            "Drains left",
            max(0, limit - used) if limit is not None else None,
            hint=f"{over:,} faulty nodes wait to be drained"
            if over
            else f"{used:,} of {limit:,} used"
            if limit
            else "",
            is_alarm=bool(over or (limit and used >= limit)),
        ),
    ]
    parts = [out, runs, silent, latest.faults(selection, news), _budgets(news), _troubles(news, expected)]
    lead = "What is out of service, and what is being done."
    return Page("Now", lead, figures, parts, has_range=False, is_live=True, notices=notices(selection))


def notices(selection: Selection) -> list[str]:
    found, slurm, webhook = [], selection.tasks.get(tasks.SLURM), selection.tasks.get(tasks.WEBHOOK)
    if slurm and slurm.problem and selection.hears_slurm:
        found.append(f"Slurm last responded at {in_words(slurm.done_at, 'time')} UTC. {slurm.problem}")
    elif not selection.hears_slurm and any(node.silent_at for node in selection.nodes.values()):
        cause = slurm.problem if slurm and slurm.problem else "The collector is not querying Slurm."
        found.append(
            "There is no data from Slurm, so a node that is down, or that others drained, may count as in "
            f"service. {cause}"
        )
    if webhook and webhook.problem:
        found.append(f"Cannot post to the webhook, and will retry: {webhook.problem}")
    return found


def out_of_service(selection: Selection, news: records.News) -> Table:
    """A daemon knows more about its own repair, and knows it sooner. Slurm tells of all else."""
    zones, rows = {node.name: node.zone for node in selection.nodes.values()}, dict[str, tuple[Any, ...]]()
    for name, each in selection.slurm_out.items():
        # Of a node that has never reported, only the name is known.
        is_named = selection.query.get("node", "").casefold() in name.casefold()
        if name in zones or (is_named and selection.query.keys().isdisjoint(GROUPS)):
            stage = repairs.PERSON if each.needs_person else each.state
            reason = f"{each.state}: {each.reason}" if each.needs_person else each.reason
            rows[name] = (each.since, stage, reason, each.by, each.next)
    for node, status in news:
        if node.out_since is not None:
            worst = max(status.repairs, key=lambda each: each.needs_person, default=None)
            stage, reason, then = repairs.words_of(worst) if worst else ("", "", "")
            if node.name not in rows or (worst and not records.is_silent(node, selection.now)):
                rows[node.name] = (node.out_since, stage, reason, "slurmrecover", then)
    cells = [
        (name, zones.get(name, ""), None if since is None else max(0.0, selection.now - since), *told)
        for name, (since, *told) in rows.items()
    ]
    columns = [NODE, ZONE, Column("seconds", "Out for", "seconds"), repairs.STAGE, repairs.WHY, Column("by", "By")]
    cells.sort(key=lambda row: (row[3] != repairs.PERSON, row[2] or 0.0))
    none = "No node that matches the filter is out of service." if selection.of_nodes else "No node is out of service."
    return Table("out", "Out of service", [*columns, repairs.NEXT], cells, none)


def _runs(selection: Selection, news: records.News) -> Table:
    """Those that daemons are at, and those that they have left waiting in the queue."""
    led = {run.job: (node.name, run) for node, status in news for run in status.runs}
    waiting = [each for each in results.followed(selection.connection, selection.now) if each.result != results.ENDED]
    known = selection.rows(sql.select(interruptions).where(interruptions.c.job.in_(led)))
    rows: dict[int, tuple[Any, ...]] = {
        job: (job, run.name, node, run.phase, run.at, None, None, None) for job, (node, run) in led.items()
    }
    for each in records.once_each([each for each in (*known, *waiting) if each.node in selection.nodes])[::-1]:
        result, seconds = results.as_of(each, selection.now)
        if result in (results.WAITING, results.HELD):
            what = (each.job, each.name, selection.nodes[each.node].name, result, each.at)
            lost = None if each.occasion in records.PLANNED else records.lost_gpu_hours(each, selection.now)
            rows[each.job] = (*what, records.user_of(each), seconds, lost)
        elif each.job in rows:
            rows[each.job] = (*rows[each.job][:5], records.user_of(each), None, None)
    columns = [JOB, Column("name", "Name"), NODE, Column("phase", "Phase", "state"), AT._replace(title="Since (UTC)")]
    columns += [USER, Column("seconds", "Lost so far", "seconds"), impact.LOST]
    return Table("recoveries", "Recoveries under way", columns, sorted(rows.values(), key=lambda row: row[4]))


def _silent(silent: list[Any], now: float) -> Table:
    rows = [(node.name, node.zone, node.seen_at, now - node.seen_at) for node in silent]
    columns = [NODE, ZONE, AT._replace(title="Last report (UTC)"), Column("seconds", "Silent for", "seconds")]
    note = "For a node that is gone for good: slurmrecover fleet retire NODE"
    return Table("silent", "Silent nodes", columns, sorted(rows, key=lambda row: row[3]), note=note)


def _budgets(news: records.News) -> Table:
    rows = [
        (node.name, each.name, each.part, each.used, each.limit, "spent" if each.used >= each.limit else "has room")
        for node, status in news
        for each in status.budgets
    ]
    columns = [NODE, Column("budget", "Budget"), Column("part", "Part"), Column("used", "Used", "count")]
    columns += [Column("limit", "Limit", "count"), Column("state", "State", "state")]
    return Table("budgets", "Repair budgets in use", columns, sorted(rows, key=lambda row: row[4] - row[3]))


def _troubles(news: records.News, expected: list[Any]) -> Table:
    rows = [(node.name, problem) for node, status in news for problem in status.problems]
    rows += [(node.name, f"Its clock is off by {node.clock_error:+,.0f} s.") for node in expected if node.clock_error]
    return Table("problems", "Daemons with problems", [NODE, Column("problem", "Problem", "text")], rows)


def _drain_budget(selection: Selection) -> tuple[int, int | None]:
    """The whole cluster's, whatever the filters."""
    expected = (nodes.c.silent_at.is_not(None), nodes.c.gpus > 0)
    [(count, used)] = selection.rows(sql.select(sql.func.count(), sql.func.count(nodes.c.out_since)).where(*expected))
    for (text,) in selection.rows(
        sql.select(nodes.c.status).where(*expected).order_by(nodes.c.seen_at.desc()).limit(1)
    ):
        status = records.status_of(text)
        return used, limit_for(count, status.drains, status.drain_percent)
    return 0, None
