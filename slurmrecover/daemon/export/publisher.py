"""Sends the journal and the node's status to a fleet's collector, which keeps count of how far it has them."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from slurmrecover.config import schema
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.export import fleet_report
from slurmrecover.daemon.export.fleet_report import Outbox
from slurmrecover.daemon.export.webhook import Webhook
from slurmrecover.daemon.sources.health import Health
from slurmrecover.daemon.waiting import backoff, now
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.protocol import fleet as fleet_wire
from slurmrecover.protocol import fleet_client
from slurmrecover.protocol.fleet import SECONDS_BETWEEN_REPORTS, Event, Point, Receipt, Report
from slurmrecover.system.event_loop import on_own_thread

_FIRST_PAUSE, _MAX_PAUSE = 5.0, 300.0
_QUESTIONS_AT_ONCE = 4


class Publisher:
    def __init__(
        self,
        executor: Executor,
        health: Health,
        webhook: Webhook,
        status: Callable[[], wire.Status],
        problems: dict[str, str],
    ) -> None:
        self._settings, self._executor, self._health = executor.settings, executor, health
        self._webhook, self._status, self._problems = webhook, status, problems
        self._outbox = Outbox(executor.journal)
        self._receipt: Receipt | None = None
        self._questions = asyncio.Semaphore(_QUESTIONS_AT_ONCE)

    async def run(self) -> None:
        while True:
            settings, self._receipt = self._settings.now.fleet, None
            self._problems.pop("fleet", None)
            self._webhook.hear_collector(None, None)
            if settings.url:
                await self._publish(settings)
            else:
                await self._executor.changed.wait(None)

    async def history(self, job: str, owner: int | None) -> wire.History:
        async with self._questions:
            return await on_own_thread(partial(fleet_client.history, self._settings.now.fleet, job, owner))

    async def _publish(self, settings: schema.Fleet) -> None:
        """Until the settings change. The jitter keeps a fleet that starts or fails together from calling together."""
        failures, first_pause = 0, min(_FIRST_PAUSE, settings.interval)
        pause = random.uniform(0, first_pause)
        while await self._wait(settings, pause, wakes_for_events=not failures):
            try:
                is_behind = await self._report(settings)
                failures, pause = 0, 0.0 if is_behind else settings.interval * random.uniform(0.9, 1.1)
                self._problems.pop("fleet", None)
            except SlurmRecoverError as error:
                failures += 1
                self._webhook.hear_collector(None, None)
                pause = backoff(first_pause, failures, min(_MAX_PAUSE, 5 * settings.interval))
                self._problems["fleet"] = f"Cannot send reports to the fleet collector, and will retry: {error}"

    async def _wait(self, settings: schema.Fleet, seconds: float, wakes_for_events: bool) -> bool:
        deadline = now() + seconds
        while self._settings.now.fleet == settings and not (wakes_for_events and self._has_events()):
            if (left := deadline - now() - SECONDS_BETWEEN_REPORTS) <= 0:
                break
            await self._executor.changed.wait(left)
        await asyncio.sleep(SECONDS_BETWEEN_REPORTS * random.uniform(1, 1.2))  # which also gathers a recovery's events
        return self._settings.now.fleet == settings

    def _has_events(self) -> bool:
        with contextlib.suppress(SlurmRecoverError):  # the next write replaces a damaged journal
            return self._receipt is not None and self._outbox.has_events(self._receipt.event)
        return False

    async def _report(self, settings: schema.Fleet) -> bool:
        """Whether more is to be sent at once."""
        health = await self._health.report(afresh=False, acts=False)
        state, shown, after = self._executor.state, self._status(), self._receipt
        shown.problems = [each for each in shown.problems if each != self._problems.get("fleet")]
        (events, has_more), points = (list[Event](), True), list[Point]()
        with contextlib.suppress(SlurmRecoverError):  # its status is still worth sending
            if after:
                (events, has_more), points = self._outbox.events(after.event), self._outbox.points(after.point)
        status = fleet_report.status(state, shown, health, self._settings.now.budgets)
        inventory = fleet_report.inventory(health.sample, settings)
        report = Report(state.node, time.time(), settings.interval, inventory, status, after, events, points, has_more)
        report = replace(report, posted=self._webhook.posted())
        self._receipt = await on_own_thread(partial(fleet_client.post, settings, report))
        self._webhook.hear_collector(after, self._receipt)
        sent = [(rows[-1].id, rows[-1].at) for rows in (events, points) if rows]
        places = [(each.id, each.at) for each in (self._receipt.event, self._receipt.point)]
        return after is None or len(points) == fleet_wire.MAX_POINTS or not set(sent) <= set(places)
