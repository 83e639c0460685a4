"""Says in words what a rule calls for."""

from collections.abc import Iterator

from slurmrecover.core.model.faults import Culprit, Diagnosis, Remedy, Restart, Scope
from slurmrecover.rules.table import Entry

_WHERE = {
    Scope.PROCESS: "on this GPU",
    Scope.MIG_INSTANCE: "on this MIG instance",
    Scope.GPU: "on this GPU",
    Scope.NVLINK_DOMAIN: "in this NVLink domain",
    Scope.NODE: "on the node",
}
_NODE = {
    Remedy.NONE: "stays in service",
    Remedy.RESET_WHEN_IDLE: "stays in service, and the GPU is reset once no job is using it",
    Remedy.RESTART_APP: "stays in service",
    Remedy.AWAIT_LINK: "is drained until its link is back",
    Remedy.RESET_GPU: "is drained, and returns once the GPU is reset and verified",
    Remedy.REBOOT: "is drained until you reboot it, or the daemon does (actions.reboot)",
    Remedy.DRAIN: "is drained until you release it",
    Remedy.REPLACE: "is drained until the part is replaced",
}
_CULPRITS = {
    Culprit.USER: "the application",
    Culprit.HARDWARE: "the hardware",
    Culprit.EITHER: "the application, the driver or the hardware",
}
_CONDITIONS = {
    "if-fatal": "That applies if the line says Fatal. A Nonfatal one is only recorded. If an Xid 45 names it, the job "
    "is restarted, and the GPU is reset only if its own Xid 154 asks for that.",
    "across-users": "The GPU becomes suspect if jobs of different users get this error on it, and on no other "
    "GPU of the node.",
}
_BY_CODE = {
    "xid-45": "Alone it means nothing: look for an earlier Xid.",
    "xid-154": "The daemon follows the new advice in the line: a reset, a reboot, or a restart of the jobs.",
    "xid-94": "If the line says RST: Yes or D-RST: Yes, the node is drained and the GPU reset too.",
}


def describe_jobs(diagnosis: Diagnosis, of_gpu: bool) -> str:
    where = _WHERE[diagnosis.scope] if of_gpu or diagnosis.scope is Scope.NVLINK_DOMAIN else "on the node"
    match diagnosis.restart:
        case Restart.FAILED:
            return f"a job {where} only if it failed"
        case Restart.MULTI_NODE:
            return f"the multi-node jobs {where}"
        case Restart.ALL if diagnosis.scope is Scope.PROCESS:
            return "the job that it hit"
    return f"the jobs {where}"


def explain(label: str, entry: Entry) -> Iterator[str]:
    diagnosis = entry.diagnosis
    yield f"{label}: {diagnosis.explanation}."
    if entry.rule.ignore:
        yield "  This site's config ignores it."
        return
    jobs = "none is restarted" if diagnosis.restart is Restart.NONE else f"restarts {describe_jobs(diagnosis, True)}"
    yield f"  Severity:      {diagnosis.severity.value}"
    yield f"  Scope:         {diagnosis.scope.value}"
    yield f"  Likely cause:  {_CULPRITS[diagnosis.culprit]}"
    yield f"  Action:        {diagnosis.remedy.value}"
    yield f"  Jobs:          {jobs}" + (", from a snapshot before the fault" if diagnosis.taints else "")
    yield f"  The node:      {_NODE[diagnosis.remedy]}"
    if remark := _CONDITIONS.get(entry.rule.escalates or "") or _BY_CODE.get(entry.name):
        yield remark
