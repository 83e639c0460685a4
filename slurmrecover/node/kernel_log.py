"""Reads /dev/kmsg without blocking, from a cursor that survives restarts."""

import os
import re
import time
from collections.abc import Iterator

_RECORD = re.compile(rb"^(\d{1,6}),(\d{1,20}),(\d{1,20}),[^;\n]*;(.*)", re.MULTILINE)
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
_KERNEL_FACILITY = 0  # user space cannot write it


class KernelLog:
    def __init__(self, path: str, cursor: int) -> None:
        """`cursor` is the number of the last record that was read, or -1."""
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.cursor = cursor
        self.missed = 0  # records that the kernel overwrote before they were read
        self._partial = b""
        self._empty_at = 0.0

    def read(self, seconds: float) -> Iterator[tuple[str, float]]:
        """The text and time of the kernel's own records that are waiting. Raises EOFError if no more can come."""
        deadline = time.monotonic() + seconds
        while (asked_at := time.monotonic()) < deadline:
            try:
                data = os.read(self.descriptor, 16384)
            except BlockingIOError:
                self._empty_at = asked_at
                return
            except BrokenPipeError:
                continue  # an overrun, whose size the next record's number shows
            if not data:
                raise EOFError("it has ended, which /dev/kmsg never does")
            whole, _, self._partial = (self._partial + data).rpartition(b"\n")
            now = time.monotonic()
            for priority, number, microseconds, text in _RECORD.findall(whole):
                if (step := int(number) - self.cursor) <= 0:
                    continue
                self.missed += step - 1 if self.cursor >= 0 else 0
                self.cursor += step
                if int(priority) >> 3 == _KERNEL_FACILITY:
                    if b"\\" in text:
                        text = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), text)
                    # The log's clock drifts from ours over months, but the record came after we last found none.
                    yield text.decode(errors="replace"), max(self._empty_at, min(int(microseconds) / 1e6, now))

    def close(self) -> None:
        os.close(self.descriptor)
