"""Resets GPUs and reloads their driver, with no more holders stopped than that needs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from slurmrecover.config.loader import Settings
from slurmrecover.core.model.faults import Gpu, Rung
from slurmrecover.node import processes, tools
from slurmrecover.node.gpu import clearance
from slurmrecover.node.gpu.holders import Holders
from slurmrecover.node.gpu.nvml import GpuError, GpuHeldError
from slurmrecover.system import subprocesses

_TRIES, _PAUSE_SECONDS = 3, 2.0  # a killed process holds the device until the driver has torn its context down


class Rungs:
    """Each returns False if its receipt shows it done, and raises GpuHeldError rather than act under a live process."""

    def __init__(self, settings: Settings, gpus: Sequence[Gpu], probe_pid: Callable[[], int | None]) -> None:
        self._settings, self._all, self._probe_pid = settings, gpus, probe_pid
        self._timeout = settings.now.gpus.reset_timeout
        self._holders = Holders.of(settings.now)
        self._turn = asyncio.Lock()

    async def reset(self, gpus: Sequence[Gpu], receipt: Path) -> bool:
        if await self._has_run(receipt):
            return False
        uuids, is_whole = [gpu.uuid for gpu in gpus], len(gpus) == len(self._all)
        others = [gpu.uuid for gpu in self._all if gpu.uuid not in uuids]
        async with self._cleared(Rung.RESET, gpus) as plan:
            stages = [plan.first, *filter(None, [plan.if_refused]), *[()] * (_TRIES - 1)]
            problems, refusal = [], ""
            for holders in [*stages, *filter(None, [plan.fabric * is_whole])]:
                problems += await self._holders.release(holders, uuids, others)
                await asyncio.sleep(_PAUSE_SECONDS if refusal and not holders else 0)
                try:
                    await tools.nvidia_smi(uuids, "--gpu-reset", timeout=self._timeout, receipt=receipt)
                except GpuHeldError as error:
                    refusal = str(error)
                else:
                    return True
            held = [*plan.kept, *filter(None, [clearance.named(await self._left(Rung.RESET, gpus, plan))])]
            causes = [f"it is held by {each}" for each in held or plan.kept_fabric] + problems
            raise GpuHeldError("; ".join(causes) or refusal, needs_all=bool(plan.fabric and not (is_whole or held)))

    async def reload_driver(self, gpus: Sequence[Gpu], receipt: Path) -> bool:
        if await self._has_run(receipt):
            return False
        async with self._cleared(Rung.RELOAD, gpus) as plan:
            if plan.kept:
                raise GpuHeldError(f"it is held by {plan.kept[0]}")
            await self._holders.release(plan.first, [gpu.uuid for gpu in gpus])
            if left := await self._left(Rung.RELOAD, gpus, plan):
                raise GpuHeldError(f"it is held by {clearance.named(left)}")
            await self._holders.unload_driver(receipt)
        return True

    async def obstacles(self, rung: Rung, gpus: Sequence[Gpu]) -> frozenset[int]:
        return frozenset((await clearance.find(self._settings.now, rung, gpus, [self._probe_pid()])).strangers)

    async def _left(self, rung: Rung, gpus: Sequence[Gpu], plan: clearance.Clearance) -> dict[int, str]:
        """The containers that have outlived the holders' units."""
        if not plan.doubtful:
            return {}
        again = await clearance.find(self._settings.now, rung, gpus)
        return again.strangers | again.doubtful

    async def restore_holders(self) -> None:
        async with self._turn:
            await self._holders.restore()

    async def _has_run(self, receipt: Path) -> bool:
        try:
            has_run = await subprocesses.has_run(receipt, self._timeout)
        except asyncio.TimeoutError:
            raise GpuError("an attempt from before the daemon's restart is still running") from None
        with contextlib.suppress(GpuError):  # what the last rung could not restore, this one may cure
            await self.restore_holders()
        return has_run

    @contextlib.asynccontextmanager
    async def _cleared(self, rung: Rung, gpus: Sequence[Gpu]) -> AsyncIterator[clearance.Clearance]:
        async with self._turn:
            plan = await self._plan(rung, gpus)
            try:
                yield plan
            except BaseException:
                await self._holders.restore()
                raise
            with contextlib.suppress(GpuError):  # a GPU takes a while to come up, and the verification tries again
                await self._holders.restore()

    async def _plan(self, rung: Rung, gpus: Sequence[Gpu]) -> clearance.Clearance:
        """Nothing is stopped for a rung that would be refused anyway."""
        for tries_left in reversed(range(_TRIES)):
            if not (plan := await clearance.find(self._settings.now, rung, gpus)).strangers:
                return plan
            await asyncio.sleep(_PAUSE_SECONDS * bool(tries_left))
        if self._probe_pid() in plan.strangers:
            raise GpuError("the daemon's own NVML probe is stuck in the driver")
        jobs = frozenset(filter(None, map(processes.job_of, plan.strangers)))
        raise GpuHeldError(f"it is held by {clearance.named(plan.strangers)}", jobs)
