"""Posts the nodes' incidents, with all that arrive together in one message.

They are queued in the transaction that stores their report, so each is posted at least once.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sql
import structlog

from slurmrecover.config import schema as config
from slurmrecover.core.facts import RunFacts
from slurmrecover.daemon.export import messages
from slurmrecover.daemon.export.messages import Entry
from slurmrecover.daemon.waiting import backoff
from slurmrecover.fleet import tasks
from slurmrecover.fleet.store.database import Database, DatabaseError
from slurmrecover.fleet.store.schema import DAY, interruptions, outbox
from slurmrecover.protocol.fleet import Report

_MAX_ENTRIES = 5000
_MAX_DELAYS = 6  # for which a message waits while more events come
_MAX_PAUSE = 300.0
_MAX_AGE = DAY  # a node's first report can bring months
_log = structlog.get_logger()


class Webhook:
    def __init__(self, database: Database, settings: config.Webhook) -> None:
        self._database, self._settings = database, settings
        self._fingerprint, self._failures = messages.fingerprint(messages.url_of(settings)), 0

    @property
    def offer(self) -> str:
        """For the nodes' receipts. While our posts fail, theirs may not."""
        return "" if self._failures else self._fingerprint

    def choose(self, report: Report) -> Iterator[Entry]:
        posted = report.posted.event if report.posted.webhook == self._fingerprint else 0
        for event in report.events:
            entry = messages.entry_of(report.node, event)
            is_news = event.id > posted and event.at > time.time() - _MAX_AGE
            if is_news and messages.is_wanted(entry, self._settings, event.facts.fault is not None):
                yield entry

    async def run(self) -> None:
        delay, problem = self._settings.delay, None
        while True:
            await asyncio.sleep(backoff(delay, self._failures, _MAX_PAUSE) if self._failures else delay / 4)
            before = problem
            try:
                await asyncio.to_thread(self._post_what_is_due)
                self._failures, problem = 0, ""
            except Exception as error:  # also after a bug, the nodes must hear that nobody posts for them
                self._failures, problem = self._failures + 1, tasks.in_words(error)
            if problem != before:
                with contextlib.suppress(DatabaseError):
                    await asyncio.to_thread(tasks.note_problem, self._database, tasks.WEBHOOK, problem)

    def _post_what_is_due(self) -> None:
        now, delay = time.time(), self._settings.delay
        with self._database.reading() as connection:
            first, last = connection.execute(sql.select(sql.func.min(outbox.c.at), sql.func.max(outbox.c.at))).one()
            if first is None or (0 <= now - last < delay and now - first < _MAX_DELAYS * delay):
                return
            rows = connection.execute(sql.select(outbox).order_by("id").limit(_MAX_ENTRIES)).all()
            entries = _entries(connection, [each for each in rows if each.at > now - _MAX_AGE])
        try:
            if entries:
                messages.post(self._settings, entries)
        except messages.RefusedError as error:
            _log.error(f"{len(entries)} events were not posted: {error}")
        with self._database.writing() as connection:
            connection.execute(outbox.delete().where(outbox.c.id.in_([each.id for each in rows])))


def _entries(connection: sql.Connection, rows: Sequence[Any]) -> list[Entry]:
    """Only a recovery's events name their job's owner, so the others get that from its last interruption."""
    entries = [msgspec.json.decode(each.json, type=Entry) for each in rows]
    unnamed = {each.job for each in entries if each.job and each.job_name is None}
    query = sql.select(interruptions).where(interruptions.c.job.in_(unnamed), interruptions.c.target != "")
    runs = {
        each.job: RunFacts(each.target, each.name, each.partition, each.nodes, each.gpus, each.user_name, each.account)
        for each in connection.execute(query.order_by("at"))
    }
    return [messages.with_job(each, runs.get(each.job)) for each in entries]
