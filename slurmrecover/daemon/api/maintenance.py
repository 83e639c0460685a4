"""Answers an admin's commands and a site's checks: evacuate, release, and a fault of the site's own."""

import re
import time

from msgspec.structs import replace

from slurmrecover.config.permission import WithheldError
from slurmrecover.core.incidents import site_faults
from slurmrecover.core.model.events import EvacuationAsked, FaultSeen, Released, Subsided
from slurmrecover.core.model.faults import Fault, Gpu, Remedy
from slurmrecover.core.model.state import Evacuation, Incident, NodeState, RepairPhase
from slurmrecover.core.recovery import evacuation
from slurmrecover.daemon.actions.evacuation import obstacle_for
from slurmrecover.daemon.api.jobs import JobService
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.waiting import now
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.rules.patterns import normal_address
from slurmrecover.system.text import printable

_DRAIN_SECONDS = 5.0
_INDEX = re.compile(r"[0-9]{1,9}")
_NUMBERS = re.compile(r"[0-9]+")
_ADDRESS = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}(\.[0-7])?", re.IGNORECASE)


async def evacuate(request: wire.Evacuate, executor: Executor, jobs: JobService) -> wire.EvacuateReply:
    job = await jobs.job(request.job, None)
    if (local_job := await executor.local_jobs.one(job.id)) is None or not local_job.record.running:
        return wire.EvacuateReply("ending")
    try:
        await executor.gate.require("requeue", local_job.record.partition.split(","), is_asked=True)
    except WithheldError as reason:
        return wire.EvacuateReply("stays", f"{reason}; run this again once that has changed")
    if obstacle := obstacle_for(executor.context, local_job):
        return wire.EvacuateReply("stays", obstacle)
    if not request.is_dry:
        executor.dispatch(EvacuationAsked(job.id, Evacuation(request.node, printable(request.reason, wire.MAX_REASON))))
    if not evacuation.can_save(executor.state.jobs.get(job.id, job), local_job.record):
        return wire.EvacuateReply(
            "cannot-save", "no Checkpointer or save signal has been seen for it; it is moved as soon as it can save"
        )
    if local_job.record.state != "RUNNING":
        return wire.EvacuateReply("stays", f"it is {local_job.record.state.lower()}; it is moved once it runs")
    return wire.EvacuateReply("moving", required=local_job.allocation.required)


async def release(request: wire.Release, executor: Executor) -> None:
    if (node := await executor.drains.look()).is_evacuated:
        try:  # or it would return at some later time, perhaps with its lid open
            await executor.gate.require("drain", is_asked=True)
        except WithheldError as reason:
            raise SlurmRecoverError(
                f"It stays evacuated, because {reason}; run this again once that has changed."
            ) from None
    executor.dispatch(
        Released(node.ours, node if node.is_evacuated else None, request.was_held, request.is_one_of_many)
    )


async def take_finding(request: wire.SiteFinding, executor: Executor) -> wire.SiteFindingReply:
    part, reason = _part(executor.state, request.part), printable(request.reason, wire.MAX_REASON).rstrip(".")
    if request.action is Remedy.RESET_GPU and not isinstance(part, Gpu):
        raise SlurmRecoverError(
            f"reset-gpu needs a GPU, and {request.part!r} is not one; give its index, UUID or address."
        )
    fault = site_faults.fault(request.name, part, request.action, reason, request.still_works, now(), time.time())
    fault = replace(fault, diagnosis=replace(fault.diagnosis, is_rechecked=request.is_rechecked))
    known = site_faults.open_for(executor.state, fault, request.has_passed)
    if request.has_passed:
        return _clear(executor, fault, known)
    # A node that someone has resumed is drained again.
    if known and (known.drained_at is None or (await executor.drains.look()).out_of_service):
        return wire.SiteFindingReply(
            known.id, False, f"That fault is already open as incident {known.id} ({known.phase.value})."
        )
    executor.dispatch(FaultSeen(fault))
    number = executor.state.incidents[fault.subject].id
    await executor.changed.wait_while(lambda: _phase(executor.state, number) is RepairPhase.DRAINING, _DRAIN_SECONDS)
    told = [each for each in executor.journal.events_of(number) if each.code != "node.no-jobs"][:2]
    return wire.SiteFindingReply(number, True, " ".join([f"Incident {number}:", *(each.text for each in told)]))


def _phase(state: NodeState, number: int) -> RepairPhase | None:
    return incident.phase if (incident := state.incident_by_id(number)) else None


def _clear(executor: Executor, fault: Fault, known: Incident | None) -> wire.SiteFindingReply:
    if known is None:
        return wire.SiteFindingReply(None, False)
    executor.dispatch(Subsided(fault.name, fault.gpu, fault.part))
    incident = executor.state.incidents[known.subject]
    waits = f": {incident.verdict}. It waits for slurmrecover release" * (incident.phase is RepairPhase.KEPT_OUT)
    return wire.SiteFindingReply(
        known.id, False, f"The check passes. Incident {known.id} is {incident.phase.value}{waits}."
    )


def _part(state: NodeState, given: str) -> Gpu | str:
    """What looks like a GPU must be one, or a slip would hit every job on the node."""
    if _NUMBERS.sub("0", given) == _NUMBERS.sub("0", state.node):
        raise SlurmRecoverError(f"{given!r} names a node, not a part; write: slurmrecover fault node --nodes {given}")
    if _INDEX.fullmatch(given):
        found = [gpu for gpu in state.gpus if int(given) in gpu.indexes()]
    elif address := _ADDRESS.fullmatch(given):
        found = [gpu for gpu in state.gpus if gpu.pci == normal_address(given if address[1] else f"0000:{given}")]
    elif given.upper().startswith(("GPU", "MIG-")):
        found = [gpu for gpu in state.gpus if gpu.uuid.lower() == given.lower()]
    else:
        return "" if given == "node" else printable(given, 80)
    if not found:
        raise SlurmRecoverError(
            f"{state.node} has no GPU {given!r}; give an index or address from slurmrecover status, or a UUID. "
            "Name any other part by a word, such as node, /scratch or mlx5_0."
        )
    return found[0]
