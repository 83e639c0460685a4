"""Hands the core what the kernel log, NVML and the ports report, and keeps a flood from it."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial

from msgspec.structs import replace

from slurmrecover.config.schema import Config
from slurmrecover.core.model.actions import Note
from slurmrecover.core.model.events import Event, FaultSeen
from slurmrecover.core.model.faults import Fault, Gpu
from slurmrecover.daemon.journal import Cursor
from slurmrecover.daemon.sources.gpus import GpuSource
from slurmrecover.daemon.sources.kernel_log import LogSource
from slurmrecover.daemon.sources.ports import PortSource
from slurmrecover.daemon.sources.throttle import Throttle
from slurmrecover.node.processes import job_of
from slurmrecover.protocol import daemon as wire
from slurmrecover.rules.book import Rulebook
from slurmrecover.system.text import printable

_REVIEW_SECONDS = 5.0
_REMARK_SECONDS = 30.0
_PID_SECONDS = 5.0  # after which its number may have gone to another process


class Sources:
    """Whoever is about to judge a job calls `catch_up` first, so that no fault is still unread."""

    def __init__(self, config: Config, rules: Rulebook, gpus: tuple[Gpu, ...]) -> None:
        self._rules = rules
        self._log = LogSource(config, rules, partial(self._deliver, "kernel log"), self._on_gap)
        self.catch_up = self._log.catch_up
        self.gpus = GpuSource(config, rules, gpus, partial(self._deliver, "NVML"), self.catch_up)
        self.ports = PortSource(config, self._on_port_loss)
        self._throttle = Throttle()
        self._missed = 0
        self._dispatch: Callable[[Event], None]

    def start(self, cursor: Cursor, dispatch: Callable[[Event], None]) -> list[Coroutine[None, None, None]]:
        """Reads the backlog, and returns what must run from then on."""
        self._dispatch = dispatch
        self._log.start(cursor)
        return [self._log.run(), *self.gpus.watchers(), self.ports.run(), self._review()]

    def use(self, rules: Rulebook) -> None:
        self._rules = self._log.rules = self.gpus.rules = rules

    def status(self) -> list[wire.Source]:
        return [source for source in (self._log.status(), self.gpus.status(), self.ports.status()) if source]

    def _deliver(self, source: str, fault: Fault, at: float) -> None:
        if not self._throttle.admits(fault, at):
            return
        now = time.monotonic()
        self.gpus.note(fault)
        fault = replace(
            fault,
            job=job_of(fault.pid) if fault.pid and now - at < _PID_SECONDS else None,
            peers=self.gpus.domain(fault.pci),
            part=printable(fault.part),
            line=printable(fault.line),
            source=source,
            at=at,
            wall=time.time() - now + at,
        )
        self._dispatch(FaultSeen(fault))

    def named(self, name: str, pci: str | None, explanation: str = "") -> Fault | None:
        """A fault of this moment, unless the site ignores its rule."""
        if (fault := self._rules.named(name, pci)) is None:
            return None
        diagnosis = replace(fault.diagnosis, explanation=explanation or fault.diagnosis.explanation)
        return replace(fault, diagnosis=diagnosis, source="health", at=time.monotonic(), wall=time.time())

    def _on_port_loss(self, port: str, since: float) -> None:
        if fault := self._rules.named("port-lost", part=port):
            self._deliver("sysfs", fault, since)

    def _on_gap(self, missed: int) -> None:
        self._missed += missed
        self.gpus.check_now()

    async def _review(self) -> None:
        """Puts the sources' own troubles on record, at a pace that no flood can raise."""
        blind: set[str] = set()
        remarked = -_REMARK_SECONDS
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            for source in self.status():
                if source.code not in ("starting", "paused") and source.watching == (source.name in blind):
                    blind ^= {source.name}
                    code, state = ("source.up", "watched again") if source.watching else ("source.down", "not watched")
                    self._dispatch(Note(code, f"The source {source.name!r} is {state}: {source.detail.rstrip('.')}."))
            if time.monotonic() - remarked >= _REMARK_SECONDS and (remarks := self._remarks()):
                remarked = time.monotonic()
                self._dispatch(Note("source.flooded", " ".join(remarks)))

    def _remarks(self) -> list[str]:
        remarks = []
        if self._missed:
            remarks.append(
                f"The kernel overwrote {self._missed} records before they were read, so the GPUs were checked again."
            )
        if self._throttle.dropped:
            remarks.append(f"{self._throttle.dropped} faults that need no action arrived too fast to be recorded.")
        self._missed = self._throttle.dropped = 0
        return remarks
