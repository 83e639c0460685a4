"""Asks Slurm what no daemon knows: which nodes others have taken out, and what has become of the jobs that wait.

The collector asks for all, so that the controller gets one list of nodes a minute however many there are.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from slurmrecover.admin.nodes import OutNode, list_out
from slurmrecover.config.schema import Slurm
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.fleet import tasks
from slurmrecover.fleet.store import results, schema
from slurmrecover.fleet.store.database import Database, DatabaseError, put
from slurmrecover.fleet.store.rows import as_json
from slurmrecover.slurm.commands import SlurmCommands

_MAX_JOBS = 5000  # that one argument of squeue can hold


async def watch(database: Database, settings: Slurm, interval: float) -> None:
    while True:
        try:
            await look(database, SlurmCommands(settings))
        except Exception as error:
            with contextlib.suppress(DatabaseError):
                await asyncio.to_thread(tasks.note_problem, database, tasks.SLURM, tasks.in_words(error))
        await asyncio.sleep(interval)


async def look(database: Database, slurm: SlurmCommands) -> None:
    out, waiting = await list_out(slurm), await asyncio.to_thread(_waiting_jobs, database)
    records = await slurm.jobs(waiting) if waiting else []
    await asyncio.to_thread(store, database, out, records, time.time())


def _waiting_jobs(database: Database) -> list[int]:
    with database.reading() as connection:
        jobs = {each.job for each in results.followed(connection, time.time()) if 0 < each.job < 2**32}
    return sorted(jobs)[-_MAX_JOBS:]


def store(database: Database, out: Sequence[OutNode], records: Sequence[JobRecord], now: float) -> None:
    with database.writing() as connection:
        connection.execute(schema.slurm_out.delete())
        put(connection, schema.slurm_out, ({"name": each.node, "json": as_json(each)} for each in out))
        results.take_records(connection, records, now)
        put(connection, schema.tasks, [{"name": tasks.SLURM, "done_at": now, "problem": ""}])
