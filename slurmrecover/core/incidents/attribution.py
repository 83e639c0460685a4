"""Finds the jobs that a fault hits: by their allocation, never by the `pid=` of an Xid line."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.model.actions import Action, LocalJob, Note, Poison, Result, Survey, WatchRanks
from slurmrecover.core.model.faults import Fault, Restart, Scope
from slurmrecover.core.model.slurm import JobOutcome, JobRecord, job_outcome
from slurmrecover.core.model.state import Incident, Job, NodeState, Poller, RepairPhase, RestartReason
from slurmrecover.core.recovery import eligibility
from slurmrecover.core.recovery import machine as recovery
from slurmrecover.core.repair import escalation

_CLOCK_SLACK = 1.0  # Slurm gives start times in whole seconds
_FRESH_SECONDS = 10.0
_DYING_SECONDS = 120.0  # torchrun gives its workers 30 s, and NFS may show the output as much later
_LATE_SECONDS = 120.0
_SPARED_SECONDS = 3600.0  # ranks wait for a dead peer for 10 or 30 minutes, by default
_ONE_PROCESS = (Scope.PROCESS, Scope.MIG_INSTANCE)
_LOOKING = (RepairPhase.DRAINING, RepairPhase.SURVEYING)


def reach(state: NodeState, fault: Fault) -> frozenset[int] | None:
    """The GRES indexes in a fault's scope. None is the whole node, with the jobs that hold no GPU."""
    scope = fault.diagnosis.scope
    if scope is Scope.NVLINK_DOMAIN:
        linked = [gpu for gpu in state.gpus if fault.peers is None or gpu.pci in (*fault.peers, fault.gpu)]
        return frozenset(index for gpu in linked for index in gpu.indexes())
    if scope is Scope.NODE or fault.gpu is None:
        return None
    instance = None if scope is Scope.GPU else fault.instance
    return next((gpu.indexes(instance) for gpu in state.gpus if gpu.pci == fault.gpu), frozenset())


def reaches(state: NodeState, fault: Fault, gpus: frozenset[int]) -> bool:
    indexes = reach(state, fault)
    return indexes is None or not indexes.isdisjoint(gpus)


def widens(state: NodeState, incident: Incident, fault: Fault) -> bool:
    """Whether a further fault may hit a job that the incident's earlier ones did not."""
    if not fault.diagnosis.hits_jobs:
        return False
    new = reach(state, fault)
    sweeping = (reach(state, each) for each in incident.faults if _hits_all_in_reach(each))
    return not any(old is None or (new is not None and new <= old) for old in sweeping)


def _hits_all_in_reach(fault: Fault) -> bool:
    return fault.diagnosis.restart is Restart.ALL and fault.diagnosis.scope not in _ONE_PROCESS


def is_undecided(state: NodeState, gpus: frozenset[int]) -> bool:
    """Whether a survey that is due or under way may find a job with these GPUs."""
    return any(
        fault.diagnosis.restart is not Restart.NONE and reaches(state, fault, gpus)
        for incident in state.incidents.values()
        if incident.surveying or incident.phase in _LOOKING
        for fault in incident.faults
    )


def survey_again(incident: Incident) -> Iterator[Action]:
    if incident.phase not in _LOOKING:
        incident.surveying = True
        yield Survey(incident.id)


def ask_about_failures(state: NodeState) -> Iterator[Action]:
    """A job that fails soon after a fault in its reach is taken to have died of it."""
    failed = [job for job in state.jobs.values() if job.failed_at is not None and not job.hit]
    for incident in state.incidents.values() if failed else ():
        if not incident.surveying and any(_explains(state, incident, job) for job in failed):
            yield from survey_again(incident)


def _explains(state: NodeState, incident: Incident, job: Job) -> bool:
    return any(_may_have_killed(state, incident, it, job) and reaches(state, it, job.gpus) for it in incident.faults)


def on_stall(state: NodeState, job: Job, now: float) -> Iterator[Action]:
    """A job's report of a hang counts as its failure only where a fault explains it."""
    failed = replace(job, failed_at=now)
    if job.failed_at is None and any(_explains(state, each, failed) for each in state.incidents.values()):
        job.failed_at = now
        yield from ask_about_failures(state)


def ask_about_ranks(state: NodeState, incident: Incident, fault: Fault) -> Iterator[Action]:
    """A job that loses one rank to an Xid does not fail, but waits for it."""
    if fault.code is None or incident.gpu is None or fault.diagnosis.restart is not Restart.FAILED:
        return
    plain = (job for job in state.jobs.values() if not (job.hit or job.ending or job.launcher_state))
    unwatched = [job for job in plain if job.watched_until <= fault.at and reaches(state, fault, job.gpus)]
    for job in unwatched:
        job.watched_until = fault.at + _DYING_SECONDS
    yield from survey_again(incident) if unwatched and not incident.surveying else ()


