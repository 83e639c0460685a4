"""Reads /dev/kmsg without blocking, from a cursor that survives restarts."""

import os
import re
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

_RECORD = re.compile(rb"^(\d{1,6}),(\d{1,20}),(\d{1,20}),[^;\n]*;(.*)", re.MULTILINE)
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
_KERNEL_FACILITY = 0  # user space cannot write it
_READS_A_BATCH = 128
_SECONDS_BETWEEN_FETCHES = 0.001
_MAX_BACKLOG_BYTES = 16 << 20


class _Batch(NamedTuple):
    records: bytes
    after: float  # when the log was last found empty
    before: float


class KernelLog:
    """The kernel keeps a few thousand records, which in a flood is less than a tenth of a second.

    So all that waits is moved into our own backlog, which is cheap, before any of it is looked at.
    """

    def __init__(self, path: str, cursor: int) -> None:
        """`cursor` is the number of the last record that was read, or -1."""
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.cursor = cursor
        self.missed = 0  # records that the kernel overwrote before they were read
        self._backlog_bytes = 0
        self._backlog: deque[_Batch] = deque()
        self._batch = _Batch(b"", 0.0, 0.0)  # the one that is being looked at,
        self._records: deque[tuple[bytes, bytes, bytes, bytes]] = deque()  # and what is left of it
        self._partial = b""
        self._empty_at = 0.0

    def read(self, seconds: float) -> Iterator[tuple[str, float]]:
        """The text and time of the kernel's own records that are waiting. Raises EOFError if no more can come."""
        deadline, fetch_at = time.monotonic() + seconds, 0.0
        while (now := time.monotonic()) < deadline:
            if now >= fetch_at or not (self._records or self._backlog):
                self._fetch()
                fetch_at = time.monotonic() + _SECONDS_BETWEEN_FETCHES
            if not self._records:
                if not self._backlog:
                    return
                batch = self._batch = self._backlog.popleft()
                self._backlog_bytes -= len(batch.records)
                self._records.extend(_RECORD.findall(batch.records))
            if self._records and (message := self._message(*self._records.popleft())):
                yield message

    @property
    def has_backlog(self) -> bool:
        """The descriptor shows only what the kernel still has."""
        return bool(self._records or self._backlog)

    def _fetch(self) -> None:
        is_empty = False
        while not is_empty and self._backlog_bytes < _MAX_BACKLOG_BYTES:
            pieces, after, asked_at = [self._partial], self._empty_at, time.monotonic()
            try:
                while len(pieces) <= _READS_A_BATCH and (data := os.read(self.descriptor, 16384)):
                    pieces.append(data)
                if len(pieces) == 1 and not self.has_backlog:
                    raise EOFError("it reached end of file, which /dev/kmsg never does")
                is_empty = len(pieces) == 1
            except BlockingIOError:
                is_empty, self._empty_at = True, asked_at
            except BrokenPipeError:
                pass  # an overrun, whose size the next record's number shows
            whole, _, self._partial = b"".join(pieces).rpartition(b"\n")
            if whole:
                self._backlog.append(_Batch(whole, after, time.monotonic()))
                self._backlog_bytes += len(whole)

    def _message(self, priority: bytes, number: bytes, microseconds: bytes, text: bytes) -> tuple[str, float] | None:
        if (step := int(number) - self.cursor) <= 0:
            return None
        self.missed += step - 1 if self.cursor >= 0 else 0
        self.cursor += step
        if int(priority) >> 3 != _KERNEL_FACILITY:
            return None
        if b"\\" in text:
            text = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), text)
        # The log's clock drifts from ours over months, but the record came between these two moments.
        _, after, before = self._batch
        at = int(microseconds) / 1e6
        return text.decode(errors="replace"), after if at < after else before if at > before else at

    def close(self) -> None:
        os.close(self.descriptor)
