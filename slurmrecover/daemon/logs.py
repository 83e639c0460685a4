"""The daemon's own log: to journald with fields where that is its standard error, and otherwise as logfmt lines."""

import contextlib
import os
import socket
import struct
import sys

import structlog
from structlog.typing import EventDict

_JOURNALD = "/run/systemd/journal/socket"
_PRIORITIES = {"error": 3, "warning": 4, "info": 6}


def configure() -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            *([_to_journald] if _is_journald_listening() else []),
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.LogfmtRenderer(key_order=["timestamp", "level", "event"]),
        ],
        logger_factory=lambda: _Lines(sys.stderr),
    )


class _Lines(structlog.WriteLogger):
    def msg(self, message: str) -> None:
        """A log that cannot be written must not stop a recovery."""
        with contextlib.suppress(OSError):
            super().msg(message)

    info = warning = error = exception = msg


def _is_journald_listening() -> bool:
    with contextlib.suppress(OSError):
        stream = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}" and os.path.exists(_JOURNALD)
    return False


def _to_journald(_: object, __: str, event: EventDict) -> EventDict:
    """Never waits: what a stalled journald cannot take is still in `slurmrecover events`."""
    fields = {
        "MESSAGE": "\n".join(str(event[key]) for key in ("event", "cause", "exception") if key in event),
        "PRIORITY": _PRIORITIES.get(event["level"], 6),
        "SYSLOG_IDENTIFIER": "slurmrecover",
    }
    fields |= {f"SLURMRECOVER_{key.upper()}": event[key] for key in event.keys() - {"event", "level", "exception"}}
    values = {name: str(value).encode(errors="replace") for name, value in fields.items()}
    # With a length before it, no value can pass for another field.
    entry = b"".join(
        b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(value)), value) for name, value in values.items()
    )
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journald:
        journald.sendto(entry, socket.MSG_DONTWAIT, _JOURNALD)
    raise structlog.DropEvent