def _may_have_killed(state: NodeState, incident: Incident, fault: Fault, job: Job | None) -> bool:
    if job is None or job.failed_at is None or fault.diagnosis.restart is Restart.NONE or job.since > fault.latest:
        return False
    if job.spared_from == incident.id and fault.diagnosis.hits_jobs:
        return incident.phase is not RepairPhase.CLOSED or job.failed_at - fault.latest <= _SPARED_SECONDS
    return abs(job.failed_at - fault.latest) <= state.policy.blame_window


def poison(state: NodeState, incident: Incident, fault: Fault) -> Iterator[Action]:
    since = fault.at - state.policy.poison_margin
    for job in state.jobs.values():
        if reaches(state, fault, job.gpus) and job.since <= fault.at and job.suspect_since is None and not job.is_idle:
            job.suspect_since = since
            for hit in state.recoveries_of(job.id):
                hit.suspect_since = since
            yield Poison(job.id, since)
            text = (
                f"Job {job.id} may have computed wrong values, so its snapshots since just before this fault will not "
                "be restored."
            )
            yield Note("job.poisoned", text, incident.id, job.id, job.uid)


def on_survey(state: NodeState, incident: Incident, local_jobs: tuple[LocalJob, ...], now: float) -> Iterator[Action]:
    """Slurm's list of the node's jobs is the truth: the hooks miss those that start while we are down."""
    found = any(job.hit and reaches(state, fault, job.gpus) for job in state.jobs.values() for fault in incident.faults)
    watches = {}
    for fault in incident.faults:
        if fault.diagnosis.restart is Restart.NONE:
            continue
        exposed = [
            each for each in local_jobs if reaches(state, fault, _gpus(state, each)) and _ran_at(state, fault, each)
        ]
        found |= bool(exposed)
        incident.shared |= len(exposed) > 1 and fault.diagnosis.scope in _ONE_PROCESS
        for local_job in exposed:
            if _is_victim(state, incident, fault, local_job, now):
                yield from _hit(state, incident, fault, local_job, now)
            elif fault.diagnosis.restart is Restart.MULTI_NODE and len(local_job.allocation.nodes) > 1:
                yield from _spare(state, incident, local_job)
            elif watch := _watch(state, incident, fault, local_job, now):
                watches[local_job.record.id] = watch
    yield from watches.values()
    yield from _move_those_in_the_way(state, incident, local_jobs, now)
    if not found and incident.phase is RepairPhase.SURVEYING:
        yield Note(
            "node.no-jobs", f"No job that was running at the fault is left on {incident.place}.", incident=incident.id
        )


def _watch(state: NodeState, incident: Incident, fault: Fault, local_job: LocalJob, now: float) -> WatchRanks | None:
    """An Xid may have killed one rank of a job that lives on. A launcher ends such a step itself."""
    record, until = local_job.record, fault.latest + _DYING_SECONDS
    if fault.code is None or incident.gpu is None or now >= until or not record.running:
        return None
    job = _tracked(state, local_job)
    is_wanted = not (job.hit or job.launcher_state or eligibility.refusal(state.policy, record))
    return WatchRanks(record, until) if is_wanted else None


def on_dead_rank(state: NodeState, job: Job, watch: WatchRanks, result: Result, now: float) -> Iterator[Action]:
    if job.failed_at is None and not job.hit and job.attempt in (None, watch.record.restarts):
        job.failed_at = now
        text = f"A task of job {watch.record.whole} has died, and the rest of step {result.steps[0]} waits for it."
        yield Note("job.rank-died", text, job=job.id, uid=job.uid)
        yield from ask_about_failures(state)


def ask_who_can_move(state: NodeState) -> Iterator[Action]:
    for incident in state.incidents.values():
        if incident.phase is RepairPhase.AWAITING_IDLE and not incident.surveying:
            unasked = [job for job in _movable(state, incident) if not job.in_the_way]
            for job in unasked:
                job.in_the_way = True
            yield from survey_again(incident) if unasked else ()


