"""Slurm's bracket notation, as in `gpu[01-04,7],login`."""

import re

_ENTRY = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_BRACKETS = re.compile(r"\[([0-9,-]+)\]")


def expand(text: str) -> list[str]:
    return [name for entry in _ENTRY.findall(text) for name in _expand_entry(entry)]


def _expand_entry(entry: str) -> list[str]:
    if not (found := _BRACKETS.search(entry)):
        return [entry]
    tails = _expand_entry(entry[found.end() :])
    return [entry[: found.start()] + number + tail for number in numbers(found[1]) for tail in tails]


def numbers(ranges: str) -> list[str]:
    """`08-10,3` gives 08, 09, 10 and 3."""
    spans = re.findall(r"([0-9]+)(?:-([0-9]+))?", ranges)
    return [str(each).zfill(len(first)) for first, last in spans for each in range(int(first), int(last or first) + 1)]
