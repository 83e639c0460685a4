"""What the daemon tells the world outside: systemd, NHC, Prometheus, a webhook and a fleet's collector."""

import contextlib
import os
from collections.abc import Coroutine
from pathlib import Path

from slurmrecover.core.repair import machine as repair
from slurmrecover.daemon.api.status import summarise
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.export.prometheus import Exporters
from slurmrecover.daemon.export.publisher import Publisher
from slurmrecover.daemon.export.webhook import Webhook
from slurmrecover.daemon.sources.combined import Sources
from slurmrecover.daemon.sources.health import Health
from slurmrecover.protocol import daemon as wire
from slurmrecover.system.systemd import ServiceManager
from slurmrecover.version import VERSION

_HOLDING = "holding"  # the file that NHC's check reads


class Outlets:
    def __init__(self, executor: Executor, sources: Sources, health: Health, manager: ServiceManager) -> None:
        settings, self._problems = executor.settings, dict[str, str]()
        self._settings, self._executor, self._journal = settings, executor, executor.journal
        self._sources, self._health, self._manager = sources, health, manager
        self._webhook = Webhook(executor, self._problems)
        self.publisher = Publisher(executor, health, self._webhook, self.status, self._problems)
        self._exporters = None
        if settings.now.metrics.textfile or settings.now.metrics.port:
            from slurmrecover.daemon.export.metrics import Metrics  # its library takes several MB

            metrics = Metrics(lambda: executor.state, self.status, health)
            executor.observers.append(metrics.observe)
            self._exporters = Exporters(settings.now.metrics, metrics.render, self._problems)

    def watchers(self) -> list[Coroutine[None, None, None]]:
        always = [self._manager.feed_watchdog(), self._show_holding(), self._webhook.run(), self.publisher.run()]
        return always + (self._exporters.watchers() if self._exporters else [])

    def status(self) -> wire.Status:
        self._journal.fix()
        problems = [*filter(None, [self._journal.problem, self._health.problem]), *self._problems.values()]
        status = summarise(self._executor.state, self._executor.gate.mode.value, self._sources.status(), problems)
        status.version, status.config = VERSION, str(self._settings.path)
        status.own_pids = [os.getpid(), *filter(None, [self._sources.gpus.nvml.pid])]
        return status

    async def _show_holding(self) -> None:
        marker, shown = Path(self._settings.now.paths.run, _HOLDING), None
        while True:
            holding, mode = repair.holding(self._executor.state), self._executor.gate.mode.value
            if (reason := holding[0].summary if holding else "", mode) != shown:
                self._manager.tell(f"STATUS=Mode {mode}" + (f"; keeps the node drained for {reason}" if reason else ""))
                with contextlib.suppress(OSError):
                    marker.write_text(f"{reason}\n") if reason else marker.unlink(missing_ok=True)
                    shown = reason, mode
            await self._executor.changed.wait(None)
