"""The search: nodes by name, and jobs by id, array, name, user or account."""

from typing import Any
from urllib.parse import quote

import sqlalchemy as sql

from slurmrecover.fleet.page import MODEL, NODE, ZONE, Column, Page, Table
from slurmrecover.fleet.pages import impact, jobs, records
from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.store.schema import NO_NODE, events, interruptions

_MAX_ROWS = 2000


def page(selection: Selection) -> Page:
    words = selection.query.get("q", "").strip()
    named = [node for node in selection.nodes.values() if words.casefold() in node.name.casefold()]
    hits = records.once_each([each for each in _interruptions(selection, words) if each.node in selection.nodes])
    rows = [(node.name, records.state_of(selection, node), node.model, node.zone) for node in named]
    none = "No job matches. Only jobs that were interrupted are recorded."
    parts = [
        impact.interruptions(selection, hits, "jobs", "Jobs", none),
        Table("nodes", "Nodes", [NODE, Column("state", "Now", "state"), MODEL, ZONE], rows, "No node matches."),
    ]
    lead = f"Results for “{words}”." if words else "All nodes, and the latest jobs that were interrupted."
    shown = sorted(parts, key=lambda part: not part.rows)
    found = Page("Search", lead, (), shown, "/find", has_range=False, has_filters=False)
    if jobs.is_job_id(words) and _is_one_job(selection, words, hits):
        found.redirect = f"/jobs/{quote(words)}"
    elif not hits and [node.name.casefold() for node in named] == [words.casefold()]:
        found.redirect = f"/nodes/{quote(named[0].name, safe='')}"
    return found


def _interruptions(selection: Selection, words: str) -> list[Any]:
    table = interruptions
    fits = [each.icontains(words, autoescape=True) for each in table.c["name", "user_name", "account"]]
    if jobs.is_job_id(words):
        fits += [table.c.target == words, *(table.c.target.startswith(words + each, autoescape=True) for each in "_+")]
        fits += [table.c.job == int(words)] if words.isdecimal() else []
    elif (uid := words.removeprefix("uid ")).isdecimal() and jobs.is_job_id(uid):
        fits.append(table.c.uid == int(uid))
    query = sql.select(table).where(table.c.node != NO_NODE, sql.or_(*fits)).order_by(table.c.at.desc())
    return list(selection.rows(query.limit(_MAX_ROWS)))


def _is_one_job(selection: Selection, words: str, hits: list[Any]) -> bool:
    """An array's id is also that of its last task. A job that only saw trouble has a page too."""
    if hits:
        return all(words in (str(each.job), each.target) for each in hits)
    return words.isdecimal() and bool(
        selection.rows(sql.select(events.c.job).where(events.c.job == int(words)).limit(1))
    )
