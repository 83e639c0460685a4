"""The node's state, as `status` shows it."""

import time

from slurmrecover import wire
from slurmrecover.core.faults import Gpu
from slurmrecover.core.state import NodeState, RepairPhase
from slurmrecover.core.suspicion import is_suspect


def status(state: NodeState, mode: str, sources: list[wire.Source]) -> wire.Status:
    open_incidents = [each for each in state.incidents.values() if each.phase is not RepairPhase.CLOSED]
    phases = {incident.pci: incident.phase.value for incident in open_incidents}

    def jobs_on(gpu: Gpu) -> list[int]:
        return [job.id for job in state.jobs.values() if not gpu.indexes().isdisjoint(job.gpus)]

    def condition(gpu: Gpu) -> str:
        return phases.get(gpu.pci) or ("suspect" if is_suspect(state, gpu, time.time()) else "no open fault")

    gpus = sorted(state.gpus, key=lambda gpu: min(gpu.indexes(), default=float("inf")))
    return wire.Status(
        node=state.node,
        mode=mode,
        sources=sources,
        gpus=[wire.GpuStatus(gpu, condition(gpu), jobs_on(gpu)) for gpu in gpus],
        incidents=[
            wire.IncidentStatus(each.id, each.summary, each.codes, each.phase.value, each.cause.wall, each.verdict)
            for each in open_incidents
        ],
        recoveries=[
            wire.RecoveryStatus(each.record.id, each.incident, each.phase.value) for each in state.recoveries.values()
        ],
    )
