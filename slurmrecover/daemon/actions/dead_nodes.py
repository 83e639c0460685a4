"""Finds a job's dead nodes, and sets them down, so that the job does not wait for SlurmdTimeout."""

import asyncio
import contextlib
import random
from collections.abc import Sequence

from msgspec.structs import replace

from slurmrecover.core.model.actions import LocalJob, Outcome, ProbeNodes, RequeueLostRun, Result
from slurmrecover.core.model.job_history import lost_batch_hosts, some
from slurmrecover.core.model.slurm import (
    DOWN_BY_SLURM,
    NOT_RESPONDING,
    JobOutcome,
    JobRecord,
    Slurmd,
    dead_node_mark,
    fence_name,
    is_dead_node_mark,
    job_outcome,
)
from slurmrecover.core.model.state import Recovery
from slurmrecover.core.model.suspicion import Sign, lookouts
from slurmrecover.daemon.context import Context
from slurmrecover.daemon.local_jobs import LocalJobs
from slurmrecover.daemon.waiting import looks, now
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.slurm.hostlist import compress, expand
from slurmrecover.slurm.task_exits import UNREACHED_STATUS, unreached_node

_NOTICED_BY_ALL = (Sign.RANK_DIED, Sign.RUN_ENDED, Sign.FAILED, Sign.LAUNCHER_SILENT)
_OTHER_CAUSE_SECONDS = 1.0  # in which a job is ended whose rank has died of a fault, or of a cancel
_TIDYING_SECONDS = 1.0  # that a step daemon gets after its last process, for its own clean-up
_STEP_DAEMON_SECONDS = 120.0
_SECONDS_A_NODE = 0.002  # so that all of a job's nodes together ask at most 500 times a second
_REGISTRATION_SECONDS = 15.0  # after the daemon's start, in which Slurm and the job's other nodes can act first
_RETURN_SECONDS, _KNOCK_SECONDS = 900.0, 10.0
_ANSWER_SECONDS = 4.0  # that a node gets to answer the controller's request to end the job


async def probe_nodes(context: Context, local_jobs: LocalJobs, probe: ProbeNodes) -> Result:
    sign, named = probe.suspicion.sign, probe.suspicion.nodes
    at_prolog = expand(job.node_list) if (job := context.state().jobs.get(probe.job)) else []
    if sign in _NOTICED_BY_ALL and not await _is_our_turn(context, probe, at_prolog):
        return Result(Outcome.SKIPPED)
    found, outcome = await _look(context, local_jobs, probe)
    dead, returned, unreached = list[str](), "", ""
    if found and outcome is JobOutcome.REQUEUED and sign in (Sign.RANK_DIED, Sign.RUN_ENDED):
        dead = await _dead_among(context, at_prolog, [], at_prolog)
    elif found and outcome in (JobOutcome.RUNNING, JobOutcome.FAILED) and sign is not Sign.RUN_ENDED:
        dead = await _dead_among(context, named, expand(found.record.node_list), at_prolog)
        if sign in (Sign.RANK_DIED, Sign.STEP_KILLED) and not dead:
            returned = await _returned_batch_host(context, found)
        elif sign is Sign.FAILED and not dead and at_prolog[:1] == [context.node]:  # no fence will keep out a second
            unreached = await _unreached_node(context, found.record, at_prolog)
        if dead or returned or unreached:
            found, outcome = await _look(context, local_jobs, probe)
    else:
        found = None
    if found is None or outcome in (JobOutcome.ENDED, JobOutcome.UNCLEAR):
        return Result(Outcome.GONE)
    result = Result(Outcome.DONE, local_jobs=(found,), dead_nodes=tuple(dead), returned_host=returned)
    return replace(result, unreached_node=unreached, has_batch_host=bool(dead) and dead[:1] == (at_prolog or dead)[:1])


async def _is_our_turn(context: Context, probe: ProbeNodes, nodes: list[str]) -> bool:
    """Waits for it. A job that is ending has no time for more than two lookouts."""

    def is_undisturbed() -> bool:
        return (job := context.state().jobs.get(probe.job)) is not None and not (job.hit or job.ending)

    turns = lookouts([each for each in nodes if each not in probe.suspicion.nodes])
    if len(nodes) < 2 or context.node not in turns:
        return False
    if probe.suspicion.sign is Sign.FAILED:  # most have another cause, whose daemon puts a fence up meanwhile
        await asyncio.sleep(context.config.jobs.epilog_grace)
    seconds = turns[context.node] + _OTHER_CAUSE_SECONDS * (probe.suspicion.sign is Sign.RANK_DIED)
    await context.changed.wait_while(is_undisturbed, seconds)
    job = context.state().jobs.get(probe.job)
    return job is not None and not job.hit and (not job.ending or context.node in list(turns)[:2])


