"""Watches the InfiniBand ports."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from slurmrecover import wire
from slurmrecover.config import Config
from slurmrecover.core.ports import PortWatch
from slurmrecover.daemon.threads import on_own_thread
from slurmrecover.daemon.waiting import Bell
from slurmrecover.node.infiniband import port_states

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
        self._unreadable: list[str] = []
        self._known: set[str] = set()

    async def run(self) -> None:
        while True:
            has_ports = (self._sysfs / "class/infiniband").exists()
            states = await on_own_thread(partial(port_states, self._sysfs)) if has_ports else {}
            active = {port for port, is_up in states.items() if is_up}
            self._unreadable = sorted(port for port, is_up in states.items() if is_up is None)
            now = self._looked_at = time.monotonic()
            for port in (active | self._watch.active).difference(self._unreadable):
                self._watch.see(port, port in active, now)
            self._known |= self._watch.active
            self._active_since = {port: self._active_since.get(port, now) for port in active}
            for port, since in self._watch.lost(now).items():
                self._on_loss(port, since)
            self._looked.ring()
            await asyncio.sleep(_LOOK_SECONDS)

    async def steady(self, ports: Sequence[str]) -> None:
        """Returns once these ports have been up for long enough."""
        self._known.update(ports)
        while not all(self._looked_at - self._active_since.get(port, float("inf")) >= self._settle for port in ports):
            await self._looked.wait(_BLIND_SECONDS)

    def status(self) -> wire.Source | None:
        if (silent := time.monotonic() - self._looked_at) > _BLIND_SECONDS:
            return wire.Source("ports", False, f"an adapter has not given its state for {silent:.0f} s")
        if self._unreadable:
            return wire.Source("ports", False, f"the state of {', '.join(self._unreadable)} cannot be read")
        ports = [port + " (down)" * (port not in self._watch.active) for port in sorted(self._known)]
        return wire.Source("ports", True, ", ".join(ports)) if ports else None
