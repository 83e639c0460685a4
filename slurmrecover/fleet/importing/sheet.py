"""A CSV of past faults, one in each row."""

import csv
import io
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from msgspec.structs import replace

from slurmrecover.core.facts import Board, FaultFacts
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet.importing import dates
from slurmrecover.fleet.importing.past import Options
from slurmrecover.fleet.selection import GROUPS
from slurmrecover.fleet.store import names
from slurmrecover.fleet.store.imports import PastFault
from slurmrecover.fleet.store.schema import DAY
from slurmrecover.system.text import printable

_HEADINGS = {
    "node": ("node", "nodename", "nodeid", "host", "hostname", "server"),
    "start": ("start", "starttime", "started", "timestamp", "datetime", "when", "at"),
    "date": ("date", "day", "startdate"),
    "time": ("time",),
    "end": ("end", "endtime", "enddate", "ended", "resolved"),
    "fault": ("fault", "error", "failure", "cause", "reason"),
    "xid": ("xid",),
    "kind": ("kind", "type", "class", "category"),
    "part": ("part", "gpu", "component"),
    "explanation": ("explanation", "description", "note", "notes", "comment"),
    "serial": ("serial", "sn"),
    "model": ("model", "gpumodel"),
    "zone": ("zone",),
    "region": ("region",),
}
_COLUMNS = {heading: column for column, headings in _HEADINGS.items() for heading in headings}
_QUALIFIERS = re.compile(
    r"^(?:gpu|fault|failure|error|event|incident|root)(?=xid|serial|type|class|category|cause|reason|descr|start|end|date|time)"
    r"|(?<=.)(?:code|error|errorcode|id|index|name|no|number|utc|at)$"
)
_MAX_TITLE_ROWS = 30
_TOTALS = ("total", "totals", "sum", "grand total")


def _columns(row: list[str]) -> list[str | None]:
    """A heading such as "Xid Code" counts only where no other is plainly that column."""
    words = [re.findall(r"[^\W_]+", re.sub(r"\(.*\)", "", each.lower())) for each in row]
    columns = [_COLUMNS.get("".join(each)) for each in words]
    for place, each in enumerate(words):
        loose = _COLUMNS.get(_QUALIFIERS.sub("", "".join(each)))
        if columns[place] is None and loose not in columns:
            columns[place] = loose
    return columns


def _is_heading(row: list[str]) -> bool:
    columns = set(_columns(row))
    return "node" in columns and not columns.isdisjoint(("start", "date", "time"))


def delimiter_of(text: str) -> str | None:
    """None if it has no heading with a node and a time."""
    lines = list(islice(io.StringIO(text[:100_000], newline=""), _MAX_TITLE_ROWS))
    return next((each for each in ",;\t|" for line in lines if _is_heading(line.split(each))), None)


