"""The dashboard's pages. Each is a function of what its URL selects."""

from collections.abc import Callable

import sqlalchemy as sql

from slurmrecover.fleet.page import Page
from slurmrecover.fleet.pages import find, firmware, heat, impact, jobs, nodes, now, offenders, repairs, summary, trends
from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.store import schema

ROUTES: dict[str, Callable[..., Page]] = {
    "/": now.page,
    "/trends": trends.page,
    "/offenders": offenders.page,
    "/heat": heat.page,
    "/impact": impact.page,
    "/repairs": repairs.page,
    "/firmware": firmware.page,
    "/summary": summary.page,
    "/find": find.page,
    "/nodes": nodes.list_page,
    "/nodes/{name:path}": nodes.page,
    "/jobs/{job}": jobs.page,
}


def labelled(page: Page, selection: Selection) -> Page:
    """Says where its data comes from, if that is not from real daemons."""
    sources = dict(selection.rows(sql.select(schema.nodes.c.source, sql.func.count()).group_by("source")))
    if made_up := sources.get(schema.GENERATED):
        page.notices.append(f"This database holds generated data: the {made_up:,} nodes named generated-* are made up.")
    if not sources:
        page.notices.append(
            "No node has reported yet. Set fleet.url in the nodes' config, "
            "or load past faults with: slurmrecover fleet import FILE"
        )
    elif schema.DAEMON not in sources and schema.GENERATED not in sources:
        page.notices.append("No daemon has reported yet, so only imported faults are shown: see Trends and Offenders.")
    return page
