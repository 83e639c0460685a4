"""The templates that rules match messages with: literal text and {placeholders}, from the message's start.

Nothing is searched for in mid-message, since messages quote names that users choose.
"""

import itertools
import math
import re
from dataclasses import dataclass
from functools import cached_property

ADDRESS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}"
_PCI = rf"(?P<pci>{ADDRESS}(?:\.[0-7])?)"
_PLACEHOLDERS = {
    "...": r".*",
    "word": r"\S+",
    "number": r"(?:0x)?[0-9a-fA-F]+",
    "count": r"[1-9][0-9]*",
    "pci": _PCI,
    "part": r"(?P<part>[^\s,;:()]{1,80})",
    "pid": r"(?P<pid>[0-9]{1,10})",
    "end": r"(?:\s*$|[\"')\]]+(?:,?\s*$| =>))",  # tools that quote a line leave their closing marks
    # What a subsystem puts before each of its messages
    "device": rf"(?:\S+ )?{_PCI}: +",
    "nvrm": r"NVRM: +(?:GPU\d+ )?(?:\w+: +)?",  # its own number for the GPU, which tells no address, and a function
    "cxi": rf"cxi_(?:core|ss1) {_PCI}: +(?P<part>cxi\d+)\[\w*\]:? +",
    "hardware": r"(?:mce: )?(?:\{\d+\})?\[Hardware Error\]: +",
    "ghes": r"\{\d+\}\[Hardware Error\]: +",  # without the number, firmware tells of the previous boot
    "amdgpu": rf"(?=amdgpu|\[drm)(?:amdgpu {_PCI}: +)?(?:amdgpu: +)?(?:\[drm(?::\S+(?: \[amdgpu\])?)?\] )?"
    r"(?:\*ERROR\* )?(?:\{\d+\} ?)?",
    "socket": r"socket: \d+, die: \d+,? ",
    "mlx": rf"(?=mlx|\w+:\d+:\(pid )(?:mlx[45]_(?:core|en):?(?: {_PCI}(?: \S+)?:)? )?"
    r"(?:\w+:\d+:(?:\(pid \d+\):)? ?)?",
    "block": r"(?:(?:blk_update_request|print_req_error|end_request): )?",
    "cpu": r"CPU\d+: ",
}
_REGEX = re.compile(r"^\^|\.[*+]|\\[dswSb.(\[]|\$$")
_THEN = "{then}"
_SHORTEST_KEYWORD = 5
_MAX_WAYS = 256
_MAX_WILDCARDS = 2  # each more multiplies the time that a long line takes


@dataclass(frozen=True)
class Pattern:
    source: str
    keywords: frozenset[str]  # every match holds one of these, which finds candidates quickly
    earlier: "Pattern | None" = None  # one of the last few messages must match this

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """Compiled when first needed: few ever are, and all of them take longer than `scan` does for a small log."""
        return re.compile(self.source, re.DOTALL)


def compile_template(template: str) -> Pattern:
    """Raises ValueError, whose message says what is wrong."""
    first, then, last = template.rpartition(_THEN)
    pieces = re.split(r"\{([^{}]*)\}", last)
    if any("{" in literal or "}" in literal for literal in pieces[::2]):
        raise ValueError("a brace is not closed; {word} matches a word that has braces")
    if _REGEX.search("\0".join(pieces[::2])):
        raise ValueError("it is plain text, not a regular expression; write {...} to match any text")
    keywords = _keywords(pieces)
    if min(map(len, keywords)) < _SHORTEST_KEYWORD:
        raise ValueError(f"it needs at least {_SHORTEST_KEYWORD} characters of plain text in a row")
    if pieces[1::2].count("...") > _MAX_WILDCARDS:
        raise ValueError(f"it may contain {{...}} at most {_MAX_WILDCARDS} times")
    source = "".join(_placeholder(piece) if place % 2 else _literal(piece) for place, piece in enumerate(pieces))
    if any(source.count(f"(?P<{group}>") > 1 for group in ("pci", "part", "pid")):
        raise ValueError("it may contain at most one placeholder each for an address, a part and a pid")
    return Pattern(source, keywords, compile_template(first) if then else None)


def _keywords(pieces: list[str]) -> frozenset[str]:
    """The longest plain text of each way to write the message."""
    choices = [
        [piece] if place % 2 == 0 else piece.split("|") if "|" in piece else ["\0"]
        for place, piece in enumerate(pieces)
    ]
    if math.prod(map(len, choices)) > _MAX_WAYS:
        raise ValueError(f"its choices may combine in at most {_MAX_WAYS} ways")
    return frozenset(max(map(str.strip, "".join(way).split("\0")), key=len) for way in itertools.product(*choices))


def _literal(text: str) -> str:
    return re.escape(text).replace(r"\ ", r"\s+")


def _placeholder(name: str) -> str:
    if "|" in name:
        return "(?:" + "|".join(map(_literal, name.split("|"))) + ")"
    if (source := _PLACEHOLDERS.get(name.removesuffix("?"))) is None:
        known = ", ".join(f"{{{each}}}" for each in ("...", "word", "number", "pci", "part", "pid", "end", "a|b"))
        raise ValueError(f"{{{name}}} is not a placeholder; use one of {known}")
    return f"(?:{source}){'?' * name.endswith('?')}"


def normal_address(address: str) -> str:
    """As Xid lines give it. NVML has eight digits in the domain, capitals and a function."""
    domain, bus, device = address.lower().partition(".")[0].split(":")
    return f"{int(domain, 16):04x}:{bus}:{device}"
