"""Runs the site's GPU test on an idle node, on demand or by schedule. A failure is a fault of the node."""

import asyncio
import contextlib
import random
from collections.abc import Callable

from slurmrecover.config.permission import WithheldError
from slurmrecover.core.incidents import site_faults
from slurmrecover.core.model.actions import Note
from slurmrecover.core.model.events import Event, FaultSeen, Tested
from slurmrecover.core.model.faults import Remedy
from slurmrecover.core.model.slurm import NodeRecord, is_repair_guard
from slurmrecover.core.model.state import RepairPhase
from slurmrecover.daemon.actions.repair import RepairActions
from slurmrecover.daemon.context import Context
from slurmrecover.daemon.waiting import now
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.gpu.nvml import GpuError, ToolError

_LONGEST_PAUSE = 600.0  # between the looks of a node whose test is due
_DRAIN_SECONDS = 60.0
_BUSY = "a job is on the node; wait for it, or run slurmrecover evacuate first"


class GpuTests:
    """A reservation keeps jobs away meanwhile, so a node that passes was never drained."""

    def __init__(self, context: Context, repair: RepairActions, dispatch: Callable[[Event], None]) -> None:
        self._context, self._repair, self._dispatch = context, repair, dispatch
        self._asked: asyncio.Task[None] | None = None
        self.is_running = False

    async def begin(self) -> None:
        """Raises where it cannot. The result is an event."""
        if self.is_running:
            return
        if self._context.state().open_repairs():
            raise SlurmRecoverError("The node has an open fault; slurmrecover release tests it after its repair.")
        if _has_jobs(await self._context.slurm.node(self._context.node)):
            raise SlurmRecoverError(f"The node was not tested: {_BUSY}.")
        if not self.is_running:
            self.is_running, self._asked = True, asyncio.create_task(self._test(is_asked=True))

    async def run(self) -> None:
        context = self._context
        while True:
            if not (interval := context.config.repair.check_interval):
                await context.changed.wait(None)
                continue
            await asyncio.sleep(min(interval, _LONGEST_PAUSE) * random.uniform(0.5, 1))
            with contextlib.suppress(SlurmRecoverError, WithheldError):
                if self._is_due(interval) and await self._is_free() and self._is_due(interval):
                    self.is_running = True
                    await self._test(is_asked=False)

    def _is_due(self, interval: float) -> bool:
        state = self._context.state()
        is_quiet = not (self.is_running or state.jobs or state.open_repairs())
        return is_quiet and abs(state.epoch + now() - state.tested_wall) >= interval

    async def _is_free(self) -> bool:
        """Not one that the scheduler keeps idle for a large job, or that someone has reserved."""
        self._context.gate.check(None)
        node = await self._context.slurm.node(self._context.node)
        self._context.gate.check(None, node.partitions)
        return not (node.out_of_service or node.is_promised or _has_jobs(node)) and await self._guards() < self._limit

    @property
    def _limit(self) -> int:
        return self._context.config.budgets.tests

    async def _guards(self) -> int:
        return sum(map(is_repair_guard, await self._context.gate.reservations(0)))

    async def _test(self, is_asked: bool) -> None:
        context = self._context
        try:
            async with self._repair.guarded(None, context.config.repair.check_timeout, is_asked):
                # Each reserves before it counts, so the last of any rivals sees all the others.
                if not is_asked and await self._guards() > self._limit:
                    return
                if _has_jobs(await context.slurm.node(context.node)):
                    raise SlurmRecoverError(_BUSY)
                self._dispatch(Tested())
                await self._judge()
        except (SlurmRecoverError, WithheldError) as error:
            code = "alert.test-broken" if isinstance(error, ToolError) else "health.not-tested"
            self._dispatch(Note(code, f"The node was not tested: {str(error).rstrip('.')}."))
        finally:
            self.is_running = False

    async def _judge(self) -> None:
        context, host, gpus = self._context, self._context.host, self._context.state().gpus
        failure, diagnostic = await host.failed_check(gpus, of_node=True), ""
        try:
            if gpus and not failure:
                diagnostic = await host.diagnose(gpus)
                await host.run_check(gpus)
        except ToolError:
            raise
        except GpuError as error:
            failure = f"the GPU test failed ({str(error).rstrip('.')})"
        if not failure:
            more = "repair.check" if context.config.repair.check else diagnostic or "no GPU test is configured"
            joint = ", and " if context.config.repair.check else "; "
            self._dispatch(Note("health.test-passed", f"The node passed the health checklist{joint}{more}."))
            return
        state = context.state()
        fault = site_faults.fault("GPU test", "", Remedy.DRAIN, failure, False, now(), state.epoch + now())
        self._dispatch(FaultSeen(fault))
        await context.changed.wait_while(
            lambda: any(each.phase is RepairPhase.DRAINING for each in context.state().open_repairs()), _DRAIN_SECONDS
        )


def _has_jobs(node: NodeRecord) -> bool:
    return node.is_completing or node.is_allocated
