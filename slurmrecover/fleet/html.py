"""A page as HTML."""

import time
from urllib.parse import quote, urlencode

import jinja2
import msgspec

from slurmrecover.fleet import page as model
from slurmrecover.fleet.page import Heatmap, Page, Table
from slurmrecover.fleet.selection import GROUPS, RANGES, Selection
from slurmrecover.fleet.store.schema import HOUR

_MENU = {
    "/": "Now",
    "/trends": "Trends",
    "/offenders": "Offenders",
    "/heat": "Heatmaps",
    "/impact": "Impact",
    "/repairs": "Repairs",
    "/firmware": "Firmware",
    "/nodes": "Nodes",
    "/summary": "Summary",
}
_SHADES = 9
_MAX_NUMBERED = 31  # cells in a row that are wide enough for their numbers
_TONES = {"out": "bad", "quarantined": "bad", "silent": "bad", "failure": "bad", "alert": "bad", "fault": "bad"}
_TONES |= dict.fromkeys(
    ("needs a person", "spent", "not restarted", "held", "hot", "down", "admin", "owner", "admin and owner"), "bad"
)
_TONES |= dict.fromkeys(("wary", "advice", "waiting", "differs", "underused", "faulty", "drained", "draining"), "warn")
_TONES |= dict.fromkeys(("in service", "restarted", "usual"), "good")


def _shade(heatmap: Heatmap, value: float) -> int:
    low, high = heatmap.scale
    return min(_SHADES - 1, max(0, int((value - low) / (high - low) * _SHADES)))


def _longest_bars(table: Table) -> dict[int, float]:
    places = (place for place, column in enumerate(table.columns) if column.has_bars)
    return {place: max(row[place] or 0 for row in table.rows) or 1 for place in places}


def _shown_columns(table: Table, limit: int) -> list[tuple[int, model.Column]]:
    """With their places. One of words that is empty in all rows only takes room."""
    return [
        (place, column)
        for place, column in enumerate(table.columns)
        if column.kind != "word" or any(row[place] not in (None, "") for row in table.rows[:limit])
    ]


def _period(began: int, span: int) -> str:
    return time.strftime("%H:00" if span == HOUR else "%b %-d", time.gmtime(began))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("slurmrecover.fleet"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    in_words=model.in_words,
    shade=_shade,
    period=_period,
    longest_bars=_longest_bars,
    shown_columns=_shown_columns,
    segment=lambda text: quote(str(text), safe=""),
    kind_of=lambda part: type(part).__name__,
    as_json=lambda value: msgspec.json.encode(value).decode(),
    zip=zip,
    MENU=_MENU,
    NUMERIC=model.NUMERIC,
    RANGES=RANGES,
    GROUPS=GROUPS,
    TONES=_TONES,
    SHADES=_SHADES,
    MAX_NUMBERED=_MAX_NUMBERED,
)


def render(page: Page, selection: Selection) -> str:
    def link(path: str = page.path, **changes: object) -> str:
        """The range and the groups go along to other pages."""
        kept = selection.query.keys() if path == page.path else ("range", *GROUPS)
        query = {key: value for key, value in selection.query.items() if key in kept} | changes
        return f"{path}?{urlencode(query)}" if query else path

    def menu_link(path: str) -> str:
        """Now is always the whole fleet, so that no filter that was left behind hides a node that is out."""
        return path if path == "/" else link(path)

    return _templates.get_template("page.html").render(page=page, selection=selection, link=link, menu_link=menu_link)


def error(status: int, text: str) -> str:
    page = Page({400: "Bad request", 404: "Not found"}.get(status, "Not available"), text, path="")
    return _templates.get_template("frame.html").render(page=page, menu_link=str)
