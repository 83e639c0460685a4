"""The work of each repair phase. Each looks before it acts, so it can be repeated after a crash."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from slurmrecover.config.permission import Deed, WithheldError
from slurmrecover.core.model.actions import LocalJob, OfflinePages, Outcome, Result
from slurmrecover.core.model.faults import UNKNOWN_GPU, Rung
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.slurm import NodeRecord, repair_guard
from slurmrecover.core.model.state import Incident, RepairPhase
from slurmrecover.core.repair import escalation, verification
from slurmrecover.daemon.actions.drains import Drains
from slurmrecover.daemon.actions.node_comment import NodeComment
from slurmrecover.daemon.actions.unclean_boot import claim
from slurmrecover.daemon.context import Context
from slurmrecover.daemon.local_jobs import LocalJobs
from slurmrecover.daemon.waiting import looks, now
from slurmrecover.node.gpu.nvml import GpuError, GpuHeldError, ToolError
from slurmrecover.slurm.errors import SlurmError

_SECONDS_BETWEEN_READS = 2.0
_SECONDS_BETWEEN_LOOKS, _LONGEST_PAUSE = 2.0, 60.0
_EPILOG_SECONDS = 1.0
_TIDY_SECONDS = 300.0
_LONGEST_HELD_PAUSE, _LONGEST_BLIND_PAUSE = 15.0, 3600.0


class RepairActions:
    def __init__(self, context: Context, drains: Drains, local_jobs: LocalJobs, comment: NodeComment) -> None:
        self._context = context
        self._node = context.node
        self._slurm = context.slurm
        self._host = context.host
        self._guard = repair_guard(context.node)
        self._guard_turn = asyncio.Lock()
        self._is_at_work = False
        self._has_met_a_job = False  # of which no hook has told
        self._seen_out_at = 0.0
        self._last_done: Path | None = None
        self._drains, self._local_jobs, self._comment = drains, local_jobs, comment
        self.by_phase: dict[RepairPhase, Callable[[Incident], Awaitable[Result]]] = {
            RepairPhase.DRAINING: self._drain,
            RepairPhase.SURVEYING: self.survey,
            RepairPhase.AWAITING_BUDGET: drains.await_budget,
            RepairPhase.INSPECTING: self._inspect,
            RepairPhase.AWAITING_IDLE: self._await_idle,
            RepairPhase.AWAITING_LINK: self._await_link,
            RepairPhase.RESETTING: self._reset_or_reload,
            RepairPhase.RELOADING: self._reset_or_reload,
            RepairPhase.REBOOTING: self._reboot,
            RepairPhase.VERIFYING: self._verify,
            RepairPhase.CLAIMING: partial(claim, context),
            RepairPhase.TESTING: self._test,
            RepairPhase.RESUMING: drains.resume,
            RepairPhase.KEEPING_OUT: self._drain,
        }

    async def survey(self, incident: Incident | None = None) -> Result:
        reading = self._host.last_reading(incident.gpu) if incident and incident.gpu else None
        # The survey that ran beside the drain has found most.
        runs = self._context.state().recoveries.values() if incident else ()
        known = {
            each.record.id for each in runs if incident and each.incident == incident.id and not each.save.is_optional
        }
        return Result(Outcome.DONE, local_jobs=await self._local_jobs.find(known), reading=reading)

    async def _drain(self, incident: Incident) -> Result:
        if incident.verdict:  # whoever reads the verdict may cut the power next
            with contextlib.suppress(SlurmError):
                await self._comment.store()
        return await self._drains.drain(incident)

    async def _inspect(self, incident: Incident) -> Result:
        try:
            reading, problem = await self._read(incident), ""
        except GpuError as error:
            reading, problem = None, str(error)
        peers = self._host.reset_peers(incident.gpu) if incident.gpu else ()
        return Result(Outcome.DONE if reading else Outcome.FAILED, problem, reading, peers=peers)

    async def _read(self, incident: Incident) -> Reading:
        if incident.gpu is None and incident.pci not in (None, UNKNOWN_GPU):
            raise GpuError("the driver does not list it.")
        return await self._host.read(incident.gpu) if incident.gpu else Reading()

    async def _await_link(self, incident: Incident) -> Result:
        await self._host.await_links(incident.ports)
        return Result(Outcome.DONE)

    async def _await_idle(self, incident: Incident) -> Result:
        """As long as it takes: a job that cannot save its state is never killed for a repair.

        The epilog tells of a job's end. Slurm is asked now and then, for a hook that was missed or an admin's resume.
        """
        changed, by_hooks = self._context.changed, partial(self._in_the_way_by_hooks, incident)
        first = _SECONDS_BETWEEN_LOOKS if by_hooks() and not incident.can_wait else 0.0
        async for _ in looks(math.inf, changed, by_hooks, _SECONDS_BETWEEN_LOOKS, _LONGEST_PAUSE, first):
            incident = self._context.state().incident_by_id(incident.id) or incident
            if not by_hooks() and not self._has_met_a_job:
                break  # the rung's own look decides
            node, resumed = await self._look()
            jobs = await self._jobs_in_the_way(incident, node)
            if not jobs and not escalation.would_cut_a_recovery_short(self._context.state(), incident):
                break
            if incident.can_wait and any(each.record.running for each in jobs):
                return Result(Outcome.BUSY, "a job is using it")
            if resumed:
                return resumed
        self._has_met_a_job = False
        return Result(Outcome.DONE)

    def _in_the_way_by_hooks(self, incident: Incident) -> list[int]:
        state = self._context.state()
        incident = state.incident_by_id(incident.id) or incident
        jobs = [job.id for job in state.jobs.values() if escalation.waits_for(state, incident, job.id, job.gpus)]
        return jobs + [0] * escalation.would_cut_a_recovery_short(state, incident)

    async def _look(self) -> tuple[NodeRecord, Result | None]:
        """The node, and a result if someone has resumed it."""
        asked, node = now(), await self._drains.look()
        if not node.out_of_service:
            return node, Result(Outcome.FOREIGN, seen_out_at=self._seen_out_at)
        self._seen_out_at = asked
        return node, None

    async def _jobs_in_the_way(self, incident: Incident, node: NodeRecord, lists_all: bool = False) -> list[LocalJob]:
        jobs = await (self._local_jobs.list_all(node) if lists_all else self._local_jobs.find(node=node))
        state = self._context.state()
        return [
            each
            for each in jobs
            if (gpus := each.allocation.gpus) is None or escalation.waits_for(state, incident, each.record.id, gpus)
        ]

    async def _obstacle(self, incident: Incident, deed: Deed | None) -> Result | None:
        await self._context.gate.require(deed, is_asked=incident.is_maintenance)
        # Slurm has a job here for a moment after our epilog, and for longer if the site has one too.
        async for _ in looks(now() + _EPILOG_SECONDS):
            node, resumed = await self._look()
            jobs = [] if resumed else await self._jobs_in_the_way(incident, node, deed == "reboot" and not node.is_idle)
            if not jobs or any(each.record.running for each in jobs):
                break
        self._has_met_a_job = bool(jobs)
        return resumed or (Result(Outcome.BUSY, "a job is still running") if jobs else None)

    @contextlib.asynccontextmanager
    async def guarded(self, deed: Deed | None, seconds: float, is_asked: bool = False) -> AsyncIterator[None]:
        """A reservation keeps jobs away even if an admin resumes the node in mid-repair."""
        async with self._guard_turn:
            try:
                await self._context.gate.require(deed, is_asked=is_asked)
            except WithheldError:
                await self._drop_stale_guard()
                raise
            minutes = math.ceil(seconds / 60) + 2
            if not await self._slurm.reserve(self._guard, (self._node,), minutes):
                await self._slurm.extend_reservation(self._guard, minutes)
            try:
                yield
            finally:
                await self._slurm.delete_reservation(self._guard)

    async def _drop_stale_guard(self) -> None:
        if self._guard in await self._slurm.reservations():  # of a daemon that died
            await self._slurm.delete_reservation(self._guard)

    async def tidy_after_reboot(self) -> None:
        """A reboot does not repeat the action that it cut short, so nothing else would delete its reservations.

        Until their leases end, the lock would hold up every node's drain, and the guard would keep jobs off this one.
        """
        async for _ in looks(now() + _TIDY_SECONDS, shortest=1.0):
            with contextlib.suppress(SlurmError):
                await self._drains.drop_stale_reservations()
                async with self._guard_turn:
                    await self._drop_stale_guard()
                return

    async def _reset_or_reload(self, incident: Incident) -> Result:
        if incident.may_lapse and incident.gpu and incident.phase is RepairPhase.RESETTING:
            with contextlib.suppress(GpuError):
                if (reading := await self._host.peek(incident.gpu)) and reading.recovery_action == 0:
                    return Result(Outcome.SKIPPED)
        working = asyncio.create_task(self._work_on_gpus(incident))
        try:
            return await asyncio.shield(working)
        except asyncio.CancelledError:  # the daemon is stopping, but a reset must not be cut short
            if not self._is_at_work:
                working.cancel()
            ended = asyncio.gather(working, return_exceptions=True)
            while not ended.done():
                with contextlib.suppress(asyncio.CancelledError):  # the cancel is repeated
                    await asyncio.shield(ended)
            raise

    async def _work_on_gpus(self, incident: Incident) -> Result:
        is_reset = incident.phase is RepairPhase.RESETTING
        deed: Deed = "reset" if is_reset else "reload"
        work = self._host.reset if is_reset else self._host.reload_driver
        receipt = self._context.receipt(f"{deed}-{incident.id}-{incident.faults[0].wall:.0f}")
        async with self.guarded(deed, self._context.config.gpus.reset_timeout), self._host.undisturbed():
            if receipt == self._last_done:  # and then the controller was away, so that the guard stayed
                return Result(Outcome.DONE)
            # Checked last, since waiting for another GPU's reset can take minutes.
            if obstacle := await self._obstacle(incident, deed):
                return obstacle
            self._is_at_work = True
            try:
                is_new = await work(escalation.touched(self._context.state(), incident), receipt)
            except GpuHeldError as error:
                held = error
            else:
                self._last_done = receipt
                return Result(Outcome.DONE if is_new else Outcome.ALREADY)
            finally:
                self._is_at_work = False
        if held.needs_all and not incident.can_wait:
            peers = tuple(gpu.pci for gpu in self._context.state().gpus if gpu.pci != incident.pci)
            return Result(
                Outcome.BUSY, "the Fabric Manager must be stopped, so all GPUs must be reset together", peers=peers
            )
        if blockers := held.jobs & {each.record.id for each in await self._local_jobs.find()}:
            self._has_met_a_job = True
            return Result(Outcome.BUSY, "a job on another GPU has it open", blockers=blockers)
        # A process that Slurm could not kill calls for the next rung, and any other for a person.
        return Result(Outcome.FAILED if self._drains.has_unkillable_processes else Outcome.BLOCKED, str(held))

    async def await_release(self, incident: Incident) -> Result:
        """Each try stops the site's monitors, so one against a holder that cannot be seen comes ever more rarely."""
        context = self._context
        gpus, rung = escalation.touched(context.state(), incident), incident.rung or Rung.RESET
        is_seen = bool(await self._host.obstacles(rung, gpus))
        pause = min(_SECONDS_BETWEEN_LOOKS * 4.0 ** min(incident.times_held, 8), _LONGEST_BLIND_PAUSE)
        first = _SECONDS_BETWEEN_LOOKS if is_seen else pause
        async for _ in looks(math.inf, context.changed, lambda: context.config, 1.0, _LONGEST_HELD_PAUSE, first):
            is_due = (latest := context.state().incident_by_id(incident.id)) is not None and latest.held_rung
            if not is_due or not await self._host.obstacles(rung, gpus):
                break
        return Result(Outcome.DONE)

    async def _reboot(self, incident: Incident) -> Result:
        while (result := await self._try_reboot(incident)) is None:
            pass
        return result

    async def _try_reboot(self, incident: Incident) -> Result | None:
        """None if the reboot that Slurm still showed was the one before this fault."""
        context = self._context
        async with self._guard_turn:  # not in the middle of another GPU's reset
            started = await self._slurm.slurmd_start(self._node)
            if not (before := await self._slurm.node(self._node)).rebooting:
                await self._drains.outlast_registration(started)
                await self._comment.store()  # a stateless node has nothing else to count its reboots by
                if obstacle := await self._obstacle(incident, "reboot"):
                    return obstacle
                if not context.make_durable():
                    return Result(Outcome.BLOCKED, "the journal cannot be written, so reboots could not be counted")
                if not await self._drains.ask_for_reboot(incident):
                    return Result(Outcome.BLOCKED, "someone else has drained the node")
            async for _ in looks(now() + context.config.repair.reboot_timeout, shortest=0.5):
                if not (await self._slurm.node(self._node)).rebooting:
                    if before.rebooting and await self._slurm.slurmd_start(self._node) != started:
                        return None
                    return (await self._look())[1] or Result(Outcome.BLOCKED, "the reboot was cancelled")
            await self._slurm.cancel_reboot(self._node)
        return Result(Outcome.FAILED, "Slurm's RebootProgram did not bring the node down in time")

    async def _verify(self, incident: Incident) -> Result:
        """Gathers what the core judges by."""
        if incident.settles_at is not None:
            await asyncio.sleep(_SECONDS_BETWEEN_READS)
        unrestored = await self._restore_holders()
        reading = await self._read(incident)
        gpus, of_node = verification.scope(self._context.state(), incident)
        others = {gpu.pci: await self._host.read(gpu) for gpu in gpus if gpu.pci != incident.pci}
        result = Result(Outcome.DONE, await self._host.failed_check(gpus, of_node) if gpus else "", reading, others)
        if unrestored and not result.detail:  # the GPUs answer, so it is that service's own trouble
            raise ToolError(unrestored)
        if not gpus or result.detail or incident.is_unclaimed:  # a job may have those GPUs by now
            return result
        try:
            return replace(result, diagnostic=await self._host.diagnose(gpus))
        except GpuError as error:
            return replace(result, detail=str(error))

    async def _restore_holders(self) -> str:
        """Returns what has not started within the time that the driver may take to come up."""
        problem = ""
        async for _ in looks(now() + self._context.config.repair.settle, shortest=_SECONDS_BETWEEN_READS):
            try:
                await self._host.restore_holders()
                return ""
            except GpuError as error:
                problem = str(error)
        return problem

    async def _test(self, incident: Incident) -> Result:
        result = await self._await_idle(incident)
        while result.outcome is not Outcome.FOREIGN:
            async with self.guarded(None, self._context.config.repair.check_timeout, incident.is_maintenance):
                if (obstacle := await self._obstacle(incident, None)) is None:
                    gpus = escalation.touched(self._context.state(), incident)
                    if incident.is_maintenance and self._context.state().gpus and not gpus:
                        return Result(Outcome.SKIPPED)
                    await self._host.run_check(gpus)
                    return Result(Outcome.DONE)
            if obstacle.outcome is Outcome.FOREIGN:
                return obstacle
            await asyncio.sleep(_SECONDS_BETWEEN_READS)
            result = await self._await_idle(incident)
        return result

    async def take_offline(self, action: OfflinePages) -> Result:
        self._context.gate.check("offline_pages")
        await self._context.gate.require("offline_pages", (await self._slurm.node(self._node)).partitions)
        taken = await asyncio.gather(*map(self._host.take_offline, action.pages), return_exceptions=True)
        if failure := next((each for each in taken if isinstance(each, Exception)), None):
            raise failure
        return Result(Outcome.DONE if any(taken) else Outcome.ALREADY)
