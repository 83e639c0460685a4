"""Asks Slurm which jobs are on this node, and which GPUs they hold."""

import asyncio

from slurmrecover.core.jobs import Allocation, JobRecord
from slurmrecover.core.messages import Occupant
from slurmrecover.slurm.protocol import Slurm


class Occupants:
    def __init__(self, slurm: Slurm, node: str) -> None:
        self._slurm = slurm
        self._node = node
        self._known: dict[tuple[int, float | None], Allocation] = {}  # a run's allocation is asked for once

    async def find(self) -> tuple[Occupant, ...]:
        records = await self._slurm.jobs_on(self._node)
        allocations = await asyncio.gather(*map(self._allocation, records))
        found = tuple(Occupant(record, each) for record, each in zip(records, allocations, strict=True) if each)
        self._known = {_run(each.record): each.allocation for each in found if each.record.running}
        return found

    async def _allocation(self, record: JobRecord) -> Allocation | None:
        return self._known.get(_run(record)) or await self._slurm.allocation(record, self._node)


def _run(record: JobRecord) -> tuple[int, float | None]:
    return record.id, record.started_wall
