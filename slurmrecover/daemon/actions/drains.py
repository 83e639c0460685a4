"""Takes this node out of service and back, within the cluster's budget, and never against someone else's drain."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable

from slurmrecover.config.permission import WithheldError
from slurmrecover.core.model.actions import Outcome, Result
from slurmrecover.core.model.events import Event, PendingResumeSet, Recalled
from slurmrecover.core.model.slurm import REBOOTED, NodeRecord, maintenance_holds
from slurmrecover.core.model.state import Incident, PendingResume, RepairPhase
from slurmrecover.core.repair import machine as repair
from slurmrecover.core.repair import reasons
from slurmrecover.daemon.actions.drain_budget import DrainBudget
from slurmrecover.daemon.context import Context
from slurmrecover.daemon.waiting import Notifier, looks, now
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.slurm.errors import SlurmError, SlurmUnavailableError

_KILL_FAILED = "Kill task failed"  # which slurmstepd puts in place of any reason
_STILL_RESERVED = "resumed, but its maintenance reservation keeps jobs off it until you run slurmrecover release"
_RESUME_TRIES = 3
_UNSAVED_SECONDS = 10.0  # twice the time for which the controller puts off saving its state
_RESTART_SECONDS = 60.0  # within which a daemon that has crashed is back
_REGISTRATION_SECONDS = 2.0  # Slurm compares a node's boot with its last answer in whole seconds
# Before it, a requeued job whose last COMPLETING node is set down fails at its next start.
_FREES_STUCK_JOBS = (24, 11)


class Drains:
    def __init__(self, context: Context, dispatch: Callable[[Event], None]) -> None:
        self._context = context
        self._dispatch = dispatch
        self._slurm = context.slurm
        self._node = context.node
        self._budget = DrainBudget(context)
        self.has_unkillable_processes = False
        # Keeps one GPU's resume and another's drain in the order in which they were decided.
        self._turn = asyncio.Lock()
        self._resumed_at = -math.inf
        drained_at = (own := self._own_drain()) and own.drained_at
        # The time of a drain that the controller may not have saved yet.
        self._unsaved_since = drained_at if drained_at and now() - drained_at < _RESTART_SECONDS else None
        self._changed = Notifier()

    async def drain(self, incident: Incident) -> Result:
        try:
            self._context.gate.check("drain", is_asked=incident.is_maintenance)
            while (result := await self._try_drain(incident)) is None:
                pass
        except WithheldError:
            # A daemon that died may have drained it just before, and somebody must know to undo that.
            if incident.phase is RepairPhase.DRAINING and reasons.is_drain_of(
                incident, await self._slurm.node(self._node)
            ):
                return Result(Outcome.ALREADY)
            raise
        return result

    async def drop_stale_reservations(self) -> None:
        async with self._turn:
            await self._budget.drop_stale(await self._slurm.reservations())

    async def look(self) -> NodeRecord:
        """At this node. A drain of ours is made again if Slurm has replaced its reason, or has forgotten it."""
        asked, node = now(), await self._slurm.node(self._node)
        if self._context.state().is_new:  # every drain looks first, so no repair begins without the node's past
            self._dispatch(Recalled(node))
        if node.out_of_service and asked - (self._unsaved_since or asked) >= _UNSAVED_SECONDS:
            self._unsaved_since = None
        if (own := self._own_drain()) and await self._is_undone_by_slurm(node):
            with contextlib.suppress(WithheldError):
                await self._context.gate.require("drain")
                if (again := await self._slurm.node(self._node)).reason == node.reason:
                    self.has_unkillable_processes |= node.out_of_service
                    await self._drain_now(own)
                    return await self._slurm.node(self._node)
                return again
        return node

    def _own_drain(self) -> Incident | None:
        repairs = self._context.state().open_repairs()
        return next((each for each in repairs if each.drained_at is not None and not each.drained_by_others), None)

    async def _is_undone_by_slurm(self, node: NodeRecord) -> bool:
        if node.out_of_service:
            return node.reason.startswith(_KILL_FAILED)
        if (since := self._unsaved_since) is None:
            return False
        # Slurm gives whole seconds. In doubt, the faulty node is drained again.
        is_forgotten = (await self._slurm.controller_start() or 0.0) >= int(self._context.state().epoch + since)
        if not is_forgotten and since == self._unsaved_since:  # a person has resumed it
            self._unsaved_since = None
        return is_forgotten

    async def _drain_now(self, incident: Incident) -> None:
        await self._slurm.drain(self._node, reasons.of(incident))
        self._unsaved_since = now()
        self._changed.notify()

    async def _try_drain(self, incident: Incident) -> Result | None:
        gate, state = self._context.gate, self._context.state()
        async with self._turn:
            await gate.require("drain", is_asked=incident.is_maintenance)
            # A node that is out already needs no place, which is worth a look only if it may be.
            if (
                state.has_drained
                or state.is_new
                or incident.drained_at is not None
                or self._context.config.actions.partitions
            ):
                node = await self.look()
                gate.check("drain", node.partitions, incident.is_maintenance)
                if node.out_of_service:
                    return await self._set_reason(incident, has_place=False)
            async with self._budget.place(incident.is_early, is_crowded=incident.over_budget) as has_place:
                if result := await self._set_reason(incident, has_place):
                    return result
            if await self._is_dead(incident):
                return await self._set_reason(incident, has_place=True)  # every job that got it would fail
            return Result(Outcome.OVER_BUDGET, "the cluster's drain budget is used up")

    async def _is_dead(self, incident: Incident) -> bool:
        is_uncontained = incident.is_of_memory and any(fault.diagnosis.taints for fault in incident.faults)
        return bool(
            incident.gpu and not incident.can_wait and await self._context.host.is_dead(incident.gpu, is_uncontained)
        )

    async def _set_reason(self, incident: Incident, has_place: bool) -> Result | None:
        # Slurm cannot compare and set, so nothing may come between this look and the change.
        node = await self.look()
        if not (has_place or node.out_of_service):
            return None
        is_spent = node.reason == reasons.DRILL or self._was_resumed_in_vain(node)
        if node.out_of_service and not (is_spent or reasons.may_lift(incident, node)):
            return Result(Outcome.FOREIGN)
        if node.ours and incident.phase is RepairPhase.DRAINING and not is_spent:
            return Result(Outcome.ALREADY, node=node)
        await self._drain_now(incident)
        if self._context.state().pending_resume:
            self._dispatch(PendingResumeSet(None))
        return Result(Outcome.DONE)

    async def await_budget(self, incident: Incident) -> Result:
        """Or, for a lost link, its return."""
        waits = [asyncio.create_task(self._await_room(incident))]
        if incident.ports and not incident.rung and not incident.verdict:
            waits.append(asyncio.create_task(self._context.host.await_links(incident.ports)))
        try:
            ended, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        for wait in ended:
            wait.result()
        # Another repair may have left its drain in place for this one, which then has to lift it.
        has_room = waits[0] in ended or (await self._slurm.node(self._node)).ours
        return Result(Outcome.DONE if has_room else Outcome.ALREADY)

    async def _await_room(self, incident: Incident) -> None:
        for turn in itertools.count():
            await asyncio.sleep(self._budget.pause(turn))
            current = self._context.state().incident_by_id(incident.id)
            if current is None or current.phase is not RepairPhase.AWAITING_BUDGET:
                return
            if await self._is_dead(current):
                return
            if (await self._slurm.node(self._node)).out_of_service:
                return
            await self._context.gate.require("drain")
            async with self._turn, self._budget.place(current.is_early, is_crowded=True) as has_place:
                if has_place:
                    return

    async def resume(self, incident: Incident) -> Result:
        context = self._context
        refusals: list[SlurmError] = []
        if incident.is_maintenance and not await self._await_slurmd():
            return Result(Outcome.TIMEOUT, "its slurmd does not answer; start it.")
        # Slurm sets a node down whose slurmd reports a reboot only after the resume. A resume also cancels a reboot.
        async for _ in looks(math.inf, shortest=0.5):
            await context.gate.require("drain", is_asked=incident.is_maintenance)
            is_reserved = await self._is_reserved_for_maintenance()
            async with self._turn:
                is_unheard = await self._is_unheard_since_boot(incident)
                node = await self.look()
                if not node.out_of_service:
                    return Result(Outcome.DONE if refusals else Outcome.ALREADY)
                if not reasons.may_lift(incident, node):
                    return Result(Outcome.FOREIGN)
                if other := repair.another_keeps_node_out(context.state(), incident.id):
                    if node.is_evacuated and other.drained_at is None and repair.is_active(other):
                        continue  # it may yet end without a resume
                    if node.is_evacuated:  # which that one would take for someone else's drain
                        await self._slurm.drain(self._node, reasons.of(other))
                    return Result(Outcome.SHARED)
                if node.rebooting or is_unheard:
                    continue
                if len(refusals) == _RESUME_TRIES:
                    raise refusals[-1]
                try:
                    await self._resume_now(PendingResume(incident.id, node.reason))
                    break
                except SlurmUnavailableError:
                    raise
                except SlurmError as refusal:
                    # A new controller that has not heard from the node refuses, but lifts the drain.
                    # It can forget that before the next look, so one refusal proves nothing.
                    refusals.append(refusal)
        return Result(Outcome.DONE, _STILL_RESERVED if is_reserved else "")

    async def _is_reserved_for_maintenance(self) -> bool:
        """The gate has just listed the reservations. Only a hold is looked up again, as a release may have ended it."""
        for age in (math.inf, 0):
            if all(node != self._node for _, node, _ in maintenance_holds(await self._context.gate.reservations(age))):
                return False
        return True

    async def _await_slurmd(self) -> bool:
        """A release may come seconds after a reboot, or slurmd may have been stopped for the work."""
        is_new = False
        async for _ in looks(now() + self._context.config.repair.settle, shortest=0.5):
            if await self._slurm.has_registered(self._node):
                await asyncio.sleep(_REGISTRATION_SECONDS * is_new)
                return True
            is_new = True
        return False

    async def _resume_now(self, resume: PendingResume) -> None:
        self._resumed_at, self._unsaved_since, self.has_unkillable_processes = now(), None, False
        self._dispatch(PendingResumeSet(resume))
        self._changed.notify()
        await self._slurm.resume(self._node)

    def _was_resumed_in_vain(self, node: NodeRecord) -> bool:
        resume = self._context.state().pending_resume
        # The controller may have lost our drain too. A boot that is older than our resume has been verified.
        is_of_this_boot = node.reason == REBOOTED and self._resumed_at > -math.inf
        return resume is not None and (is_of_this_boot or (node.ours and node.reason == resume.reason))

    async def repeat_forgotten_changes(self) -> None:
        """A controller that crashes comes back without its last seconds, and so without our drain or our resume."""
        while True:
            while self._context.state().pending_resume is None and self._unsaved_since is None:
                await self._changed.wait(None)
            await asyncio.sleep(_UNSAVED_SECONDS)
            with contextlib.suppress(SlurmRecoverError, WithheldError):
                async with self._turn:
                    if resume := self._context.state().pending_resume:
                        await self._confirm(resume)
                    elif self._unsaved_since and not (await self.look()).out_of_service:
                        self._unsaved_since = None

    async def _confirm(self, resume: PendingResume) -> None:
        node = await self._slurm.node(self._node)
        if not self._was_resumed_in_vain(node):
            if now() - self._resumed_at >= _UNSAVED_SECONDS:
                self._dispatch(PendingResumeSet(None))
        elif not node.rebooting and not repair.another_keeps_node_out(self._context.state(), resume.incident):
            await self._context.gate.require("drain")
            if self._was_resumed_in_vain(await self._slurm.node(self._node)):  # right before the change
                await self._resume_now(resume)

    async def _is_unheard_since_boot(self, incident: Incident) -> bool:
        # The power may have failed between the drain and its record, so the fault's time counts too.
        is_of_earlier_boot = 0 in (incident.drained_at, incident.faults[0].at)
        if not is_of_earlier_boot or (started := await self._slurm.slurmd_start(self._node)) is None:
            return False
        is_old = started < max(self._context.state().epoch, incident.faults[0].wall) - 1
        return is_old or self._has_just_registered(started)

    def _has_just_registered(self, started: float | None) -> bool:
        return started is not None and abs(self._context.state().epoch + now() - started) < _REGISTRATION_SECONDS

    async def outlast_registration(self, started: float | None) -> None:
        """Slurm takes a boot in the second of a request for the reboot itself, and can then leave its flag set."""
        if self._has_just_registered(started):
            await asyncio.sleep(_REGISTRATION_SECONDS)

    async def ask_for_reboot(self, incident: Incident) -> bool:
        async with self._turn:
            if not (await self.look()).ours:
                return False
            # Slurm would replace a reason that tells of an earlier reboot, and our prefix with it.
            await self._slurm.drain(self._node, reasons.of(incident))
            await self._slurm.reboot(self._node)
        return True

    async def recheck(self) -> Result:
        return Result(Outcome.DONE if (await self.look()).out_of_service else Outcome.FOREIGN)

    async def set_down(self, job: int, why: str) -> Result:
        """This frees a job that hangs here, but would kill any other."""
        await self._context.gate.require("drain")
        async with self._turn:
            if any(other.id != job for other in await self._slurm.jobs_on(self._node)):
                return Result(Outcome.BUSY, "that would kill other jobs, or interrupt the flush of their snapshots")
            if await self._slurm.release() < _FREES_STUCK_JOBS:
                return Result(Outcome.BLOCKED, "a Slurm older than 24.11 would lose the job")
            if not (await self.look()).ours:
                return Result(Outcome.FOREIGN, "slurmrecover did not drain it")
            await self._slurm.set_down(self._node, why)
        return Result(Outcome.DONE)