async def _look(context: Context, local_jobs: LocalJobs, probe: ProbeNodes) -> tuple[LocalJob | None, JobOutcome]:
    """At the run that is on this node. None if it is over, or another node's daemon has fenced it."""
    if (job := context.state().jobs.get(probe.job)) is None:
        return None, JobOutcome.ENDED
    if probe.suspicion.sign in _NOTICED_BY_ALL and fence_name(
        f"{job.id}-{job.attempt}"
    ) in await context.gate.reservations(0):
        return None, JobOutcome.REQUEUED
    if (found := next((it for it in await local_jobs.find(may_list=False) if it.record.id == job.id), None)) is None:
        return None, JobOutcome.ENDED
    record, attempt = found.record, found.record.restarts if job.attempt is None else job.attempt
    outcome = job_outcome(record, attempt, told_to_stop=False)
    # A script may exit with 0 before Slurm has heard that its step was killed.
    if outcome is JobOutcome.UNCLEAR and (record.step_failed or lost_batch_hosts(record.admin_comment)):
        outcome = JobOutcome.FAILED
    is_later_run = outcome is JobOutcome.REQUEUED and not record.completing
    return None if is_later_run else replace(found, record=replace(record, restarts=attempt)), outcome


async def _dead_among(context: Context, named: Sequence[str], own: list[str], at_prolog: list[str]) -> list[str]:
    """In the job's order. One that it no longer has counts if Slurm has given up on it, since it may just be off."""
    suspects, dead = set(named or own).intersection(own) - {context.node}, set[str]()
    if taken := set(named).intersection(at_prolog).difference(own, [context.node]):
        dead |= {it.node for it in await context.slurm.slurmds(taken) if it.is_down and it.reason in DOWN_BY_SLURM}
    if suspects:
        dead |= suspects.intersection(await context.slurm.unanswering([context.node, *suspects]))
    return [node for node in dict.fromkeys([*at_prolog, *own]) if node in dead]


async def _returned_batch_host(context: Context, job: LocalJob) -> str:
    """Each run numbers its steps from 0, and an srun that was only cut off kills its step by that number."""
    for node, lost_at in lost_batch_hosts(job.record.admin_comment).items():
        is_back = node not in job.allocation.nodes and not await context.slurm.unanswering([context.node, node])
        if is_back and (await context.slurm.slurmd_start(node) or 0.0) < lost_at:  # so it has not rebooted
            return node
    return ""


async def _unreached_node(context: Context, job: JobRecord, nodes: Sequence[str]) -> str:
    """It answers again, so only srun's status and message tell that it did not."""
    if (await context.slurm.limits_of(job))[1].status == UNREACHED_STATUS:
        with contextlib.suppress(SlurmRecoverError):
            node = unreached_node(await context.host.last_output(await context.slurm.output_files(job)))
            return node if node in nodes else ""
    return ""


async def find_lost_runs(context: Context) -> Result:
    """Each question lists more than the one before, and a whole cluster may boot at once."""
    slurm, node = context.slurm, context.node
    if not (await slurm.node(node)).is_allocated:
        return Result(Outcome.SKIPPED)
    await asyncio.sleep(_REGISTRATION_SECONDS)
    if any(not job.since for job in context.state().jobs.values()):  # older than the daemon, so there was no boot
        return Result(Outcome.SKIPPED)
    jobs = await slurm.jobs_on(node) if (await slurm.node(node)).is_allocated else []
    ours = [job for job in jobs if job.batch_host == node and (job.state, job.reason) == ("RUNNING", "None")]
    booted = (ours and await slurm.boot_time(node)) or 0.0
    lost = (RequeueLostRun(job.id, job.restarts, job.uid) for job in ours if (job.started_wall or booted) < booted)
    return Result(Outcome.DONE, lost_runs=tuple(lost))


async def requeue_lost_run(context: Context, lost: RequeueLostRun) -> Result:
    """Slurm does so itself when slurmd registers, unless its controller has started in the last ten seconds."""
    await asyncio.sleep(_REGISTRATION_SECONDS)
    slurm, due = context.slurm, (JobOutcome.RUNNING, *[JobOutcome.FAILED] * lost.was_requeued)

    async def look() -> JobRecord | None:
        job = await slurm.job(lost.job)
        return job if job and job.requeueable and job_outcome(job, lost.attempt, told_to_stop=False) in due else None

    if (job := await look()) is None:
        return Result(Outcome.GONE)
    if not lost.was_requeued:
        # A job that had Slurm boot the node is older than the boot, too.
        if job.batch_host != context.node or await slurm.local_pids(job, context.node):
            return Result(Outcome.GONE)
        await context.gate.require("requeue", job.partition.split(","))
        if fence_name(job.run) in await context.gate.reservations(0) or (job := await look()) is None:
            return Result(Outcome.FOREIGN)
    await slurm.requeue(job, only_if_running=job.running)
    return Result(Outcome.DONE, job.whole)