def _movable(state: NodeState, incident: Incident) -> list[Job]:
    """Jobs that keep a repair waiting, and have shown that they can save their state."""
    is_due = incident.phase is RepairPhase.AWAITING_IDLE and incident.rung in state.policy.rungs
    if not is_due or incident.can_wait or incident.is_early or not state.policy.moves_jobs:
        return []
    able = (job for job in state.jobs.values() if job.pollers - {Poller.LOOP})
    able = (job for job in able if not (job.hit or job.ending or job.is_idle))
    return [job for job in able if escalation.waits_for(state, incident, job.id, job.gpus)]


def _move_those_in_the_way(
    state: NodeState, incident: Incident, local_jobs: tuple[LocalJob, ...], now: float
) -> Iterator[Action]:
    for job in _movable(state, incident):
        for local_job in local_jobs:
            record = local_job.record
            if (
                record.running
                and _known(state, local_job) is job
                and not eligibility.refusal(state.policy, record, job)
            ):
                yield from recovery.begin(state, incident, incident.cause, local_job, now, RestartReason.IN_THE_WAY)


def _is_victim(state: NodeState, incident: Incident, fault: Fault, local_job: LocalJob, now: float) -> bool:
    job, shared = _known(state, local_job), incident.shared
    if fault.job is not None and fault.job != local_job.record.id:
        return False
    if job and job.spared_from == incident.id and job.had_failed_step and not local_job.record.running:
        return job_outcome(replace(local_job.record, step_failed=False), job.attempt or 0, False) is JobOutcome.FAILED
    if _may_have_killed(state, incident, fault, job):
        return True
    if fault.diagnosis.restart is not Restart.ALL or (job and job.spared_from == incident.id and not job.suspect_since):
        return False
    if _hits_all_in_reach(fault):
        return True
    if fault.pid is not None:
        return fault.job is not None or (not shared and now - fault.latest <= _FRESH_SECONDS)
    # The error stayed within one process: not that of a job that lives on for long, or beside another that fails.
    return not shared and now - fault.latest <= min(state.policy.blame_window, _LATE_SECONDS)


def _spare(state: NodeState, incident: Incident, local_job: LocalJob) -> Iterator[Action]:
    """It may have another port, or not use this one."""
    job = _tracked(state, local_job)
    if not job.hit and job.spared_from != incident.id:
        job.spared_from, job.had_failed_step = incident.id, local_job.record.step_failed
        text = f"Job {local_job.record.whole} is left running, and is restarted if it fails or hangs."
        yield Note("job.watched", text, incident.id, job.id, job.uid)


def _tracked(state: NodeState, local_job: LocalJob) -> Job:
    record = local_job.record
    job = _known(state, local_job) or Job(record.id, record.uid, _gpus(state, local_job), record.restarts)
    state.jobs[record.id] = job
    return job


def _hit(state: NodeState, incident: Incident, fault: Fault, local_job: LocalJob, now: float) -> Iterator[Action]:
    record, gpus = local_job.record, _gpus(state, local_job)
    job = _tracked(state, local_job)
    cause = incident.cause if incident.cause.diagnosis.is_urgent and reaches(state, incident.cause, gpus) else fault
    if job.hit:
        yield from recovery.hasten(state, job, incident, cause, now)
        return
    if job.suspect_since is None and any(
        each.diagnosis.taints and reaches(state, each, gpus) for each in incident.faults
    ):
        job.suspect_since = min(cause.at, fault.at) - state.policy.poison_margin
    # A requeue raises the count at once, but the run that was hit is still the one that is ending here.
    run = record if job.attempt is None else replace(record, restarts=job.attempt)
    yield from recovery.begin(state, incident, cause, replace(local_job, record=run), now)


def is_later_run(record: JobRecord, job: Job) -> bool:
    """The job ended and started again while no daemon heard its hooks."""
    return record.running and job.attempt not in (None, record.restarts)


def _known(state: NodeState, local_job: LocalJob) -> Job | None:
    job = state.jobs.get(local_job.record.id)
    return None if job is None or is_later_run(local_job.record, job) else job


def _gpus(state: NodeState, local_job: LocalJob) -> frozenset[int]:
    job = _known(state, local_job)
    return local_job.allocation.gpus or (job.gpus if job else frozenset())


def _ran_at(state: NodeState, fault: Fault, local_job: LocalJob) -> bool:
    """A fault from the log's backlog must not touch a job that started after it."""
    job = _known(state, local_job)
    if job is not None and (job.launch or job.is_idle):
        return not job.is_idle and job.since <= fault.latest
    if job is not None and 0 < job.since <= fault.latest:
        return True
    started = local_job.record.started_wall
    return started is not None and started <= fault.wall_time(fault.latest) + (_CLOCK_SLACK if job is None else 0.0)
