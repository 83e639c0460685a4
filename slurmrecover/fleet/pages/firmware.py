"""Firmware drift: against a node's golden config, and against the other nodes of its kind."""

from collections import defaultdict

import msgspec
import sqlalchemy as sql

from slurmrecover.fleet.page import MODEL, NODE, Column, Figure, Page, Table
from slurmrecover.fleet.pages import records
from slurmrecover.fleet.selection import Selection
from slurmrecover.fleet.store.schema import nodes

PART, VERSION = Column("part", "Part"), Column("version", "Version")
versions_of = msgspec.json.Decoder(dict[str, str]).decode


def page(selection: Selection) -> Page:
    expected = (nodes.c.silent_at.is_not(None), *selection.of_nodes)
    found = selection.rows(
        sql.select(*nodes.c["name", "model", "product", "versions"]).where(*expected).order_by("name")
    )
    by_part = defaultdict[tuple[str, str, str], dict[str, list[str]]](lambda: defaultdict(list))
    for name, model, product, versions in found:
        for part, version in versions_of(versions).items():
            by_part[model, product, part][version].append(name)
    spread, odd = [], []
    for (model, product, part), by_version in sorted(by_part.items()):
        ranked = sorted(by_version, key=lambda version: (len(by_version[version]), version), reverse=True)
        for version in ranked:
            is_usual, names = version == ranked[0], by_version[version]
            spread.append((model, product, part, version, len(names), "usual" if is_usual else "differs"))
            odd += [] if is_usual else [(name, model, part, version, ranked[0]) for name in names]
    query = sql.select(nodes.c.name, nodes.c.status).where(nodes.c.has_drift, *expected).order_by("name")
    drifted = [
        (name, each.text)
        for name, status in selection.rows(query)
        for each in records.status_of(status).findings
        if each.check == "firmware"
    ]
    off_golden = len({name for name, _ in drifted})
    figures = [
        Figure("nodes", "Nodes", len(found)),
        Figure("drifted", "Differ from golden config", off_golden, is_alarm=off_golden > 0),
        Figure("unlike", "Differ from similar nodes", len({row[0] for row in odd})),
    ]
    counted = [MODEL, Column("product", "Server"), PART, VERSION, Column("nodes", "Nodes", "count")]
    parts = [
        Table("drifted", "Differ from golden config", [NODE, Column("text", "Difference", "text")], drifted),
        Table(
            "unlike",
            "Differ from similar nodes",
            [NODE, MODEL, PART, VERSION, Column("usual", "Most common")],
            sorted(odd),
        ),
        Table(
            "versions",
            "Versions in use",
            [*counted, Column("state", "", "state")],
            spread,
            "No node has reported its versions.",
        ),
    ]
    lead = (
        "Nodes whose versions differ from their golden config, or from most nodes with the same GPU and server model."
    )
    return Page("Firmware", lead, figures, parts, "/firmware", has_range=False)
