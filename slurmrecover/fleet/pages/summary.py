"""A week on one page, for those who do not watch the others."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sql

from slurmrecover.fleet.page import USER, Column, Figure, Page, Table, in_words
from slurmrecover.fleet.pages import impact, now, offenders, records, trends
from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.store.schema import faults


def page(selection: Selection) -> Page:
    selection.usual_range = "7d"
    rates, costs, worst = (each.page(selection) for each in (trends, impact, offenders))
    figures = {each.key: each for each in (*rates.figures, *costs.figures)}
    tables = {each.key: each for each in (*rates.tables, *worst.tables)}
    out = now.out_of_service(selection, records.with_news(selection))
    shown = [
        *(figures["faults"], *_faults_before(selection), figures["rate"]),
        *(
            figures[key]
            for key in ("retries", "recovery", "steps_redone", "lost_gpu_hours", "out_gpu_hours", "goodput")
        ),
        Figure("out", "Out of service now", len(out.rows)),
    ]
    lead = "All time." if selection.range == "all" else f"Since {in_words(selection.since, 'time')} UTC."
    parts = [out, tables["kinds"], tables["repeats"], _users(selection)]
    return Page("Summary", lead, shown, parts, "/summary", notices=[*now.notices(selection), *rates.notices])


def _faults_before(selection: Selection) -> list[Figure]:
    if selection.range == "all":
        return []
    since = selection.since - (selection.now - selection.since)
    earlier = (faults.c.at >= since, faults.c.at < selection.since, *selection.among(faults))
    [(count,)] = selection.rows(sql.select(sql.func.count()).select_from(faults).where(*earlier))
    return [Figure("faults_before", "Faults before", count, hint="in the previous period")]


def _users(selection: Selection) -> Table:
    by_user = defaultdict[tuple[str, str], list[Any]](list)
    for each in records.restarts(selection):
        by_user[records.user_of(each), each.account].append(each)
    rows = [
        (
            *who,
            len({each.job for each in own}),
            len(own),
            sum(records.lost_gpu_hours(each, selection.now) for each in own),
        )
        for who, own in by_user.items()
    ]
    columns = [USER, Column("account", "Account"), Column("jobs", "Jobs", "count")]
    columns += [Column("interruptions", "Interruptions", "count"), impact.LOST]
    return Table("users", "Whose jobs were interrupted", columns, sorted(rows, key=lambda row: -row[4]), "Nobody's.")
