"""Takes in what a job has noticed about itself, and adds what this node knows."""

import contextlib
import time

from msgspec.structs import replace

from slurmrecover.config import permission
from slurmrecover.core.health.precursors import STRAGGLER
from slurmrecover.core.incidents import anomalies as rules
from slurmrecover.core.model.anomalies import Anomaly, plain
from slurmrecover.core.model.events import AnomaliesReported, FaultSeen, Hung, Stalled, Suspected
from slurmrecover.core.model.faults import Gpu
from slurmrecover.core.model.state import Job, RecoveryPhase
from slurmrecover.core.model.suspicion import Sign, Suspicion
from slurmrecover.daemon.executor import Executor
from slurmrecover.daemon.sources.combined import Sources
from slurmrecover.node.gpu.nvml import GpuError
from slurmrecover.protocol import daemon as wire

_SECONDS_LOOKED_BACK = 600.0
_MAX_FAULTS = 2
_PROBE_SECONDS = 45.0


class AnomalyReports:
    def __init__(self, executor: Executor, sources: Sources) -> None:
        self._executor, self._sources = executor, sources

    async def hear(self, job: Job, told: wire.ReportAnomaly) -> wire.AnomalyReply:
        node, moment = self._executor.state.node, round(time.time() - told.seconds_ago, 3)
        anomaly = Anomaly(told.kind, moment, node, plain(told.text), told.step, told.rank, told.slowdown)
        gpu = rules.stragglers_gpu(self._executor.state, job, told.gpu_uuid, told.gpu_index)
        suspicion = None
        if told.kind == "straggler" and gpu:
            anomaly, is_held_back = await self._with_readings(anomaly, gpu)
            suspicion = self._sources.named(STRAGGLER, gpu.pci) if told.leads and told.slowdown else None
            if suspicion and is_held_back:  # which NVML says, not the user
                self._executor.dispatch(FaultSeen(suspicion))
                suspicion = None
        faults = self._executor.journal.faults_since(moment - _SECONDS_LOOKED_BACK, _MAX_FAULTS)
        anomalies = [Anomaly("hardware", round(each.at, 3), node, plain(each.text)) for each in faults]
        if anomalies := anomalies + [anomaly] * told.leads:
            self._executor.dispatch(AnomaliesReported(job.id, tuple(anomalies), suspicion, told.was_faster))
        if told.kind != "hang":
            return wire.AnomalyReply()
        if not told.restart:
            self._executor.dispatch(Stalled(job.id))
        if await self._probe(job, Suspicion(Sign.HANG)):
            return wire.AnomalyReply(is_requeued=True)
        if not told.restart:
            return wire.AnomalyReply()
        if not (refusal := await self._why_no_restart(job)):
            self._executor.dispatch(Hung(job.id, anomaly.text, time.time()))
        return wire.AnomalyReply(refusal)

    async def suspect(self, job: Job, suspicion: Suspicion) -> wire.AnomalyReply:
        is_request = suspicion.sign is Sign.LAUNCHER_LEAVES
        if is_request and (refusal := await self._why_no_restart(job, in_place=False)):
            return wire.AnomalyReply(refusal, bool(self._requeue_phases(job)))
        return wire.AnomalyReply(is_requeued=await self._probe(job, suspicion))

    async def _probe(self, job: Job, suspicion: Suspicion) -> bool:
        """Whether the job is then being requeued."""
        executor = self._executor

        def is_open() -> bool:
            known = executor.state.jobs.get(job.id)
            return bool(known and known.suspicion) or RecoveryPhase.FENCING in self._requeue_phases(job)

        executor.dispatch(Suspected(job.id, suspicion))
        await executor.changed.wait_while(is_open, _PROBE_SECONDS)
        return bool(self._requeue_phases(job))

    def _requeue_phases(self, job: Job) -> set[RecoveryPhase]:
        phases = {each.phase for each in self._executor.state.recoveries_of(job.id) if not each.in_place}
        return phases - {RecoveryPhase.FINISHING}

    async def _with_readings(self, anomaly: Anomaly, gpu: Gpu) -> tuple[Anomaly, bool]:
        """Also whether that GPU's own hardware is slowing it down."""
        text = f"{anomaly.text}; it runs on GPU {min(gpu.indexes())} ({gpu.pci})"
        anomaly = replace(anomaly, gpu=gpu.uuid, text=text)
        with contextlib.suppress(GpuError):
            if not gpu.amd:
                found = await self._sources.gpus.nvml.read(gpu.uuid)
                text += ", which is throttled" * bool(found.slowed_by_hardware)
                gauges = {"clock": found.clock, "top_clock": found.top_clock, "temperature": found.temperature}
                return replace(anomaly, text=text, **gauges), bool(found.slowed_by_hardware)
        return anomaly, False

    async def _why_no_restart(self, job: Job, in_place: bool = True) -> str:
        executor = self._executor
        record = next((each.record for each in await executor.local_jobs.find() if each.record.id == job.id), None)
        try:
            await executor.gate.require("requeue", record.partition.split(",") if record else None)
        except permission.WithheldError as reason:
            return str(reason)
        job = executor.state.jobs.get(job.id, job)
        return (
            rules.why_no_restart(executor.state, job if in_place else replace(job, launcher_state=None), record) or ""
        )
