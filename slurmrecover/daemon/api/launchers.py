"""Answers the agents of `slurmrecover run`: each says what its launcher does here, and waits for the node's status."""

import asyncio
import zlib

import msgspec

from slurmrecover.core.model.events import JobFlushed, LauncherSeen
from slurmrecover.core.model.launch import OTHER_LAUNCHER, LauncherState, NodeStatus
from slurmrecover.core.model.state import Job
from slurmrecover.core.recovery import in_place
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.keepers import Keepers
from slurmrecover.daemon.sources.combined import Sources
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire

_MAX_WAIT = 20.0


class _OtherLauncherError(SlurmRecoverError):
    code = OTHER_LAUNCHER


class Launchers:
    def __init__(self, executor: Executor, sources: Sources, keepers: Keepers) -> None:
        self._executor, self._sources, self._keepers = executor, sources, keepers
        self._waiting: dict[int, wire.Attend] = {}  # by job
        self._flushes: dict[int, asyncio.Task[None]] = {}

    async def attend(self, job: Job, request: wire.Attend) -> NodeStatus:
        if self._waiting.get(job.id, request).launcher != request.launcher:
            raise _OtherLauncherError("Another slurmrecover run is active in this job; run them one after the other.")
        self._sources.catch_up()
        self._take_in(job, request)
        self._waiting[job.id], changed = request, self._executor.changed
        changed.notify()  # ends the wait that this one replaces
        try:
            await changed.wait_while(
                lambda: self._status(job.id).digest == request.known and self._waiting.get(job.id) is request, _MAX_WAIT
            )
            return self._status(job.id)
        finally:
            if self._waiting.get(job.id) is request:
                del self._waiting[job.id]

    def _take_in(self, job: Job, request: wire.Attend) -> None:
        job = self._executor.state.jobs.get(job.id, job)
        said = (request.launch, request.launcher_state, request.awaits_flush, request.has_spare)
        if said != (job.launch, job.launcher_state, job.awaits_flush, job.has_spare):
            self._executor.dispatch(LauncherSeen(job.id, *said))
        is_idle = self._executor.state.jobs.get(job.id, job).is_idle  # also where a launch has been refused
        if is_idle and job.launcher_state not in (None, LauncherState.IDLE) and job.has_keeper:
            self._flushes[job.id] = asyncio.create_task(self._flush(job))

    async def _flush(self, job: Job) -> None:
        flushed = await self._keepers.evacuate(job.id, job.suspect_since)
        if self._flushes.get(job.id) is asyncio.current_task():
            del self._flushes[job.id]
            self._executor.dispatch(JobFlushed(job.id, flushed.step, flushed.problem))

    def _status(self, job_id: int) -> NodeStatus:
        state = self._executor.state
        if (job := state.jobs.get(job_id)) is None:
            raise SlurmRecoverError(f"Job {job_id} has ended on this node.")
        status = in_place.node_status(state, job, job.id in self._flushes)
        status.digest = zlib.crc32(msgspec.json.encode(status))
        return status
