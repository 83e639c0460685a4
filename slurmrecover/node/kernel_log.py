"""Reads /dev/kmsg without blocking, from a cursor that survives restarts."""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

_RECORD = re.compile(rb"(\d{1,6}),(\d{1,20}),(\d{1,20}),[^;]*;(.*)")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
_KERNEL_FACILITY = 0  # user space cannot write it
_READS_AT_A_TIME = 2000


@dataclass(frozen=True)
class Record:
    text: str
    at: float


class KernelLog:
    def __init__(self, path: str, cursor: int) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.cursor = cursor
        self.overruns = 0
        self._partial = b""
        self._empty_at = 0.0

    def read(self) -> Iterator[Record]:
        """The kernel's own records that are waiting. Raises EOFError if no more can come."""
        for _ in range(_READS_AT_A_TIME):
            asked_at = time.monotonic()
            try:
                data = os.read(self.descriptor, 16384)
            except BlockingIOError:
                self._empty_at = asked_at
                return
            except BrokenPipeError:
                self.overruns += 1
                continue
            if not data:
                raise EOFError("it has ended, which /dev/kmsg never does")
            *lines, self._partial = (self._partial + data).split(b"\n")
            yield from filter(None, map(self._parse, lines))

    def _parse(self, line: bytes) -> Record | None:
        if not (found := _RECORD.match(line)) or int(found[2]) <= self.cursor:
            return None
        self.cursor = int(found[2])
        if int(found[1]) >> 3 != _KERNEL_FACILITY:
            return None
        text = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), found[4]).decode(errors="replace")
        # The log's clock drifts from ours over months, but the record came after we last found none.
        return Record(text, max(self._empty_at, min(int(found[3]) / 1e6, time.monotonic())))
