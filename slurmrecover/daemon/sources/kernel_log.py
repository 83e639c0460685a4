"""Watches the kernel's messages: in /dev/kmsg, or where that is closed, in a syslog file."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from slurmrecover.config.schema import Config
from slurmrecover.core.model.faults import Fault
from slurmrecover.daemon.journal import Cursor
from slurmrecover.daemon.waiting import Notifier
from slurmrecover.node.kernel_log import KernelLog
from slurmrecover.node.log_file import LogFile
from slurmrecover.protocol import daemon as wire
from slurmrecover.rules import stamps
from slurmrecover.rules.book import LOOK_BACK, Rulebook
from slurmrecover.rules.layouts import read_layout
from slurmrecover.rules.table import IGNORED

_SLICE_SECONDS = 0.002  # in a flood, each step of a drain waits this long
_CATCH_UP_SECONDS = 0.1
_REOPEN_SECONDS = 5.0
_MAX_LINE = 8192


class LogSource:
    def __init__(
        self, config: Config, rules: Rulebook, deliver: Callable[[Fault, float], None], on_gap: Callable[[int], None]
    ) -> None:
        self._paths = config.paths
        self.rules = rules
        self._deliver = deliver
        self._on_gap = on_gap
        self._hosts = {"", "localhost", socket.gethostname().partition(".")[0], config.slurm.node}
        self._cursor = Cursor()
        self._earlier: deque[str] = deque(maxlen=LOOK_BACK)
        self._kernel_log: KernelLog | None = None
        self._syslog: LogFile | None = None
        self._problem = "starting"
        self._missed = 0
        self._next_slice: asyncio.Handle | None = None
        self._lost = Notifier()
        self._last_line = self._read_before = "", b""  # with its stamp

    def start(self, cursor: Cursor) -> None:
        """Keeps `cursor` behind each fault that it delivers."""
        self._cursor = cursor
        self._open()
        self.catch_up()

    async def run(self) -> None:
        while True:
            while self._kernel_log:
                await self._lost.wait(None)
            if self._paths.syslog:
                await self._follow(Path(self._paths.syslog))
            await asyncio.sleep(_REOPEN_SECONDS)
            self._open()

    def catch_up(self, seconds: float = _CATCH_UP_SECONDS) -> None:
        """Call before any answer that depends on there having been no fault so far."""
        if (log := self._kernel_log) is None:
            return
        try:
            for text, at in log.read(seconds):
                if fault := self._read(text, at):
                    self._cursor.record = log.cursor
                    self._deliver(fault, at)
        except (OSError, EOFError) as error:
            self._lose(error)
        self._cursor.record = log.cursor
        if missed := log.missed:
            log.missed, self._missed = 0, self._missed + missed
            self._on_gap(missed)
        if log.has_backlog and self._next_slice is None:
            self._next_slice = asyncio.get_running_loop().call_soon(self._go_on)

    def _go_on(self) -> None:
        self._next_slice = None
        self.catch_up(_SLICE_SECONDS)

    def status(self) -> wire.Source:
        if self._kernel_log:
            missed = f"; {self._missed} records were lost to buffer overruns" if self._missed else ""
            return wire.Source("kernel log", True, self._paths.kernel_log + missed)
        if self._syslog is None:
            return wire.Source("kernel log", False, f"{self._problem}; allow that, or set paths.syslog")
        if self._syslog.problem:
            return wire.Source("kernel log", False, f"{self._problem}, and {self._syslog.problem}")
        return wire.Source(
            "kernel log", True, f"{self._paths.syslog}, in which local users can forge lines", "forgeable"
        )

    def _read(self, text: str, at: float) -> Fault | None:
        fault = self.rules.read(text, self._earlier, at)
        self._earlier.appendleft(text)
        return None if fault is IGNORED else fault

    def _open(self) -> None:
        try:
            self._kernel_log = KernelLog(self._paths.kernel_log, self._cursor.record)
            asyncio.get_running_loop().add_reader(self._kernel_log.descriptor, self.catch_up, _SLICE_SECONDS)
        except OSError as error:
            self._lose(error)

    def _lose(self, error: Exception) -> None:
        if log := self._kernel_log:
            asyncio.get_running_loop().remove_reader(log.descriptor)
            log.close()
        self._kernel_log = None
        self._lost.notify()
        self._problem = f"{self._paths.kernel_log} cannot be read: {getattr(error, 'strerror', error)}"

    async def _follow(self, path: Path) -> None:
        # What /dev/kmsg gave in this boot is in the file too.
        news_from = time.monotonic() if self._cursor.record >= 0 else 0.0
        self._syslog = log = LogFile(path, self._cursor.syslog)
        fresh_starts = 0
        async for lines in log.lines():
            if log.fresh_starts != fresh_starts:
                fresh_starts, self._read_before = log.fresh_starts, self._last_line
            for line in lines:
                if b"kernel" in line and (found := self._read_line(line, log.caught_up)) and found[1] >= news_from:
                    self._deliver(*found)
            self._cursor.syslog = log.place

    def _read_line(self, line: bytes, is_live: bool) -> tuple[Fault, float] | None:
        layout = read_layout(line[:_MAX_LINE].decode(errors="replace"))
        host, message = layout.readings[-1] if layout.marked else ("", "")
        if not message or layout.from_user_space or host.partition(".")[0] not in self._hosts:
            return None
        now, wall = time.monotonic(), time.time()
        self._last_line = layout.stamp, line
        if not (fault := self._read(message, now if layout.uptime is None else layout.uptime)):
            return None
        if is_live:
            return fault, now
        # A line that was there already counts only if it is surely from this boot, and was not in the last file.
        last_stamp, last_line = self._read_before
        written, oldest = stamps.epoch(layout.stamp, wall), stamps.epoch(last_stamp, wall) or wall - now
        if written is None or written < max(oldest, wall - now) or line == last_line:
            return None
        return fault, min(now, now - wall + written)
