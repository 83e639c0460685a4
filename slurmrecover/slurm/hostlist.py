"""Slurm's bracket notation, as in `gpu[01-04,7],login`."""

import math
import re
from collections.abc import Iterable
from itertools import groupby

_ENTRY = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_BRACKETS = re.compile(r"\[([0-9,-]+)\]")
_SPANS = re.compile(r"([0-9]+)(?:-([0-9]+))?")
_MAX_DIGITS = 10


def expand(text: str) -> list[str]:
    return [name for entry in _ENTRY.findall(text) for name in _expand_entry(entry)]


def count(text: str) -> int:
    """Without making the names."""
    sizes = ([_count_numbers(each) for each in _BRACKETS.findall(entry)] for entry in _ENTRY.findall(text))
    return sum(map(math.prod, sizes))


def _count_numbers(ranges: str) -> int:
    return sum(int(last or first) - int(first) + 1 for first, last in _SPANS.findall(ranges))


def _expand_entry(entry: str) -> list[str]:
    if not (found := _BRACKETS.search(entry)):
        return [entry]
    tails = _expand_entry(entry[found.end() :])
    return [entry[: found.start()] + number + tail for number in numbers(found[1]) for tail in tails]


def numbers(ranges: str) -> list[str]:
    """`08-10,3` gives 08, 09, 10 and 3."""
    spans = _SPANS.findall(ranges)
    return [str(each).zfill(len(first)) for first, last in spans for each in range(int(first), int(last or first) + 1)]


def compress(names: Iterable[str]) -> str:
    """In the same order. One argument of a command may have 128 KiB, which 5,000 long names exceed."""
    entries = []
    for (stem, width), alike in groupby(map(_split, names), lambda parts: (parts[0], len(parts[1]))):
        digits = [each for _, each in alike]
        if len(digits) == 1 or not width:
            entries += [stem + each for each in digits]
            continue
        runs = ([each for _, each in run] for _, run in groupby(enumerate(digits), lambda it: int(it[1]) - it[0]))
        entries.append(f"{stem}[{','.join(run[0] + f'-{run[-1]}' * (len(run) > 1) for run in runs)}]")
    return ",".join(entries)


def _split(name: str) -> tuple[str, str]:
    """Only at a final number, since 22.05 takes nothing after a bracket."""
    stem = name.rstrip("0123456789")
    return (stem, name[len(stem) :]) if len(name) - len(stem) < _MAX_DIGITS else (name, "")
