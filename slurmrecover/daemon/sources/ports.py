"""Watches the InfiniBand ports."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from slurmrecover.config.schema import Config
from slurmrecover.core.incidents.ports import PortWatch
from slurmrecover.daemon.waiting import Notifier
from slurmrecover.node.infiniband import Ports
from slurmrecover.protocol import daemon as wire

_LOOK_SECONDS = 2.0
_BLIND_SECONDS = 30.0


class PortSource:
    def __init__(self, config: Config, on_loss: Callable[[str, float], None]) -> None:
        self._ports = Ports(Path(config.paths.sysfs))
        self._settle = config.network.settle
        self._watch = PortWatch(config.network.flap, config.network.ports)
        self._on_loss = on_loss
        self._active_since: dict[str, float] = {}
        self._looked_at = self._seen_at = time.monotonic()
        self._waiters = 0
        self._looked = Notifier()
        self._unreadable: list[str] = []
        self._known: set[str] = set()

    async def run(self) -> None:
        loop, ended = asyncio.get_running_loop(), threading.Event()
        news: asyncio.Queue[dict[str, bool | None]] = asyncio.Queue()

        def look_again_and_again() -> None:
            """Waking the event loop costs more than a look, so that is left alone while nothing is in doubt."""
            last = None
            with contextlib.suppress(RuntimeError):  # the loop has closed
                while last is None or not ended.wait(_LOOK_SECONDS):
                    states, self._looked_at = self._ports.states(), time.monotonic()
                    if states != last or self._waiters or self._watch.has_doubts:
                        loop.call_soon_threadsafe(news.put_nowait, last := states)

        threading.Thread(target=look_again_and_again, daemon=True).start()
        try:
            while True:
                self._see(await news.get(), self._looked_at)
        finally:
            ended.set()

    def _see(self, states: dict[str, bool | None], now: float) -> None:
        active = {port for port, is_up in states.items() if is_up}
        self._unreadable = sorted(port for port, is_up in states.items() if is_up is None)
        for port in (active | self._watch.active).difference(self._unreadable):
            self._watch.see(port, port in active, now)
        self._known |= self._watch.active
        self._active_since = {port: self._active_since.get(port, now) for port in active}
        self._seen_at = now
        for port, since in self._watch.lost(now).items():
            self._on_loss(port, since)
        self._looked.notify()

    async def steady(self, ports: Sequence[str]) -> None:
        """Returns once these ports have been up for long enough."""
        self._known.update(ports)
        self._waiters += 1
        try:
            while not all(self._seen_at - self._active_since.get(port, math.inf) >= self._settle for port in ports):
                await self._looked.wait(_BLIND_SECONDS)
        finally:
            self._waiters -= 1

    def status(self) -> wire.Source | None:
        if (silent := time.monotonic() - self._looked_at) > _BLIND_SECONDS:
            return wire.Source("ports", False, f"an adapter has not reported its state for {silent:.0f} s")
        if self._unreadable:
            return wire.Source("ports", False, f"the state of {', '.join(self._unreadable)} cannot be read")
        ports = [port + " (down)" * (port not in self._watch.active) for port in sorted(self._known)]
        return wire.Source("ports", True, ", ".join(ports)) if ports else None
