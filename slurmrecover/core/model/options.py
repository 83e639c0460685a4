"""What a job asks for with `recover[=OPTION,...]`. plugins/recover.c checks the same."""

import re
from typing import Any

from msgspec import Struct

_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "URG", "XCPU")
# Other words may share the comment, and people put spaces after commas.
_REQUEST = re.compile(r"(?:^|[\s;,])recover(?:=(?P<options>(?:,\s*(?=\w+=)|[^\s;])*))?(?=$|[\s;,])", re.IGNORECASE)
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)\s*(ms|s|m|h|d|)", re.ASCII)
_COUNTS = {"restarts": "restarts", "retry": "retries", "continue": "continuations"}
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Options(Struct, frozen=True):
    """What a job has asked for, and what was wrong with the request."""

    asked: bool = False
    restarts: int | None = None
    signal: str | None = None
    to_batch_shell: bool = False
    grace: float | None = None
    problems: tuple[str, ...] = ()
    retries: int = 0
    continuations: int = 0


def parse_duration(text: str) -> float:
    if not (found := _DURATION.fullmatch(text.strip().lower())):
        raise ValueError(f"{text!r} is not a duration; write seconds, or one like 500ms, 90s, 10m, 2h or 7d")
    return float(found[1]) * _SECONDS[found[2]]


def parse_options(comment: str) -> Options:
    """A wrong option costs only itself: the job is still recovered, and `explain` names the problem."""
    if not (request := _REQUEST.search(comment)):
        forgotten = re.search(r"(?:^|[\s;,])(?:signal|grace|retry|continue)=", comment)
        return Options(
            problems=("The options in its --comment were ignored: put recover= before them.",) if forgotten else ()
        )
    fields: dict[str, Any] = {}
    problems = []
    for option in filter(None, map(str.strip, (request["options"] or "").split(","))):
        try:
            fields |= _parse_option(option)
        except ValueError as error:
            problems.append(f"The option {option[:40]!r} was ignored: {str(error)[-120:]}.")
    return Options(asked=True, problems=tuple(problems[:3]), **fields)


def _parse_option(option: str) -> dict[str, Any]:
    key, _, value = (f"restarts={option}" if option.isdigit() else option).partition("=")
    match key.lower():
        case count if count in _COUNTS:
            if not re.fullmatch(r"[0-9]{1,6}", value):
                raise ValueError(f"{count} takes a whole number")
            return {_COUNTS[count]: int(value)}
        case "grace":
            return {"grace": parse_duration(value)}
        case "signal":
            name = value.upper().removeprefix("B:").removeprefix("SIG")
            if name not in _SIGNALS:
                raise ValueError(f"the signal must be one of {', '.join(_SIGNALS)}")
            return {"signal": name, "to_batch_shell": value.upper().startswith("B:")}
    raise ValueError("the options are restarts, retry, continue, signal and grace")
