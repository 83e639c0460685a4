"""Leaving the allocation: whether a requeue would start at once, and asking for one."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from functools import partial

from slurmrecover.core.model.job_history import owners_exclusions
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.core.model.suspicion import Sign, Suspicion
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmError
from slurmrecover.slurm.hostlist import expand, numbers
from slurmrecover.slurm.room import Room
from slurmrecover.system import event_loop
from slurmrecover.system.text import say

_DAEMON_SECONDS = 60.0


class Fallback:
    """The launcher's questions to Slurm's controller, and to its host's daemon.

    They are about one run: a host that was only cut off comes back to a job that runs elsewhere.
    """

    def __init__(self, job: int, run: int, slurm: SlurmCommands) -> None:
        self._job, self._run, self._slurm = job, run, slurm

    async def tell_daemon(self, suspicion: Suspicion) -> bool:
        """Whether it requeues the job."""
        ask = partial(client.ask, wire.Suspect(self._job, suspicion), wire.AnomalyReply, _DAEMON_SECONDS)
        with contextlib.suppress(SlurmRecoverError):
            return (await event_loop.on_own_thread(ask)).is_requeued
        return False

    async def is_current(self) -> bool | None:
        """Whether this run still has its nodes. None if Slurm does not say."""
        with contextlib.suppress(SlurmError):
            return await self._own_run() is not None
        return None

    async def may_give_up(self, silent: Sequence[str], witness: str, has_spares: bool) -> bool:
        """Whether the job can go on without those nodes, and they do not answer for Slurm either."""
        with contextlib.suppress(SlurmError):
            return bool((has_spares or await self._requeueable()) and await self._slurm.unanswering([witness, *silent]))
        return False

    async def report_kill(self, ended: asyncio.Event) -> None:
        """The batch host of an earlier run may have come back, for which the daemon requeues the job."""
        if self._run and await self.tell_daemon(Suspicion(Sign.STEP_KILLED)):
            await _until(ended)

    async def would_start_at_once(self, bad_node: str) -> bool:
        with contextlib.suppress(SlurmError):
            if job := await self._requeueable():
                gpus = frozenset(map(int, numbers(os.environ.get("SLURM_JOB_GPUS", ""))))
                allocation = await self._slurm.allocation(job, tuple(expand(job.node_list)), gpus)
                room = Room(self._slurm, job, allocation, await self._slurm.reservations())
                return bool(await room.spare_for(bad_node, owners_exclusions(job, allocation)))
        return False

    async def record(self) -> JobRecord | None:
        """None if Slurm does not say."""
        with contextlib.suppress(SlurmError):
            return await self._slurm.job(self._job)
        return None

    async def still_has(self, nodes: Sequence[str]) -> bool | None:
        """None if Slurm does not say."""
        job = await self.record()
        return set(nodes) <= set(expand(job.node_list)) if job else None

    async def has_whole_allocation(self, nodes: Sequence[str]) -> bool | None:
        """Slurm also starts a job on a node whose death it has not noticed yet. None if it does not say."""
        with contextlib.suppress(SlurmError):
            return await self.still_has(nodes) and not await self._slurm.unanswering(nodes)
        return None

    async def requeue(self, by_a_daemon: bool, why: str, ended: asyncio.Event) -> None:
        """Waits for the job's end, so that its script does not go on as if the step were over."""
        if (job := await self._own_run()) is None:
            return
        if not (job.batch and job.requeueable):
            say("this job cannot be requeued: it was not submitted with sbatch --requeue.")
            return
        say(f"job {job.whole} is requeued instead.")
        # Only a daemon can lift Slurm's hold of two minutes, and free the job from a dead node.
        if by_a_daemon or await self.tell_daemon(Suspicion(Sign.LAUNCHER_LEAVES, text=why)):
            await _until(ended)
        if not ended.is_set() and (job := await self._requeueable()):
            await self._slurm.requeue(job, only_if_running=True)
            await _until(ended)

    async def requeue_or_cancel(self, why: str) -> None:
        if job := await self._requeueable():
            await self._slurm.requeue(job, only_if_running=True)
        elif job := await self._own_run():
            with contextlib.suppress(SlurmError):
                await self._slurm.set_comment(job, f"{job.comment} slurmrecover: cancelled, as {why}".strip())
            await self._slurm.cancel(job)

    async def _own_run(self) -> JobRecord | None:
        job = await self._slurm.job(self._job)
        return job if job and job.running and job.restarts == self._run else None

    async def _requeueable(self) -> JobRecord | None:
        job = await self._own_run()
        return job if job and job.batch and job.requeueable else None


async def _until(ended: asyncio.Event) -> None:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(ended.wait(), _DAEMON_SECONDS)
