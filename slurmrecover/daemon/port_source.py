"""Watches the InfiniBand ports."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from slurmrecover import wire
from slurmrecover.config import Config
from slurmrecover.core.ports import PortWatch
from slurmrecover.daemon.waiting import Bell
from slurmrecover.node.infiniband import active_ports

_LOOK_SECONDS = 2.0
_BLIND_SECONDS = 30.0


class PortSource:
    def __init__(self, config: Config, on_loss: Callable[[str, float], None]) -> None:
        self._sysfs = Path(config.paths.sysfs)
        self._settle = config.network.settle
        self._watch = PortWatch(config.network.flap, config.network.ports)
        self._on_loss = on_loss
        self._active_since: dict[str, float] = {}
        self._looked_at = time.monotonic()
        self._looked = Bell()

    async def run(self) -> None:
        while True:
            active = await self._look() if (self._sysfs / "class/infiniband").exists() else frozenset()
            now = self._looked_at = time.monotonic()
            for port in active | self._watch.active:
                self._watch.see(port, port in active, now)
            self._active_since = {port: self._active_since.get(port, now) for port in active}
            for port, since in self._watch.lost(now).items():
                self._on_loss(port, since)
            self._looked.ring()
            await asyncio.sleep(_LOOK_SECONDS)

    async def steady(self, ports: Sequence[str]) -> None:
        """Returns once these ports have been up for long enough."""
        while not all(self._looked_at - self._active_since.get(port, float("inf")) >= self._settle for port in ports):
            await self._looked.wait(_BLIND_SECONDS)

    def status(self) -> wire.Source | None:
        if (silent := time.monotonic() - self._looked_at) > _BLIND_SECONDS:
            return wire.Source("ports", False, f"an adapter has not given its state for {silent:.0f} s")
        return wire.Source("ports", True, ", ".join(sorted(self._watch.active))) if self._watch.active else None

    async def _look(self) -> frozenset[str]:
        """On a thread of its own, since Python would wait at exit for a pool's thread that a sick adapter holds."""
        found: Future[frozenset[str]] = Future()

        def look() -> None:
            if found.set_running_or_notify_cancel():
                found.set_result(active_ports(self._sysfs))

        threading.Thread(target=look, daemon=True).start()
        return await asyncio.wrap_future(found)
