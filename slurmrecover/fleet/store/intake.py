"""Stores the reports that arrive together in one transaction, and keeps each node to its share."""

import asyncio
import contextlib
import time
from collections.abc import Hashable

from slurmrecover.fleet.store import ingest
from slurmrecover.fleet.store.database import Database, DatabaseError
from slurmrecover.protocol.fleet import SECONDS_BETWEEN_REPORTS, Receipt, Report

_BURST = 20
_MAX_SENDERS = 200_000
_MAX_WAITING_BYTES, _BYTES_AT_ONCE = 256 << 20, 2 << 20
_GATHERING_SECONDS = 0.1
_Waiting = tuple[Report, int, asyncio.Future[Receipt]]


class Pace:
    def __init__(self) -> None:
        self._even_at: dict[Hashable, float] = {}

    def delay(self, sender: Hashable) -> float:
        """0 if it may go ahead, which is then counted."""
        now = time.monotonic()
        if len(self._even_at) >= _MAX_SENDERS:
            self._even_at.clear()
        even_at = max(now, self._even_at.get(sender, now)) + SECONDS_BETWEEN_REPORTS
        if (delay := even_at - now - _BURST * SECONDS_BETWEEN_REPORTS) <= 0:
            self._even_at[sender] = even_at
        return max(0.0, delay)


class Intake:
    def __init__(self, database: Database, choose: ingest.Chooser | None) -> None:
        self._database, self._choose = database, choose
        self._queue: asyncio.Queue[_Waiting] = asyncio.Queue()
        self._waiting_bytes = 0

    async def store(self, report: Report, size: int) -> Receipt:
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            raise DatabaseError("The database cannot keep up with the reports.")
        self._waiting_bytes += size
        stored: asyncio.Future[Receipt] = asyncio.get_running_loop().create_future()
        self._queue.put_nowait((report, size, stored))
        return await stored

    async def run(self) -> None:
        while True:
            batch = [await self._queue.get()]
            if self._queue.empty():
                await asyncio.sleep(_GATHERING_SECONDS)
            size = batch[0][1]
            while not self._queue.empty() and size < _BYTES_AT_ONCE:
                batch.append(self._queue.get_nowait())
                size += batch[-1][1]
            await self._settle(batch)
            self._waiting_bytes -= size

    async def _settle(self, batch: list[_Waiting]) -> None:
        """If it fails, each half is tried alone, so that one report cannot sink the others."""
        outcomes: list[Receipt] | Exception
        try:
            outcomes = await asyncio.to_thread(self._write, [report for report, _, _ in batch])
        except Exception as error:
            outcomes = error
            if len(batch) > 1 and await asyncio.to_thread(self._can_write):
                await self._settle(batch[: len(batch) // 2])
                await self._settle(batch[len(batch) // 2 :])
                return
        for place, (_, _, stored) in enumerate(batch):
            with contextlib.suppress(asyncio.InvalidStateError):
                stored.set_exception(outcomes) if isinstance(outcomes, Exception) else stored.set_result(
                    outcomes[place]
                )

    def _write(self, reports: list[Report]) -> list[Receipt]:
        with self._database.writing() as connection:
            return ingest.store(connection, reports, time.time(), choose=self._choose)

    def _can_write(self) -> bool:
        with contextlib.suppress(DatabaseError), self._database.writing():
            return True
        return False
