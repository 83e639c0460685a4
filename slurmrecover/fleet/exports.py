"""A page as JSON, as CSV, and for the terminal."""

import csv
import io
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

from slurmrecover.admin.health_text import table as aligned
from slurmrecover.fleet.page import Chart, Kind, Page, in_words
from slurmrecover.fleet.selection import QueryError, Selection
from slurmrecover.system.text import printable

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_plain_data(page: Page, selection: Selection) -> dict[str, Any]:
    def records(table: Any) -> list[dict[str, Any]]:
        return [dict(zip((column.key for column in table.columns), row, strict=True)) for row in table.rows]

    charts = [each for each in page.parts if isinstance(each, Chart)]
    return {
        "at": selection.now,
        "since": selection.since if page.has_range else None,
        "notices": page.notices,
        "figures": {figure.key: figure.value for figure in page.figures},
        "tables": {table.key: records(table) for table in page.tables},
        "charts": [{key: getattr(each, key) for key in ("title", "unit", "x", "series", "top")} for each in charts],
    }


def as_csv(page: Page, key: str) -> tuple[str, str]:
    """With the name for its file."""
    tables = {table.key: table for table in page.tables}
    if (table := tables.get(key)) is None:
        raise QueryError(f"This page's tables are {', '.join(tables)}.", 404)
    writer = csv.writer(text := io.StringIO())
    writer.writerow(column.key for column in table.columns)
    for row in table.rows:
        writer.writerow(_cell(value, column.kind) for value, column in zip(row, table.columns, strict=True))
    return f"{'generated-' * any('generated' in each for each in page.notices)}{table.key}", text.getvalue()


def _cell(value: Any, kind: Kind) -> Any:
    if kind == "time" and value is not None:
        return datetime.fromtimestamp(value, timezone.utc).isoformat(timespec="seconds")
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def as_lines(page: Page, most_rows: int) -> Iterator[str]:
    yield from map(printable, [*[f"{page.title}. {page.lead}"] * page.has_range, *page.notices])
    yield from aligned(
        [[each.title, in_words(each.value, each.kind), printable(each.hint)] for each in page.figures], "<"
    )
    for table in (each for each in page.tables if each.rows):
        rows = [
            [printable(in_words(value, column.kind)) for value, column in zip(row, table.columns, strict=True)]
            for row in table.rows[:most_rows]
        ]
        yield from ("", f"{table.title}:", *aligned([[column.title.upper() for column in table.columns], *rows], "<"))
        if more := len(table.rows) - len(rows):
            yield f"... and {more:,} more; give --rows N."
