"""Another node of a job has died. The job's word only has the nodes probed, and what the probe finds is the fault."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.incidents import correlate
from slurmrecover.core.model.actions import Action, EndStepDaemons, Note, Outcome, ProbeNodes, Result
from slurmrecover.core.model.anomalies import plain
from slurmrecover.core.model.faults import DEAD_NODE, LAUNCHER, RETURNED_HOST, Culprit, Diagnosis, Fault, Scope
from slurmrecover.core.model.job_history import some
from slurmrecover.core.model.state import Job, NodeState, RestartReason
from slurmrecover.core.model.suspicion import Sign, Suspicion
from slurmrecover.core.recovery import machine as recovery
from slurmrecover.core.recovery import reruns

_FROM_RANKS = (Sign.HANG, Sign.RANK_DIED)
_DEAD = Diagnosis("a crash, a power cut or a lost network", scope=Scope.NODE, culprit=Culprit.HARDWARE)
_RETURNED = Diagnosis("its old srun killed the current job step, which has the same step id", scope=Scope.NODE)


def on_suspicion(job: Job, suspicion: Suspicion, now: float) -> Iterator[Action]:
    """A launcher knows better than the ranks which of its nodes are silent."""
    yield EndStepDaemons(job.id)
    if suspicion.sign in _FROM_RANKS and (job.launcher_state or job.hit or job.suspicion):
        return
    if suspicion.sign is Sign.LAUNCHER_LATE or (suspicion.sign is Sign.LAUNCHER_SILENT and job.has_lost_launcher):
        return
    job.suspicion, job.suspected_at = suspicion, now
    job.has_lost_a_rank |= suspicion.sign is Sign.RANK_DIED
    yield ProbeNodes(job.id, suspicion)


def on_epilog(job: Job, now: float) -> Iterator[Action]:
    has_other_nodes = any(mark in job.node_list for mark in "[,")
    has_failed = has_other_nodes and job.failed_at is not None and not job.launch  # a launcher has looked for itself
    if (job.has_lost_a_rank or has_failed) and not (job.suspicion or job.hit):
        job.suspicion, job.suspected_at = Suspicion(Sign.RUN_ENDED if job.has_lost_a_rank else Sign.FAILED), now
        yield ProbeNodes(job.id, job.suspicion)


def on_probe(state: NodeState, job: Job, suspicion: Suspicion, result: Result, now: float) -> Iterator[Action]:
    is_review_due = job.ending and job.may_have_lost_a_node
    job.suspicion, sign, dead = None, suspicion.sign, result.dead_nodes
    is_wanted = result.outcome is Outcome.DONE and (
        dead or result.returned_host or result.unreached_node or sign in (Sign.LAUNCHER_LEAVES, Sign.REPLACED)
    )
    if not is_wanted or (job.hit and sign is not Sign.REPLACED):
        yield from reruns.on_epilog(job) if is_review_due else ()
        return
    began = job.suspected_at - suspicion.seconds_ago
    fault = replace(_fault_of(suspicion, result), job=job.id, at=began, wall=state.epoch + began)
    yield from correlate.begin(state, fault, None)
    incident = state.incidents[fault.subject]
    if dead:
        yield Note("alert.node-dead", f"slurmd does not answer on {some(dead)}, where job {job.id} runs.", incident.id)
    if sign is not Sign.REPLACED:
        job.launcher_state, job.has_lost_launcher = None, sign is Sign.LAUNCHER_SILENT
    reason = RestartReason.REPLACED if sign is Sign.REPLACED else RestartReason.HIT
    since = job.suspected_at if sign is Sign.REPLACED else now  # the next launch has not waited for the probe
    yield from recovery.begin(state, incident, fault, result.local_jobs[0], since, reason, launch=suspicion.launch)


def _fault_of(suspicion: Suspicion, result: Result) -> Fault:
    if dead := result.dead_nodes:
        return Fault(DEAD_NODE, "Dead node", _DEAD, part=some(dead), nodes=dead, has_batch_host=result.has_batch_host)
    if result.returned_host:
        return Fault(RETURNED_HOST, "Returned host", _RETURNED, part=result.returned_host)
    why = f"srun could not connect to {node}" if (node := result.unreached_node) else plain(suspicion.text).rstrip(".")
    return Fault(LAUNCHER, "Launcher", Diagnosis(why, scope=Scope.NODE))


def on_step_daemons_ended(job: int, steps: tuple[str, ...]) -> Iterator[Action]:
    text = f"Killed slurmstepd of {some(steps)}, which had no process left and was waiting for a dead node."
    yield Note("job.step-daemons-ended", text, job=job)
