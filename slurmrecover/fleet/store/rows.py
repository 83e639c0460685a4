"""Turns what others have written into cells that any page can show."""

import msgspec

from slurmrecover.core.facts import FaultFacts
from slurmrecover.fleet.store.database import Row
from slurmrecover.system.text import printable

_MAX_WORD, _MAX_LINES = 120, 16


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def word(text: str) -> str:
    return printable(text, _MAX_WORD)


def fault_row(node: int, key: str, fault: FaultFacts, import_id: int | None = None, is_rated: bool = True) -> Row:
    words = {name: word(getattr(fault, name)) for name in ("kind", "label", "part", "phase")}
    texts = {name: printable(getattr(fault, name)) for name in ("explanation", "verdict")}
    evidence = {"lines": "\n".join(map(printable, fault.lines[:_MAX_LINES])), "board": as_json(fault.board)}
    origin = {"import_id": import_id, "is_rated": is_rated}
    return {"node": node, "key": word(key), "at": fault.at, **words, **texts, **evidence, **origin}
