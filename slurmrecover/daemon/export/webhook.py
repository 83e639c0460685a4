"""Posts the journal's incidents to a URL, each event at least once and in order.

While a collector posts to the same URL, the events that it takes are left to it, so that all nodes share a message.
"""

import asyncio
import contextlib
from functools import partial

from slurmrecover.config import schema
from slurmrecover.core import facts
from slurmrecover.core.model.actions import Note
from slurmrecover.core.model.state import RepairPhase
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.export import messages
from slurmrecover.daemon.export.fleet_report import Outbox
from slurmrecover.daemon.export.messages import Entry
from slurmrecover.daemon.waiting import backoff
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol.fleet import Posted, Receipt
from slurmrecover.system.event_loop import on_own_thread

_BATCH = 100
_MAX_PAUSE = 300.0
_MAX_QUESTIONS = 8  # to Slurm, for one message


class Webhook:
    def __init__(self, executor: Executor, problems: dict[str, str]) -> None:
        self._settings, self._journal, self._outbox = executor.settings, executor.journal, Outbox(executor.journal)
        self._executor, self._problems = executor, problems
        self._is_left_to_collector = False
        self._has_news()

    def posted(self) -> Posted:
        """For the collector, which need not post these events again."""
        with contextlib.suppress(SlurmRecoverError):
            if self._place_cursor():
                url = messages.url_of(self._settings.now.webhook)
                return Posted(messages.fingerprint(url), self._executor.cursor.posted or 0)
        return Posted()

    def hear_collector(self, before: Receipt | None, receipt: Receipt | None) -> None:
        """`receipt` is None if it takes no reports. What it had taken before it began to post remains ours to post."""
        cursor, own = self._executor.cursor, self.posted()
        was_left = self._is_left_to_collector
        self._is_left_to_collector = False
        if receipt and own.webhook and receipt.webhook == own.webhook:
            self._is_left_to_collector = (before or receipt).event.id <= own.event
            if self._is_left_to_collector and own.event < receipt.event.id <= self._last_event():
                cursor.posted = receipt.event.id
                self._executor.save()
        if was_left and not self._is_left_to_collector:
            self._executor.changed.notify()

    def _last_event(self) -> int:
        with contextlib.suppress(SlurmRecoverError):  # the next write replaces a damaged journal
            return self._journal.last_event()
        return 0

    def _place_cursor(self) -> bool:
        """A webhook hears of what happens from the moment that it is configured."""
        cursor, is_on = self._executor.cursor, self._settings.now.webhook.is_on
        if not is_on:
            cursor.posted = None
            self._problems.pop("webhook", None)
        elif cursor.posted is None or cursor.posted > self._journal.last_event():  # or the journal began again
            cursor.posted = self._journal.last_event()
        return is_on

    def _has_news(self) -> bool:
        try:
            return self._place_cursor() and self._journal.last_event() != self._executor.cursor.posted
        except SlurmRecoverError:
            return False

    async def run(self) -> None:
        failures = 0
        while True:
            if not self._has_news() or self._is_left_to_collector:
                await self._executor.changed.wait(None)
                continue
            # The wait also gathers one recovery's events into one message.
            delay = self._settings.now.webhook.delay
            await asyncio.sleep(backoff(delay, failures, _MAX_PAUSE) if failures else min(delay, _MAX_PAUSE))
            try:
                await self._post_what_is_new()
                failures = 0
                self._problems.pop("webhook", None)
            except SlurmRecoverError as error:
                failures += 1
                self._problems["webhook"] = f"Cannot post to the webhook, and will retry: {error}"

    async def _post_what_is_new(self) -> None:
        cursor, settings, node = self._executor.cursor, self._settings.now.webhook, self._executor.state.node
        while not self._is_left_to_collector and settings.is_on and cursor.posted is not None:
            if not (entries := [messages.entry_of(node, each) for each in self._outbox.since(cursor.posted, _BATCH)]):
                return
            if chosen := [each for each in entries if self._is_wanted(each, settings)]:
                try:
                    await on_own_thread(partial(messages.post, settings, await self._with_jobs(chosen)))
                except messages.RefusedError as error:
                    self._executor.dispatch(
                        Note("daemon.webhook-refused", f"{len(chosen)} events were not posted: {error}")
                    )
            cursor.posted = max(entries[-1].id, cursor.posted or 0)
            self._executor.save()

    def _is_wanted(self, entry: Entry, settings: schema.Webhook) -> bool:
        incident = self._executor.state.incident_by_id(entry.incident or 0)
        is_open = bool(incident and incident.phase is not RepairPhase.CLOSED)
        return messages.is_wanted(
            entry, settings, entry.kind == "fault" and (is_open or self._journal.was_acted_on(entry))
        )

    async def _with_jobs(self, entries: list[Entry]) -> list[Entry]:
        """Only a recovery's events name their job's owner. Slurm is asked about a job that has had none here."""
        runs = {each.job: self._outbox.run_of(each.job) for each in entries if each.job and each.job_name is None}
        with contextlib.suppress(SlurmRecoverError):
            for job in [job for job, run in runs.items() if run is None][:_MAX_QUESTIONS]:
                record = await self._executor.slurm.job(job)
                runs[job] = facts.of_job(record) if record else None
        return [messages.with_job(each, runs.get(each.job or 0)) for each in entries]
