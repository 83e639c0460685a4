"""Starts a drill, or says why there can be none."""

import time
from collections.abc import Callable

from slurmrecover.config import permission
from slurmrecover.core.model.events import Drilled
from slurmrecover.core.model.state import RepairPhase
from slurmrecover.core.recovery import eligibility
from slurmrecover.daemon.executor import Executor
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire


async def start(
    request: wire.Drill, owner: int | None, executor: Executor, clock: Callable[[], float] = time.time
) -> None:
    if request.drains and owner is not None:
        raise SlurmRecoverError("Only root may drill the node.")
    here = (each.record for each in await executor.local_jobs.find() if each.record.id == request.job)
    record = next((each for each in here if each.running and owner in (None, each.uid)), None)
    if record is None:
        raise SlurmRecoverError(f"Job {request.job} is not a running job of yours on this node.")
    if (job := executor.state.jobs.get(record.id)) and job.is_idle:
        raise SlurmRecoverError(f"This node is a spare of job {record.whole}; run this on a node that runs its tasks.")
    if refusal := eligibility.refusal(executor.state.policy, record, job):
        raise SlurmRecoverError(f"Job {record.whole} would not be restarted after a fault: {refusal}.")
    try:
        await executor.gate.require("requeue", record.partition.split(","), is_asked=True)
    except permission.WithheldError as reason:
        raise SlurmRecoverError(f"No job can be restarted here: {reason}.") from None
    state = executor.state
    drilled = (each for each in state.incidents.values() if each.cause.is_drill and each.cause.job == record.id)
    if state.recoveries_of(record.id) or any(each.phase is not RepairPhase.CLOSED for each in drilled):
        raise SlurmRecoverError(f"Job {record.whole} is already being recovered.")
    if request.drains and state.open_repairs():
        raise SlurmRecoverError("This node has an open fault; see slurmrecover status, and drill another node.")
    executor.dispatch(Drilled(record.id, request.drains, clock()))