def _records(name: str, text: str, delimiter: str, warn: Callable[[str], None]) -> Iterator[tuple[str, dict[str, str]]]:
    """The cells of the columns that are not used are joined under "other", since they still tell two rows apart."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    headings: list[str] = []
    try:
        for row in reader:
            place = f"{name}, line {reader.line_num}"
            if _is_heading(row):
                is_new, headings, columns = row != headings, row, _columns(row)
                named = list(zip(map(str.strip, row), columns, strict=True))
                if twice := [each for each in columns if each and columns.count(each) > 1]:
                    both = " and ".join(repr(each) for each, column in named if column == twice[0])
                    raise SlurmRecoverError(f"{place}: {both} could each be the {twice[0]}; rename one.")
                if is_new and (unused := ", ".join(repr(each) for each, column in named if each and not column)):
                    free = ", ".join(each for each in _HEADINGS if each not in (*columns, "start", "date", "time"))
                    warn(f"{place}: these columns are not used: {unused}. To use one, name it one of: {free}.")
            elif headings and any(cell.strip() for cell in row[len(headings) :]):
                raise SlurmRecoverError(f"{place} has more cells than headings; quote any that holds a {delimiter!r}.")
            elif headings and any(map(str.strip, row)):
                cells = list(zip(columns, map(printable, row), strict=False))
                other = "\t".join(cell for key, cell in cells if not key).strip()
                yield place, {key: cell for key, cell in cells if key} | {"other": other}
    except csv.Error as error:
        raise SlurmRecoverError(
            f"{name}, line {reader.line_num}: this is not CSV ({error}); check its quotes."
        ) from None


def _start(record: dict[str, str]) -> str:
    return " ".join(filter(None, (record.get(key) for key in ("date", "start", "time"))))


def read(name: str, text: str, delimiter: str, options: Options, warn: Callable[[str], None]) -> list[PastFault]:
    records = [
        (place, record)
        for place, record in _records(name, text, delimiter, warn)
        if _start(record) or not any(cell.lower().rstrip(":") in _TOTALS for cell in record.values())
    ]
    all_dates = {each: place for place, record in records[::-1] for each in (_start(record), record.get("end")) if each}
    day_first = (
        dates.is_day_first(dict(reversed(all_dates.items()))) if options.day_first is None else options.day_first
    )
    return list(_told_apart([(record, _fault(place, record, day_first, options)) for place, record in records]))


def _told_apart(rows: list[tuple[dict[str, str], PastFault]]) -> Iterator[PastFault]:
    """Each row is a fault of its own. Only one that repeats another in every cell, to the minute, keeps its key."""
    counts, numbers = Counter[tuple[str, str]](), dict[tuple[str, ...], int]()
    for record, each in rows:
        cells, alike = tuple(record.values()), (names.host_of(each.node), each.key)
        if cells not in numbers or not re.search(r"[1-9]\d?:\d\d|:[1-9]|:0[1-9]|\d{10}", _start(record)):
            counts[alike] += 1
            numbers[cells] = counts[alike]
        yield replace(each, key=f"#{numbers[cells]} {each.key}") if numbers[cells] > 1 else each


def _fault(place: str, record: dict[str, str], day_first: bool, options: Options) -> PastFault:
    def moment(text: str) -> float:
        try:
            found = dates.moment(text, day_first, options.zone)
        except ValueError as error:
            raise SlurmRecoverError(
                f"{place}: cannot read {text!r}, because {error}; write it like 2025-03-31 14:07."
            ) from None
        if found > time.time() + DAY:
            raise SlurmRecoverError(f"{place}: {text!r} is in the future.")
        return found

    if not (record.get("node") and _start(record)):
        raise SlurmRecoverError(
            f"{place} has no {'time' if record.get('node') else 'node'}; fill it in, or delete the row."
        )
    if re.search(r"\[.*\]|,", record["node"]):
        raise SlurmRecoverError(f"{place}: {record['node']!r} is a list of nodes; give each a row of its own.")
    at, ended = moment(_start(record)), moment(record["end"]) if record.get("end") else None
    if ended is not None and ended < at:
        raise SlurmRecoverError(f"{place}: it ends before it starts.")
    xid = re.sub(r"(?i)^xid\s*|[.,]0+$", "", record.get("xid", ""))
    words = [each for each in (xid and f"Xid {xid}", *map(record.get, ("fault", "kind", "explanation"))) if each]
    label, part = words[0] if words else "fault", record.get("part", "")
    meaning = "; ".join(filter(None, [xid and record.get("fault"), record.get("explanation")]))
    kind, board = record.get("kind") or "xid" * bool(xid), Board(serial=record.get("serial", ""))
    fault = FaultFacts(0, at, kind, label, meaning, f"GPU {part}" if part.isdecimal() else part, board=board)
    labels = {name: record[name][:120] for name in GROUPS if record.get(name)}
    return PastFault(record["node"][:255], f"{at:.0f} {fault.part} {label}", fault, ended, labels)
