"""What a page says, apart from how it is shown. HTML, JSON, CSV and the terminal all go by this."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["text", "word", "state", "code", "node", "job", "user", "time", "count", "number", "percent", "seconds"]
NUMERIC = ("count", "number", "percent", "seconds")
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


class Column(NamedTuple):
    key: str
    title: str
    kind: Kind = "word"
    has_bars: bool = False


class Figure(NamedTuple):
    key: str
    title: str
    value: Any
    kind: Kind = "count"
    hint: str = ""
    is_alarm: bool = False


@dataclass
class Table:
    key: str
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Any]]
    if_empty: str = "None."
    note: str = ""


@dataclass
class Chart:
    title: str
    unit: str
    x: Sequence[float]  # times
    series: dict[str, Sequence[float | None]]
    is_bars: bool = False
    from_zero: bool = True
    top: float | None = None  # of its axis, if some values lie far above the others
    note: str = ""


class Cell(NamedTuple):
    value: float | None
    is_anomaly: bool = False


@dataclass
class Heatmap:
    key: str
    title: str
    unit: str
    scale: tuple[float, float]
    periods: Sequence[int]
    rows: dict[str, Sequence[Cell]]
    of_nodes: bool = False
    mark: str = ""
    note: str = ""
    latest: dict[str, float | None] | None = None  # each row's value now, which a period's mean would hide

    @property
    def table(self) -> Table:
        columns = [Column("name", "Name"), Column("began", "Began", "time"), Column("value", self.unit, "number")]
        rows = [
            (name, began, *cell, *([self.latest[name]] if self.latest else []))
            for name, cells in self.rows.items()
            for began, cell in zip(self.periods, cells, strict=True)
            if cell.value is not None
        ]
        columns += [Column("is_anomaly", "Anomaly"), *[Column("now", "Now", "number")] * bool(self.latest)]
        return Table(self.key, self.title, columns, rows)


Part = Table | Chart | Heatmap


@dataclass
class Page:
    """Figures, and tables, charts or heat maps under them."""

    title: str
    lead: str
    figures: Sequence[Figure] = ()
    parts: Sequence[Part] = ()
    path: str = "/"
    has_range: bool = True
    has_filters: bool = True
    is_live: bool = False
    switches: dict[str, dict[str, str]] = field(default_factory=dict)  # further keys of its URL, with their choices
    notices: list[str] = field(default_factory=list)
    redirect: str = ""  # a browser is sent on to this path

    @property
    def tables(self) -> list[Table]:
        return [each.table if isinstance(each, Heatmap) else each for each in self.parts if not isinstance(each, Chart)]


NODE, JOB, MODEL = Column("node", "Node", "node"), Column("job", "Job", "job"), Column("model", "GPU model")
ZONE, AT, USER = Column("zone", "Zone"), Column("at", "When (UTC)", "time"), Column("user", "User", "user")


def ratio(part: float | None, whole: float | None) -> float | None:
    return (part or 0) / whole if whole else None


def in_words(value: Any, kind: Kind) -> str:
    if value is None or value == "":
        return "-"
    match kind:
        case "time":
            return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(value))
        case "count":
            return f"{value:,}"
        case "number":
            return (
                f"{value:,.0f}"
                if abs(value) >= 100 or not value
                else f"{value:.1f}"
                if abs(value) >= 1
                else f"{value:.2g}"
            )
        case "percent":
            return "> 99.99%" if 0.9999 < value < 1 else f"{value:.2%}" if 0.99 < value < 1 else f"{value:.1%}"
        case "seconds":
            size, unit = next((each for each in _UNITS if value >= 2 * each[0]), (1, "s"))
            return f"{value / size:.{2 if value < 10 else 1 if value < 10 * size else 0}f} {unit}"
    return str(value)
