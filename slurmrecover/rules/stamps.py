"""Reads the times that log tools write."""

import re
from datetime import datetime, timedelta, timezone
from functools import lru_cache

_ISO = re.compile(r"(\d{4})[-/.](\d\d)[-/.](\d\d)[T _-]+(\d\d):(\d\d):(\d\d)([.,]\d+)? ?(Z|[+-]\d\d:?\d\d)?")
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d)([.,]\d+)?)?")
_ENGLISH = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAY = 86400


def epoch(stamp: str, now: float) -> float | None:
    """Seconds since the epoch, for the two forms that syslog daemons write. A missing year is the latest that fits."""
    if stamp[:4].isdigit():
        return _iso(stamp)
    year = datetime.fromtimestamp(now).year
    for guess in (year + 1, year, year - 1):
        try:
            moment = datetime.strptime(f"{guess} {stamp.partition('.')[0]}", "%Y %b %d %H:%M:%S").timestamp()
        except ValueError:
            continue
        if moment <= now + _DAY:
            return moment
    return None


def gap(earlier: str, later: str) -> float | None:
    """The seconds between two stamps of one log. They are right when they are few."""
    before, after = position(earlier), position(later)
    if before is None or after is None:
        return None
    if _ISO.search(later) is None and _day_of_month(later) == 1 and _day_of_month(earlier) >= 28:
        return _DAY + after % _DAY - before % _DAY
    return after - before


def fingerprint(stamp: str) -> str:
    """The day of the month and the second, which are the same in each form of one local time."""
    if iso := _ISO.search(stamp):
        return f"{int(iso[3])} {iso[4]}:{iso[5]}:{iso[6]}"
    clock = _CLOCK.search(stamp)
    return f"{_day_of_month(stamp)} {clock[1]}:{clock[2]}:{clock[3]}" if clock else stamp


def _day_of_month(stamp: str) -> int:
    clock = _CLOCK.search(stamp)
    return (_days(stamp[: clock.start()]) - 1) % 31 + 1 if clock else 0


@lru_cache(maxsize=64)
def position(stamp: str) -> float | None:
    """Seconds on some scale, in any language."""
    if re.fullmatch(r"\d{9,11}\.\d+", stamp):
        return float(stamp)
    if (moment := _iso(stamp)) is not None or not (clock := _CLOCK.search(stamp)):
        return moment
    hours, minutes, seconds, fraction = clock.groups()
    time_of_day = int(hours) * 3600 + int(minutes) * 60 + int(seconds or 0) + _fraction(fraction)
    return _days(stamp[: clock.start()]) * _DAY + time_of_day


@lru_cache(maxsize=64)
def _days(date: str) -> int:
    """With months of 31 days. Those of other languages get numbers of their own, which keeps them apart."""
    numbers = [int(number) for number in re.findall(r"(?<!\d)\d{1,2}(?!\d)", date)]
    words = re.findall(r"[^\W\d_]+", date.lower())
    month = numbers[0] if len(numbers) > 1 else 0
    if words and not month:
        name = words[-1][:3]
        month = (
            _ENGLISH.index(name)
            if name in _ENGLISH
            else 12 + sum(ord(each) << place for place, each in enumerate(name))
        )
    return month * 31 + (numbers[-1] if numbers else 0)


def _iso(stamp: str) -> float | None:
    if not (found := _ISO.search(stamp)):
        return None
    year, month, day, hour, minute, second = map(int, found.groups()[:6])
    try:
        return datetime(year, month, day, hour, minute, second, tzinfo=_zone(found[8])).timestamp() + _fraction(
            found[7]
        )
    except (ValueError, OverflowError):
        return None


def _zone(text: str | None) -> timezone | None:
    if text is None or text == "Z":
        return timezone.utc if text else None
    return timezone(timedelta(hours=int(text[1:3]), minutes=int(text[-2:])) * (-1 if text[0] == "-" else 1))


def _fraction(text: str | None) -> float:
    return float("." + text[1:]) if text else 0.0