async def end_step_daemons(context: Context, job_id: int) -> Result:
    """A step's daemons report its end to srun and to each other, and try a dead node for one or two minutes.

    Until they end, no epilog runs here. Slurm is asked only while one is left that has no process.
    """
    slurm, host, ended, seen = context.slurm, context.host, list[str](), set[int]()
    async for _ in looks(now() + _STEP_DAEMON_SECONDS, shortest=_TIDYING_SECONDS, longest=2 * _TIDYING_SECONDS):
        if (job := context.state().jobs.get(job_id)) is None or job.ending:
            break
        childless = host.childless_step_daemons(job_id)
        waiting, seen = {pid: step for pid, step in childless.items() if pid in seen}, set(childless)
        if not waiting:
            continue
        await asyncio.sleep(random.uniform(0, 2 * len(expand(job.node_list)) * _SECONDS_A_NODE))
        if not any(map(is_dead_node_mark, listed := await context.gate.reservations())):
            continue
        if (record := await slurm.job(job_id)) is None or record.running:
            continue
        if dead_node_mark(replace(record, restarts=record.restarts - 1).run) not in listed:
            continue
        await context.gate.require("end_step_daemons")
        for pid, step in waiting.items():
            if not await slurm.local_pids(record, context.node, step) and host.kill_step_daemon(job_id, pid):
                ended.append(f"{job_id}.{step}")
    return Result(Outcome.DONE, steps=tuple(ended))


async def challenge(context: Context, recovery: Recovery) -> None:
    """Before the requeue, which has the controller call each node. One that answers loses the mark within moments."""
    if context.config.actions.drain and (nodes := set(recovery.dead_nodes) & set(expand(recovery.record.node_list))):
        await context.slurm.mark_not_responding(nodes)


async def set_down(context: Context, recovery: Recovery) -> Result:
    """One try. Only nodes that answer neither us nor the controller, and on which no other job runs."""
    slurm, waited = context.slurm, now() - recovery.requeued_at
    if not (nodes := [each.node for each in await _in_the_way(context, recovery)]):
        return Result(Outcome.ALREADY)
    await context.gate.require("drain")
    await asyncio.sleep(_ANSWER_SECONDS - waited)
    if any(each.running for each in await slurm.jobs_on(compress(nodes))):
        return Result(Outcome.BLOCKED, f"other jobs run on {some(nodes)}")
    is_fresh = recovery.cause.nodes == recovery.dead_nodes and waited < _ANSWER_SECONDS
    dead = nodes if is_fresh else await slurm.unanswering([context.node, *nodes])
    await context.gate.require("drain")
    found = await _in_the_way(context, recovery)
    for each in (chosen := [each for each in found if each.node in dead and not each.is_responding]):
        await slurm.set_down(each.node, each.reason or NOT_RESPONDING)
    if left := [each.node for each in found if each not in chosen]:
        return Result(Outcome.BUSY, f"Slurm has not yet marked {some(left)} as not responding")
    return Result(Outcome.DONE, some([each.node for each in chosen])) if chosen else Result(Outcome.ALREADY)


async def await_return(context: Context, nodes: Sequence[str]) -> Result:
    """Slurm would call one that was only cut off within half an hour. One that has rebooted registers by itself."""
    slurm, called = context.slurm, list[str]()
    away = {each.node: each for each in await slurm.slurmds(nodes) if _is_given_up(each)}
    async for _ in looks(now() + _RETURN_SECONDS, shortest=_KNOCK_SECONDS, longest=_KNOCK_SECONDS):
        if not away:
            break
        back = await slurm.answering(list(away.values()))
        await asyncio.sleep(_KNOCK_SECONDS * bool(back))
        for node in back:
            await context.gate.require("drain")
            if all(map(_is_given_up, await slurm.slurmds([away.pop(node).node]))):
                await slurm.request_registration(node)
                called.append(node)
    return Result(Outcome.DONE, some(called)) if called else Result(Outcome.SKIPPED)


def _is_given_up(slurmd: Slurmd) -> bool:
    """A drained one would have its drain's reason."""
    return slurmd.is_down and not slurmd.is_responding and slurmd.reason == NOT_RESPONDING


async def _in_the_way(context: Context, recovery: Recovery) -> list[Slurmd]:
    found = await context.slurm.slurmds(recovery.dead_nodes)
    return [each for each in found if each.is_completing and not each.is_down]
