"""Answers the hooks, and the jobs themselves."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from msgspec.structs import replace

from slurmrecover.config.schema import Mode
from slurmrecover.core.incidents.attribution import is_later_run
from slurmrecover.core.model.actions import LocalJob
from slurmrecover.core.model.events import (
    FirstStepMade,
    JobEnded,
    JobPolled,
    JobReported,
    JobSeen,
    StepReached,
    StepReported,
)
from slurmrecover.core.model.launch import LauncherState
from slurmrecover.core.model.state import Job
from slurmrecover.core.queries import (
    asked_to_stand_still,
    asked_to_stop,
    holds_epilog,
    holds_epilog_after_flush,
    holds_prolog,
)
from slurmrecover.core.recovery import migration, reruns
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.keepers import Keepers
from slurmrecover.daemon.sources.combined import Sources
from slurmrecover.daemon.step_counters import StepCounters
from slurmrecover.daemon.waiting import looks, now
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.processes import jobs_with_steps
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.errors import SlurmError, SlurmUnavailableError

_DECISION_SECONDS = 60.0
_SECONDS_BETWEEN_SWEEPS = 20.0
_PROLOG_SECONDS = 8.0  # Slurm gives a batch job's launch BatchStartTimeout, which is 10 s by default
_SECONDS_BETWEEN_LOOKUPS = 1.0
_LONGEST_PAUSE = 120.0


class JobService:
    def __init__(self, executor: Executor, sources: Sources, keepers: Keepers) -> None:
        self._settings, self._executor, self._sources, self._keepers = executor.settings, executor, sources, keepers
        self._counters = StepCounters()
        self._lookup = asyncio.Lock()
        self._components: dict[str, int] = {}
        self._looked_up = -_SECONDS_BETWEEN_LOOKUPS

    @property
    def longest_epilog(self) -> float:
        jobs = self._settings.now.jobs
        return jobs.epilog_grace + _DECISION_SECONDS + jobs.flush_timeout

    async def prolog(self, request: wire.Prolog, hold: Callable[[wire.Hold], None]) -> None:
        """A job on a bad GPU waits here for its requeue. A prolog that failed would have it held."""
        executor = self._executor
        self._sources.catch_up()
        given = (gpu for gpu in executor.state.gpus if not gpu.indexes().isdisjoint(request.gpus))
        known_bad = tuple(filter(None, map(self._sources.gpus.still_bad, given)))
        job = JobSeen(request.job, request.uid, request.gpus, request.attempt, starting=True, options=request.options)
        executor.dispatch(replace(job, is_first_node=request.first, node_list=request.node_list, known_bad=known_bad))
        if holds_prolog(executor.state, request.job):
            hold(wire.Hold(_PROLOG_SECONDS))
            await executor.changed.wait_while(lambda: holds_prolog(executor.state, request.job), _PROLOG_SECONDS)

    async def epilog(self, request: wire.Epilog) -> None:
        """The barrier: the node stays with the job until its restart is decided and its snapshots are durable."""
        executor, began = self._executor, now()
        self._sources.catch_up()
        job = JobSeen(request.job, request.uid, request.gpus, ending=True, failed=request.failed)
        executor.dispatch(
            replace(job, is_first_node=request.first, node_list=request.node_list, options=request.options)
        )
        # The fault may be on another node, whose daemon needs a moment to put the fence up.
        fence_due = began + self._settings.now.jobs.epilog_grace if request.failed and request.nodes > 1 else began
        deadline = fence_due + _DECISION_SECONDS
        while True:
            self._sources.catch_up()
            fenced = any(recovery.fenced for recovery in executor.state.recoveries_of(request.job))
            until = deadline if holds_epilog(executor.state, request.job) else began if fenced else fence_due
            if (remaining := until - now()) <= 0:
                break
            await executor.changed.wait(remaining)
        await self._end(request.job)
        seconds = began + self.longest_epilog - now()
        await executor.changed.wait_while(lambda: holds_epilog_after_flush(executor.state, request.job), seconds)

    async def _end(self, job_id: int) -> None:
        job = self._executor.state.jobs.get(job_id)
        flushed = await self._keepers.finish(job_id, job.suspect_since if job else None)
        self._read_counter(job_id)
        self._executor.dispatch(JobEnded(job_id, flushed.step, flushed.problem))

    def _read_counter(self, job_id: int) -> None:
        if (step := self._counters.take(job_id)) is not None:
            self._executor.dispatch(StepReached(job_id, step))

    async def catch_up_with_jobs(self, runs_jobs: bool) -> None:
        """Those whose prolog or epilog ran while no daemon did."""
        async for _ in looks(math.inf, shortest=5.0, longest=_LONGEST_PAUSE):
            if not (known := dict(self._executor.state.jobs)) and not runs_jobs:
                return
            try:
                found = await self._executor.local_jobs.find(may_list=False)  # all nodes' daemons may start at once
            except SlurmUnavailableError:
                continue
            except SlurmError:
                return
            present = {each.record.id: each.record for each in found}
            for job in known.values():
                ended = job.id not in present or is_later_run(present[job.id], job)
                here = self._executor.state.jobs.get(job.id)
                # Unless a hook has told of it meanwhile.
                if ended and here and (here.prolog_at, here.ending) == (job.prolog_at, job.ending):
                    await self._end(job.id)
            self._learn(found)
            return

    async def end_forgotten_jobs(self) -> None:
        """No epilog ends the keeper of a job whose start a crashed controller forgot.

        Slurm is asked only about a job that has no step here, and ever more seldom.
        """
        absences: dict[int, int] = {}
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_SWEEPS)
            kept = {job.id for job in self._executor.state.jobs.values() if job.has_keeper and not job.ending}
            absences = {job: absences.get(job, 0) + 1 for job in kept and kept - jobs_with_steps()}
            if any(count.bit_count() == 1 for count in absences.values()):
                await self.catch_up_with_jobs(runs_jobs=True)
            await self._find_returned_jobs()

    async def _find_returned_jobs(self) -> None:
        """Slurm can skip the prolog of a job that is back soon after a requeue. Its time limit must be watched."""
        ended = self._executor.local_jobs.requests.lately_ended(self._executor.state.jobs)
        for job_id in sorted(ended and ended & jobs_with_steps()):
            with contextlib.suppress(SlurmError):
                await self._look_up(job_id)

    async def keeper(self, request: wire.AskKeeper, owner: int | None, groups: tuple[int, ...]) -> wire.KeeperAddress:
        job = await self.job(request.job, owner)
        if job.ending:  # a keeper that started now would outlive it
            raise SlurmRecoverError(f"Job {job.id} is ending.")
        if not job.has_keeper:
            self._executor.dispatch(JobPolled(job.id, None))
        name = await self._keepers.ensure(job.id, job.uid, groups)
        if job.launch and job.suspect_since is None:
            await self._keepers.clear_poison(job.id)
        self._sources.catch_up()
        job = self._executor.state.jobs.get(job.id, job)
        if job.suspect_since is not None:  # before the caller can recall a tainted slot
            await self._keepers.poison(job.id, job.suspect_since)
        margin = self._settings.now.jobs.poison_margin
        return wire.KeeperAddress(name, margin, self._executor.gate.why_withheld("requeue"))

    async def poll(self, request: wire.Poll, owner: int | None) -> wire.PollReply:
        self._sources.catch_up()
        job = await self.job(request.job, owner)
        if request.poller and request.poller not in job.pollers:
            self._executor.dispatch(JobPolled(job.id, request.poller))
        state = self._executor.state
        return wire.PollReply(
            notice=self._notice(job),
            poisoned=job.suspect_since is not None,
            awaits_flush=job.awaits_flush,
            caution=migration.caution(state, job) if self._executor.gate.mode is Mode.ACT else 1,
            stand_still=asked_to_stand_still(state, job.id),
            is_retried=job.retries > 0,
        )

    def _notice(self, job: Job) -> wire.Notice | None:
        if recovery := asked_to_stop(self._executor.state, job.id):
            cause, suspect = recovery.cause, recovery.suspect_since
            place = "" if recovery.continuation else f" on {recovery.place} of {recovery.node}"
            return wire.Notice(
                reason=f"{cause.label}{place}: {cause.diagnosis.explanation}",
                deadline=cause.wall_time(recovery.deadline),
                suspect_since=None if suspect is None else cause.wall_time(suspect),
            )
        if job.launcher_state is LauncherState.SAVING:
            deadline = time.time() + self._settings.now.jobs.default_grace
            return wire.Notice("a fault on another of the job's nodes", deadline, None)
        return None

    async def report(self, request: wire.Report, owner: int | None) -> None:
        job = await self.job(request.job, owner)
        said = (request.acknowledged, request.resumed_step, request.in_place, request.stands_still)
        self._executor.dispatch(JobReported(job.id, *said))

    async def first_step(self, request: wire.FirstStep, owner: int | None, pid: int) -> None:
        job = await self.job(request.job, owner)
        if request.counter is not None:
            self._counters.hold(job.id, pid, request.counter)
        if request.start:
            self._executor.dispatch(FirstStepMade(job.id, request.start, time.time()))

    def hear_of_step(self, job: Job, request: wire.Attend) -> None:
        if request.launch > job.launch:
            self._read_counter(job.id)
        if request.has_rank_0 != job.has_rank_0 or (request.failure and reruns.is_unrecorded(job, request.launch)):
            self._executor.dispatch(StepReported(job.id, request.launch, request.has_rank_0, request.failure))

    async def job(self, job_id: int, owner: int | None) -> Job:
        if self._here(job_id) is None:
            await self._look_up(job_id)
        job = self._here(job_id)
        if job is None or owner not in (None, job.uid):
            raise SlurmRecoverError(f"Job {job_id} is not a job of yours on this node.")
        return job

    def _here(self, job_id: int) -> Job | None:
        """The tasks of a heterogeneous job all have its leader's id."""
        jobs = self._executor.state.jobs
        return jobs.get(job_id) or jobs.get(self._components.get(str(job_id), 0))

    async def _look_up(self, wanted: int) -> None:
        """For a job whose prolog we missed. Any user can cause this, so it is rationed."""
        async with self._lookup:
            if self._here(wanted) or now() - self._looked_up < _SECONDS_BETWEEN_LOOKUPS:
                return
            self._looked_up = now()
            self._learn(await self._executor.local_jobs.find(wanted=wanted))

    def _learn(self, found: tuple[LocalJob, ...]) -> None:
        self._components = {each.record.whole: each.record.id for each in found}
        for local_job in found:
            record, gpus = local_job.record, local_job.allocation.gpus
            if record.running and gpus is not None:
                job = JobSeen(record.id, record.uid, gpus, record.restarts, options=record.comment)
                is_first_node = local_job.allocation.nodes[:1] == (self._executor.state.node,)
                self._executor.dispatch(replace(job, is_first_node=is_first_node, node_list=record.node_list))
