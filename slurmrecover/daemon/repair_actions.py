"""The work of each repair phase. Each looks before it acts, so it can be repeated after a crash."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable

from slurmrecover.config import Config
from slurmrecover.core.faults import UNKNOWN_GPU
from slurmrecover.core.messages import Outcome, Result
from slurmrecover.core.readings import Reading
from slurmrecover.core.repair import drain_reason
from slurmrecover.core.state import Incident, RepairPhase
from slurmrecover.daemon.occupants import Occupants
from slurmrecover.daemon.sources import Sources
from slurmrecover.daemon.waiting import Bell, looks
from slurmrecover.node.nvml import GpuError
from slurmrecover.node.reset import reset_gpu
from slurmrecover.permission import Permission
from slurmrecover.slurm.protocol import Slurm


class RepairActions:
    def __init__(
        self, config: Config, node: str, slurm: Slurm, sources: Sources, permission: Permission, changed: Bell
    ) -> None:
        self._config = config
        self._node = node
        self._slurm = slurm
        self._nvml = sources.gpus.nvml
        self._gpus = sources.gpus
        self._ports = sources.ports
        self._permission = permission
        self._changed = changed
        self._occupants = Occupants(slurm, node)
        # Keeps one GPU's resume and another's drain in the order in which they were decided.
        self._node_turn = asyncio.Lock()
        self.by_phase: dict[RepairPhase, Callable[[Incident], Awaitable[Result]]] = {
            RepairPhase.DRAINING: self._drain,
            RepairPhase.SURVEYING: lambda _: self.survey(),
            RepairPhase.INSPECTING: self._inspect,
            RepairPhase.AWAITING_IDLE: self._await_idle,
            RepairPhase.AWAITING_LINK: self._await_link,
            RepairPhase.RESETTING: self._reset,
            RepairPhase.VERIFYING: self._inspect,
            RepairPhase.RESUMING: self._resume,
            RepairPhase.KEEPING_OUT: self._drain,
        }

    async def _drain(self, incident: Incident) -> Result:
        self._permission.require("drain")
        async with self._node_turn:
            node = await self._slurm.node(self._node)
            self._permission.require("drain", node.partitions)
            if node.out_of_service and not node.ours:
                return Result(Outcome.FOREIGN)
            if node.ours and incident.phase is RepairPhase.DRAINING:
                return Result(Outcome.ALREADY)
            await self._slurm.drain(self._node, drain_reason(incident))
        return Result(Outcome.DONE)

    async def survey(self) -> Result:
        return Result(Outcome.DONE, occupants=await self._occupants.find())

    async def _inspect(self, incident: Incident) -> Result:
        names_gpu = incident.pci not in (None, UNKNOWN_GPU)
        return Result(Outcome.DONE, reading=await self._read(incident) if names_gpu else Reading())

    async def _read(self, incident: Incident) -> Reading:
        return await self._gpus.read_for_repair(_uuid(incident))

    async def _await_link(self, incident: Incident) -> Result:
        await self._ports.steady(incident.ports)
        return Result(Outcome.DONE)

    async def _await_idle(self, incident: Incident) -> Result:
        """As long as it takes: a job that may not be requeued is never killed for a repair."""
        async for _ in looks(math.inf, self._changed):
            if not await self._is_held(incident):
                break
        return Result(Outcome.DONE)

    async def _is_held(self, incident: Incident) -> bool:
        held = [occupant.allocation.gpus for occupant in await self._occupants.find()]
        return any(gpus is None or not incident.indexes.isdisjoint(gpus) for gpus in held)

    async def _reset(self, incident: Incident) -> Result:
        self._permission.require("reset")
        if incident.before and incident.before.remap_pending:
            with contextlib.suppress(GpuError):
                if (await self._read(incident)).remap_pending is False:
                    return Result(Outcome.ALREADY)
        async with self._nvml.released():
            # Checked last, since waiting for another GPU's reset can take minutes.
            self._permission.require("reset")
            if not (await self._slurm.node(self._node)).out_of_service:
                return Result(Outcome.FOREIGN)
            if await self._is_held(incident):
                return Result(Outcome.BUSY)
            resetting = asyncio.create_task(reset_gpu(_uuid(incident), self._config.gpus.reset_timeout))
            try:
                await asyncio.shield(resetting)
            except asyncio.CancelledError:  # the daemon is stopping, but a reset must not be cut short
                await asyncio.gather(resetting, return_exceptions=True)
                raise
        return Result(Outcome.DONE)

    async def _resume(self, incident: Incident) -> Result:
        self._permission.require("drain")
        async with self._node_turn:
            node = await self._slurm.node(self._node)
            if not node.ours:
                return Result(Outcome.FOREIGN if node.out_of_service else Outcome.ALREADY)
            await self._slurm.resume(self._node)
        return Result(Outcome.DONE)


def _uuid(incident: Incident) -> str:
    if incident.gpu is None:
        raise GpuError("the driver does not list it.")
    return incident.gpu.uuid
