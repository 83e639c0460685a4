"""The work of each recovery phase. Each looks before it acts, so it can be repeated after a crash."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterator

import structlog
from msgspec.structs import replace

from slurmrecover.config.permission import WithheldError
from slurmrecover.config.schema import Jobs
from slurmrecover.core.model.actions import Outcome, RecoveryAction, Result
from slurmrecover.core.model.job_history import entry_for, notice_of, with_entry
from slurmrecover.core.model.slurm import (
    REASON_PREFIX,
    JobOutcome,
    JobRecord,
    Reservation,
    dead_node_mark,
    is_ours,
    runs_in_recovery,
)
from slurmrecover.core.model.state import Recovery, RepairPhase, RestartReason
from slurmrecover.core.model.state import RecoveryPhase as Phase
from slurmrecover.core.recovery import checks, in_place
from slurmrecover.core.repair import machine as repair
from slurmrecover.daemon.actions import dead_nodes
from slurmrecover.daemon.actions.drains import Drains
from slurmrecover.daemon.context import Context
from slurmrecover.daemon.waiting import looks, now
from slurmrecover.node.processes import signal_handlers
from slurmrecover.slurm.errors import SlurmError, SlurmUnavailableError
from slurmrecover.slurm.hostlist import expand
from slurmrecover.slurm.room import FENCE_MINUTES, Room

_RENEW_SECONDS = 45.0  # the fence is a lease: if this daemon dies, the nodes are soon free again
_FRESH_SECONDS = 0.5  # in which no job can be requeued and run again
_FOLLOWERS_A_SECOND = 50
_ASKING_SECONDS = 0.04  # that the steps between a flush and a release take
_KILLING_SECONDS = 1.0
_MAX_DEPENDENTS = 200
_log = structlog.get_logger()
_SCHEDULER_SECONDS = 5.0
_EXPEDITES, _EXPEDITE_SECONDS = (25, 11), 5.0


class RecoveryActions:
    """Each phase's action is the method of its name."""

    def __init__(self, context: Context, drains: Drains) -> None:
        self._context, self._slurm, self._drains = context, context.slurm, drains

    @property
    def _settings(self) -> Jobs:
        return self._context.config.jobs

    async def consulting(self, action: RecoveryAction) -> Result:
        """A restart in place needs no controller until its last moment, so one that is away does not hold it up."""
        recovery = action.recovery
        with contextlib.suppress(SlurmError):
            await self._require(recovery)
            if mark := recovery.relaunch_mark:
                await self._slurm.reserve(mark, (recovery.node,), FENCE_MINUTES)
                return await self._heed_budget(recovery, mark)
        return Result(Outcome.DONE)

    async def relaunching(self, action: RecoveryAction) -> Result:
        began = now()
        while not isinstance(
            left := in_place.relaunched(self._context.state(), action.recovery, now() - began), Result
        ):
            await self._context.changed.wait(None if left == math.inf else left)
        if mark := action.recovery.relaunch_mark:
            with contextlib.suppress(SlurmError):
                await self._slurm.delete_reservation(mark)
        return left

    async def recording(self, action: RecoveryAction) -> Result:
        if action.recovery.reason is RestartReason.REPLACED:
            await self._require(action.recovery)
        if job := await self._look(action.recovery):
            await self._context.write_history(job, action.story)
        return Result(Outcome.DONE)

    async def fencing(self, action: RecoveryAction) -> Result:
        recovery, gate = action.recovery, self._context.gate
        if not action.repeated or recovery.fence not in await self._slurm.reservations():
            await self._require(recovery)
        if recovery.cause.is_owners_request:
            return Result(Outcome.SKIPPED)
        living = tuple(node for node in recovery.allocation.nodes if node not in recovery.dead_nodes)
        listed, nodes = await gate.reservations(), living + recovery.placement.spares
        is_voluntary = recovery.reason in (RestartReason.EARLY, RestartReason.IN_THE_WAY) and not action.repeated
        if is_voluntary and (obstacle := Room(self._slurm, recovery.record, recovery.allocation, listed).obstacle()):
            return Result(Outcome.BLOCKED, obstacle)
        sites = (each for name, each in listed.items() if not is_ours(name))
        is_overlapped = any("OVERLAP" in each.flags and set(expand(each.node_list)) & set(nodes) for each in sites)
        is_won = await self._slurm.reserve(recovery.fence, nodes, FENCE_MINUTES, is_overlapped)
        if not (is_won or action.repeated):
            return Result(Outcome.FOREIGN)
        return await self._heed_budget(recovery, recovery.fence) if recovery.kills_working_job else Result(Outcome.DONE)

    async def _heed_budget(self, recovery: Recovery, reservation: str) -> Result:
        """Each reserves before it counts, so the last of any rivals sees all the others."""
        limit = self._context.config.budgets.kills
        others = runs_in_recovery(await self._context.gate.reservations(0)) - {recovery.fence}
        if len(others) >= limit and await self._still_works(recovery):
            await self._slurm.delete_reservation(reservation)
            return Result(Outcome.OVER_BUDGET, f"the cluster's kill budget ({limit}) is used up")
        return Result(Outcome.DONE)

    async def _still_works(self, recovery: Recovery) -> bool:
        job, steps = await self._look_with_steps(recovery)
        here = self._context.state().jobs.get(recovery.record.id)
        is_running = job and checks.outcome_of(recovery, job) is JobOutcome.RUNNING and (steps or not job.step_failed)
        return bool(is_running and here and not here.suspect_since and here.failed_at is None)

    async def following(self, action: RecoveryAction) -> Result:
        """Stands by, since the leader's node is at fault too, and may die. All of the job's nodes may be here."""
        recovery = action.recovery
        follower = checks.Follower(self._context.state().policy, recovery, now())
        pause = max(min(2.0, self._settings.takeover / 5), len(recovery.allocation.nodes) / _FOLLOWERS_A_SECOND)
        async for _ in looks(math.inf, shortest=pause, longest=max(5.0, pause), first=pause):
            is_early = (asked := now()) - recovery.entered[Phase.FOLLOWING] < self._settings.takeover / 2
            job = await (self._slurm.state_of(recovery.record) if is_early else self._look(recovery))
            if (outcome := follower.see(job, now(), now() - asked)) is Outcome.DONE:
                break
            if outcome is Outcome.TIMEOUT:
                listed = await self._slurm.reservations()
                if checks.outcome_of(recovery, job) is JobOutcome.REQUEUED and recovery.fence not in listed:
                    break  # the leader is done
                if recovery.fence not in listed and recovery.kills_working_job and await self._still_works(recovery):
                    return Result(Outcome.OVER_BUDGET)  # the leader has spared it
                if recovery.save.is_optional or await self._wins_takeover(recovery, listed):
                    return Result(outcome)
        job = await self._look(recovery) if action.story.suspect_since else None
        if job and (entry := checks.with_suspicion(job, action.story)):
            await self._context.write_history(job, entry)
        return Result(Outcome.DONE)

    async def _wins_takeover(self, recovery: Recovery, listed: dict[str, Reservation]) -> bool:
        """One follower at a time. If it dies too, its lease ends."""
        if held := listed.get(recovery.takeover_lock):
            return held.node_list == recovery.node
        return await self._slurm.reserve(recovery.takeover_lock, (recovery.node,), FENCE_MINUTES)

    async def notifying(self, action: RecoveryAction) -> Result:
        recovery, save = action.recovery, action.recovery.save
        if not action.repeated:  # it may have been told already
            await self._require(recovery)
        job, steps = await self._look_with_steps(recovery)
        if job is None or checks.outcome_of(recovery, job) is not JobOutcome.RUNNING:
            return Result(Outcome.GONE, "it has ended already.")
        await self._context.write_history(job, action.story)
        if save.signal is None:
            return Result(Outcome.DONE, f"Set job {job.whole}'s stop notice.", steps=steps)
        if save.to_batch_shell or steps:
            receipt = self._context.receipt(f"signal-{recovery.key}")
            await self._slurm.signal(job, save.signal, save.to_batch_shell, receipt)
        elif not signal_handlers(await self._slurm.local_pids(job, recovery.node), job.uid, save.signal):
            return Result(Outcome.GONE, f"none of its running processes on this node handles SIG{save.signal}.")
        return Result(Outcome.DONE, f"Sent SIG{save.signal} to job {job.whole}.", steps=steps)

    async def grace(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        told = set(recovery.saving_steps)

        def is_acknowledged() -> bool:
            return self._context.state().recoveries.get(recovery.key, recovery).acknowledged

        async for _ in self._keep_fence(recovery, recovery.save.grace, is_acknowledged, shortest=0.25, longest=2.0):
            if outcome := checks.saved(self._context.state(), recovery, await self._look(recovery)):
                return Result(outcome)
            if told and told.isdisjoint(await self._slurm.steps(recovery.record)):
                return Result(Outcome.GONE)
        return Result(Outcome.TIMEOUT)

    async def requeueing(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        if not (recovery.told_to_stop or action.repeated):  # a job that we may have stopped comes back in any mode
            await self._require(recovery)
        job: JobRecord | None = recovery.record
        is_stale = action.repeated or now() - min(recovery.entered.values()) > _FRESH_SECONDS
        if is_stale or recovery.dead_nodes or not recovery.record.running:
            job = await self._look(recovery)
        if job is None or checks.outcome_of(recovery, job) is not JobOutcome.RUNNING:
            return await self._requeue_now(recovery, job)
        if not job.requeueable:
            return Result(Outcome.FAILED, "its owner has switched requeueing off.")
        # Once requeued, its steps cannot be signalled, and one that ignores SIGTERM would take KillWait.
        if recovery.dead_nodes:
            with _unless_refused():
                await dead_nodes.challenge(self._context, recovery)
            with contextlib.suppress(SlurmError, asyncio.TimeoutError):  # scancel waits for the dead node
                await asyncio.wait_for(self._kill_steps(job), _KILLING_SECONDS)
        else:
            await self._kill_steps(job)
        for _ in range(2):  # a controller that crashes before the look forgets it
            await self._slurm.requeue(job, only_if_running=True)
            if checks.outcome_of(recovery, later := await self._slurm.state_of(job)) is not JobOutcome.RUNNING:
                break
        result = await self._requeue_now(recovery, later)
        return Result(Outcome.DONE) if result.outcome is Outcome.ALREADY else result

    async def _kill_steps(self, job: JobRecord) -> None:
        await self._slurm.kill_steps(await self._slurm.steps(job))

    async def setting_down(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        with _unless_refused():  # by which the job's other nodes know to end its step daemons
            await self._slurm.reserve(dead_node_mark(recovery.record.run), (recovery.node,), FENCE_MINUTES)
        return await dead_nodes.set_down(self._context, recovery)

    async def awaiting_down(self, action: RecoveryAction) -> Result:
        """Until Slurm's own timeout, unless what stood in the way ends sooner."""
        async for _ in self._keep_fence(action.recovery, self._settings.flush_timeout, shortest=2.0, first=2.0):
            with contextlib.suppress(WithheldError), _unless_refused():
                if (result := await dead_nodes.set_down(self._context, action.recovery)).outcome in (
                    Outcome.DONE,
                    Outcome.ALREADY,
                ):
                    return result
        return Result(Outcome.TIMEOUT)

    async def _requeue_now(self, recovery: Recovery, job: JobRecord | None) -> Result:
        """A job that may have been cancelled must end first. Its dependents would start then, so they are put off."""
        if (result := await self._requeue_ended(recovery, job)).outcome is not Outcome.UNCLEAR:
            return result
        dependents = (await self._slurm.dependents(recovery.record))[:_MAX_DEPENDENTS]
        for each in dependents:
            with _unless_refused():
                await self._slurm.put_off(each, self._settings.flush_timeout + 2 * in_place.KILL_SECONDS)
        return replace(result, dependents=tuple(dependents))

    async def _requeue_ended(self, recovery: Recovery, job: JobRecord | None) -> Result:
        match checks.outcome_of(recovery, job):
            case JobOutcome.FAILED if job:
                await self._slurm.requeue(job, only_if_running=False)
                return Result(Outcome.DONE)
            case JobOutcome.REQUEUED:
                return Result(Outcome.ALREADY)
            case JobOutcome.UNCLEAR:
                return Result(Outcome.UNCLEAR)
            case JobOutcome.RUNNING:
                return Result(Outcome.FAILED, "Slurm accepted the request, but the job is still running.")
        return Result(Outcome.GONE)

    async def settling(self, action: RecoveryAction) -> Result:
        recovery, result = action.recovery, Result(Outcome.TIMEOUT, "it is stuck in COMPLETING.")
        async for job in self._watch_its_end(recovery, self._settings.flush_timeout + in_place.KILL_SECONDS):
            if checks.outcome_of(recovery, job) is not JobOutcome.UNCLEAR:
                result = await self._requeue_ended(recovery, job)
                break
        for each in recovery.dependents:
            with _unless_refused():
                await self._slurm.reinstate(each)
        return result

    async def flushing(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        await asyncio.sleep(checks.earliest_release(recovery) - _ASKING_SECONDS - now())
        async for job in self._watch_its_end(recovery, self._settings.flush_timeout + in_place.KILL_SECONDS):
            if outcome := checks.flushed(self._context.state(), recovery, job, now()):
                return Result(outcome)
        return Result(Outcome.TIMEOUT, "it is stuck in COMPLETING.")

    async def _watch_its_end(self, recovery: Recovery, seconds: float) -> AsyncIterator[JobRecord | None]:
        """It cannot end before its epilog here, which is news."""

        def is_here() -> bool:
            return recovery.record.id in self._context.state().jobs

        async for _ in self._keep_fence(recovery, seconds, is_here, longest=2.0, first=_FRESH_SECONDS * is_here()):
            yield await self._slurm.state_of(recovery.record)

    async def expediting(self, action: RecoveryAction) -> Result:
        """SPARE once only our epilog is left of the run, and the job can start without this node."""
        recovery = action.recovery
        if await self._slurm.release() < _EXPEDITES:
            return Result(Outcome.BLOCKED)
        # Or it would start before its output is safe, and whatever its limit on restarts.
        await self._slurm.defer(recovery.record)
        if not checks.may_expedite(recovery):
            return Result(Outcome.BLOCKED)
        async for _ in self._keep_fence(recovery, _EXPEDITE_SECONDS, shortest=0.05, longest=0.1):
            if (job := await self._slurm.state_of(recovery.record)) is None or not job.completing:
                break
            if job.node_count == 1 and job.id not in self._context.state().jobs:
                is_drained = self._context.state().recoveries.get(recovery.key, recovery).drained_at is not None
                return await self.placing(action) if is_drained else Result(Outcome.BLOCKED)
        return Result(Outcome.BLOCKED)

    async def unsticking(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        # This node may hold the only copy of its shards.
        await self._context.host.flush(recovery.record.id, recovery.suspect_since)
        why = f"{REASON_PREFIX} {recovery.cause.label} on {recovery.place}; job {recovery.record.whole} does not end"
        result = await self._drains.set_down(recovery.record.id, why)
        if result.outcome is not Outcome.DONE:  # its other nodes would stand idle for as long as it hangs
            await self._lift_fence(recovery)
        return result

    async def keeping_output(self, action: RecoveryAction) -> Result:
        record = action.recovery.record
        files, notice = await self._slurm.output_files(record), notice_of(action.story, record.whole)
        await self._context.host.handle_output("keep", files, record.restarts + 1, notice)
        return Result(Outcome.DONE)

    async def holding_job(self, action: RecoveryAction) -> Result:
        job = await self._look(action.recovery)
        if checks.is_forgotten(action.recovery, job):
            return Result(Outcome.FORGOTTEN)
        if job is None or not job.queued:
            return Result(Outcome.FAILED, "it is running again.") if job and job.running else Result(Outcome.GONE)
        if (excluded := checks.exclusions(action.recovery)) != list(action.recovery.allocation.excluded):
            await self._slurm.set_excluded(action.recovery.record, excluded)
        if job.priority > 0:  # 0 is someone's hold, which its owner may not be meant to lift
            await self._slurm.hold(job)
        return Result(Outcome.DONE)

    async def placing(self, action: RecoveryAction) -> Result:
        """A job that was submitted to several partitions shows them all only now that it is pending."""
        recovery = action.recovery
        if (result := await self._find_room(recovery, recovery.record)).outcome is Outcome.SPARE:
            return result
        job = await self._slurm.state_of(recovery.record)
        return await self._find_room(recovery, job) if job and job.partition != recovery.record.partition else result

    async def _find_room(self, recovery: Recovery, job: JobRecord) -> Result:
        listed, allocation = await self._context.gate.reservations(age=_SCHEDULER_SECONDS), recovery.allocation
        if not allocation.demands.nodes:  # it was found as it ended, or by a daemon that did not note them
            asked = await self._slurm.allocation(recovery.record, allocation.nodes, allocation.gpus)
            allocation = replace(allocation, demands=asked.demands)
        room = Room(self._slurm, job, allocation, listed, recovery.fence)
        excluded = [*checks.exclusions(recovery), *recovery.placement.bad_nodes]
        if await room.nodes_after_requeue([*excluded, recovery.node]):
            return Result(Outcome.SPARE)
        is_back = not repair.is_under_repair(self._context.state())
        return Result(Outcome.OWN_NODES if is_back and await room.nodes_after_requeue(excluded) else Outcome.NO_ROOM)

    async def awaiting_repair(self, action: RecoveryAction) -> Result:
        def is_out() -> bool:
            return repair.is_under_repair(self._context.state())

        recovery = action.recovery
        async for _ in self._keep_fence(recovery, self._settings.hold_limit, is_out, shortest=1.0, first=1.0):
            if (job := await self._slurm.state_of(recovery.record)) is None or not job.pending:
                return Result(Outcome.GONE)
            try:
                if (result := await self._find_room(recovery, job)).outcome is not Outcome.NO_ROOM:
                    return result
            except SlurmError as error:  # a site may refuse the question
                if isinstance(error, SlurmUnavailableError) or not is_out():
                    raise
        return Result(Outcome.TIMEOUT)

    async def releasing(self, action: RecoveryAction) -> Result:
        recovery = action.recovery
        nudges = self._context.config.slurm.nudge and recovery.placement.exclude_node
        async with self._slurm.nudge(recovery.record.partition) if nudges else contextlib.nullcontext():
            await asyncio.sleep(checks.may_start_at(recovery) - now())
            job = await self._look(recovery)
            if checks.is_forgotten(recovery, job):
                return Result(Outcome.FORGOTTEN)
            if job and checks.has_moved_on(recovery, job):
                return Result(Outcome.ALREADY)
            if job is None or not (job.queued or job.running or (recovery.is_expedited and job.completing)):
                return Result(Outcome.GONE)
            if not job.running:
                excluded = [*checks.exclusions(recovery), *action.story.exclusions]
                await self._slurm.make_eligible(
                    replace(job, target=recovery.record.target),
                    excluded if excluded != list(recovery.allocation.excluded) else None,
                    boost=recovery.placement.boosted and job.priority > 0,  # 0 is someone's hold
                    admin_comment=with_entry(job.admin_comment, action.story),
                )
            await self._lift_fence(recovery)
        return Result(Outcome.DONE)

    async def starting(self, action: RecoveryAction) -> Result:
        recovery, excludes = action.recovery, action.recovery.placement.exclude_node
        deadline = recovery.entered[Phase.STARTING] + self._settings.start_timeout

        def is_well() -> bool:
            return not self._context.state().open_repairs()

        def may_lift() -> bool:
            return excludes and is_well() and now() - recovery.entered[Phase.STARTING] > _SCHEDULER_SECONDS

        async for _ in looks(deadline, self._context.changed, may_lift, shortest=1.0, longest=10.0, first=1.0):
            job = await self._slurm.state_of(recovery.record)
            if outcome := checks.started(recovery, job):
                return Result(outcome, job.node_list if job else "")
            if may_lift() and job and job.queued:  # the spare has gone to another job
                await self._lift_exclusion(recovery)
                excludes = False
        return Result(Outcome.TIMEOUT)

    async def finishing(self, action: RecoveryAction) -> Result:
        recovery, story = action.recovery, action.story
        await self._lift_fence(recovery)
        if not checks.has_led(recovery):
            await self._require(recovery)
        if (job := await self._look(recovery)) is None or checks.is_anothers(recovery, job):
            return Result(Outcome.DONE if job else Outcome.GONE)
        is_news = entry_for(job.admin_comment, story.attempt) is None
        if checks.keeps_our_boost(recovery, job):
            await self._slurm.restore_priority(job, recovery.placement.nice)
            job = await self._look(recovery) or job
        await self._context.write_history(job, story)
        if is_news and checks.outcome_of(recovery, job) is JobOutcome.RUNNING:
            with contextlib.suppress(SlurmError):
                await self._slurm.tell(job, f"slurmrecover: {story.headline}: {story.cause}. {story.outcome}")
        elif story.failure and not recovery.has_requeued:
            files, last_words = await self._slurm.output_files(job), f"slurmrecover: {story.outcome}"
            await self._context.host.handle_output("settle", files, story.attempt + 1, last_words)
        return Result(Outcome.BUSY if await self._still_excludes(recovery, job) else Outcome.DONE)

    async def excluding_node(self, action: RecoveryAction) -> Result:
        async for _ in looks(math.inf, self._context.changed, self._is_exposed, shortest=2.0, longest=60.0):
            if not await self._still_excludes(action.recovery, await self._slurm.state_of(action.recovery.record)):
                break
        return Result(Outcome.DONE)

    async def _still_excludes(self, recovery: Recovery, job: JobRecord | None) -> bool:
        """Lifts the exclusion once the drain is enough to keep the job off a bad node."""
        if checks.excludes_us(recovery, job):
            if self._is_exposed():
                return True
            await self._lift_exclusion(recovery)
        return False

    def _is_exposed(self) -> bool:
        state = self._context.state()
        return repair.is_unguarded(state) or any(each.phase is RepairPhase.DRAINING for each in state.open_repairs())

    async def _lift_exclusion(self, recovery: Recovery) -> None:
        ours = {recovery.node, *recovery.placement.bad_nodes}
        if not ours.isdisjoint(excluded := await self._slurm.excluded(recovery.record)):
            await self._slurm.set_excluded(recovery.record, [node for node in excluded if node not in ours])

    async def _require(self, recovery: Recovery) -> None:
        await self._context.gate.require("requeue", recovery.record.partition.split(","), recovery.cause.is_asked)

    async def _look(self, recovery: Recovery) -> JobRecord | None:
        return await self._slurm.job(recovery.record.whole)

    async def _look_with_steps(self, recovery: Recovery) -> tuple[JobRecord | None, tuple[str, ...]]:
        return await asyncio.gather(self._look(recovery), self._slurm.steps(recovery.record))

    async def _keep_fence(
        self, recovery: Recovery, seconds: float, watch: Callable[[], object] = lambda: None, **pace: float
    ) -> AsyncIterator[None]:
        """Yields at each look, for as long as this phase may last."""
        renewed = recovery.entered.get(Phase.FENCING, 0.0)
        async for _ in looks(recovery.entered[recovery.phase] + seconds, self._context.changed, watch, **pace):
            if recovery.fenced and now() - renewed > _RENEW_SECONDS:
                await self._slurm.extend_reservation(recovery.fence, FENCE_MINUTES)
                renewed = now()
            yield

    async def _lift_fence(self, recovery: Recovery) -> None:
        if Phase.SETTING_DOWN in recovery.entered and Phase.STARTING not in recovery.entered:
            await self._slurm.delete_reservation(dead_node_mark(recovery.record.run))
        if recovery.fenced and Phase.STARTING not in recovery.entered:
            if Phase.FOLLOWING in recovery.entered:
                await self._slurm.delete_reservation(recovery.takeover_lock)
            await self._slurm.delete_reservation(recovery.fence)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """A refusal for another job or a node must not cost this job its restart."""
    try:
        yield
    except SlurmUnavailableError:
        raise
    except SlurmError as error:
        _log.warning("Slurm refused an update of the job", cause=str(error))
