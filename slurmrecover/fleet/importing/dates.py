"""Reads dates as people and spreadsheets write them, and guesses at none."""

import contextlib
import re
import warnings
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone, tzinfo

from dateutil import parser

from slurmrecover.errors import SlurmRecoverError

_TWO_WAYS = re.compile(r"\s*(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d\d|\d{4})(?!\d)")
_COMMON = re.compile(
    r"(?P<date>[12]\d{3}-\d\d?-\d\d?|\d\d?/\d\d?/[12]\d{3}|\d\d?\.\d\d?\.[12]\d{3})"
    r"(?:[ T](?P<time>\d\d?:\d\d(?::\d\d(?:\.\d{1,6})?)?)(?P<zone>Z|[+-][01]\d:?[0-5]\d)?)?",
    re.ASCII,
)
_NUMBER = re.compile(r"\d+([.,]\d+)?")
_SPREADSHEETS_EPOCH = datetime(1899, 12, 30)
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 2))
_EARLIEST, _LATEST = 631152000, 4102444800  # 1990 and 2100


def is_day_first(dates: Mapping[str, str]) -> bool:
    """`dates` says where each stands. One that can be read only one way decides for the others."""
    found = {text: match for text in dates if (match := _TWO_WAYS.match(text))}
    day_first = [text for text, match in found.items() if int(match[1]) > 12 or match[2] == "."]
    month_first = [text for text, match in found.items() if int(match[3]) > 12]
    if day_first and month_first and day_first[0] != month_first[0]:
        both = f"{dates[day_first[0]]}: {day_first[0]!r} has the day first, but {month_first[0]!r} the month"
        raise SlurmRecoverError(f"{both}; write them all one way.")
    if not (day_first or month_first) and (
        open_ones := [text for text, match in found.items() if int(match[1]) != int(match[3])]
    ):
        raise SlurmRecoverError(
            f"{dates[open_ones[0]]}: {open_ones[0]!r} is ambiguous; give --dates dmy or --dates mdy."
        )
    return bool(day_first) and not month_first


def moment(text: str, day_first: bool, zone: tzinfo | None) -> float:
    """Raises ValueError."""
    try:
        if _NUMBER.fullmatch(text) and len(text.partition(".")[0].partition(",")[0]) in (5, 10, 13):
            number = float(text.replace(",", "."))
            found = _SPREADSHEETS_EPOCH + timedelta(seconds=round(number * 86400)) if number < 1e5 else None
            seconds = found.replace(tzinfo=zone).timestamp() if found else number / (1000 if number > 1e11 else 1)
        else:
            found = _parse(text, day_first)
            seconds = found.replace(tzinfo=found.tzinfo or zone).timestamp()
    except (OverflowError, OSError):
        seconds = 0
    if not _EARLIEST <= seconds <= _LATEST:
        raise ValueError("it is not between 1990 and 2100")
    return seconds


def _parse(text: str, day_first: bool) -> datetime:
    two_ways = _TWO_WAYS.match(text)
    if two_ways and int(two_ways[3 if day_first else 1]) > 12:
        raise ValueError(f"its {'second' if day_first else 'first'} number is not a month")
    if common := _COMMON.fullmatch(text):
        with contextlib.suppress(ValueError):  # dateutil decides what such a date means
            return _parse_common(common, day_first)
    with warnings.catch_warnings():
        warnings.simplefilter("error", parser.UnknownTimezoneWarning)
        try:
            one, other = (parser.parse(text, default=each, dayfirst=day_first and bool(two_ways)) for each in _DEFAULTS)
        except parser.UnknownTimezoneWarning:
            raise ValueError("its time zone is unknown") from None
        except parser.ParserError:
            raise ValueError("it is not a date") from None
    if one != other:
        raise ValueError("it lacks the year, the month or the day")
    return one


def _parse_common(match: re.Match[str], day_first: bool) -> datetime:
    """The usual numeric forms, for which dateutil takes twenty times as long."""
    year, month, day = numbers = [*map(int, re.split("[-/.]", match["date"]))]
    if "-" not in match["date"]:
        day, month, year = numbers if day_first else (month, year, day)
    clock, _, fraction = (match["time"] or "0:0").partition(".")
    hour, minute, second, *_ = map(int, f"{clock}:0".split(":"))
    zone = None
    if offset := match["zone"]:
        zone = timezone(timedelta(0) if offset == "Z" else _offset(offset))
    return datetime(year, month, day, hour, minute, second, int(fraction.ljust(6, "0")), zone)


def _offset(text: str) -> timedelta:
    return timedelta(hours=int(text[:3]), minutes=int(text[0] + text[-2:]))
