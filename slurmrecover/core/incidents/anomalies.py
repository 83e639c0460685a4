"""What a job's own report of a hang, a straggler or a bad loss sets off. It is a user's word, so never much."""

from collections.abc import Iterator

from slurmrecover.core.health import history
from slurmrecover.core.incidents import correlate
from slurmrecover.core.model.actions import Action, Note, RecordAnomalies
from slurmrecover.core.model.anomalies import Slowdown
from slurmrecover.core.model.events import AnomaliesReported
from slurmrecover.core.model.faults import Gpu
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.core.model.state import Job, NodeState
from slurmrecover.core.recovery import eligibility


def on_report(state: NodeState, job: Job, event: AnomaliesReported) -> Iterator[Action]:
    for each in event.anomalies:
        if each.gpu and each.slowdown:
            state.slowdowns = state.slowdowns | {each.gpu: Slowdown(each.at, each.slowdown, job.id, job.uid)}
        if each.kind != "hardware":
            yield Note(
                f"sighting.{each.kind}", f"Job {job.id} reports: {each.text}.", job=job.id, uid=job.uid, story=each
            )
    yield RecordAnomalies(job.id, event.anomalies)
    fault, uuid = event.suspicion, event.anomalies[-1].gpu
    # A rank that has always been slow may just have more to do, as rank 0 has in most jobs.
    if fault and uuid and event.was_faster and history.confirms_straggler(state, uuid, job.uid, fault.wall):
        yield from correlate.on_fault(state, fault)


def stragglers_gpu(state: NodeState, job: Job, uuid: str | None, index: int | None) -> Gpu | None:
    """Only one of the job's own, and only if there is no doubt."""
    own = [gpu for gpu in state.gpus if not gpu.indexes().isdisjoint(job.gpus)]
    named = [gpu for gpu in own if gpu.uuid == uuid or index in gpu.indexes()] or own
    return named[0] if len(named) == 1 else None


def why_no_restart(state: NodeState, job: Job, record: JobRecord | None) -> str | None:
    if record is None or not record.running:
        return "it is not running"
    return eligibility.refusal(state.policy, record, job) or ("it is already being recovered" if job.hit else None)
