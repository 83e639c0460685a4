"""Takes open incidents up again: after the daemon's restart, a reboot, a pause, or a person's repair."""

from collections.abc import Iterator

from msgspec.structs import replace

from slurmrecover.core.health import history
from slurmrecover.core.incidents import pages
from slurmrecover.core.model.actions import (
    Action,
    AwaitSave,
    FindLostRuns,
    Note,
    Poison,
    ProbeNodes,
    RequeueLostRun,
    Survey,
)
from slurmrecover.core.model.events import PauseSet, Released, Started
from slurmrecover.core.model.faults import UNCLEAN_BOOT, Culprit, Diagnosis, Fault, Remedy, Rung, Scope
from slurmrecover.core.model.job_history import some
from slurmrecover.core.model.state import Incident, NodeState, RecoveryPhase, RepairPhase
from slurmrecover.core.recovery import machine as recovery
from slurmrecover.core.recovery.table import Trigger as RecoveryTrigger
from slurmrecover.core.repair import escalation
from slurmrecover.core.repair import machine as repair
from slurmrecover.core.repair.table import Trigger

_WENT_DOWN = Diagnosis("a crash or a power cut", scope=Scope.NODE, culprit=Culprit.HARDWARE, remedy=Remedy.REBOOT)


def on_start(state: NodeState, event: Started, now: float) -> Iterator[Action]:
    rebooted = state.boot != event.boot
    is_unclean = rebooted and history.on_boot(state, event.wall)
    state.has_stopped = False
    state.is_new |= state.node != event.node  # or an image has brought another node's along
    state.node, state.boot, state.policy, state.gpus = event.node, event.boot, event.policy, event.gpus
    state.epoch = event.wall - now
    yield from pages.apply_again(state)
    if rebooted:
        lost = sorted(state.jobs)
        for job in state.jobs.values():
            if job.is_first_node and job.attempt is not None and not job.ending:
                yield RequeueLostRun(job.id, job.attempt, job.uid)
        yield from [FindLostRuns()] * state.is_new
        yield from _after_reboot(state, now)
        yield from after_unclean_boot(state, lost, now) if is_unclean else ()
        return
    for incident in state.incidents.values():
        incident.settles_at = None
        incident.was_interrupted = incident.phase in (RepairPhase.RESETTING, RepairPhase.RELOADING)
        yield from repair.start_action(incident)
        if incident.surveying:
            yield Survey(incident.id)
    for each in state.recoveries.values():
        yield recovery.action(each, repeated=True)
    for job in state.jobs.values():
        job.seeks_room = job.waits_at_prolog = job.awaits_limit = job.is_under_review = False
        if job.suspicion:
            yield ProbeNodes(job.id, job.suspicion)
        if job.evacuation:
            yield AwaitSave(job.id)
        if job.suspect_since is not None:
            yield Poison(job.id, job.suspect_since)


def _after_reboot(state: NodeState, now: float) -> Iterator[Action]:
    """The clock has started again, every job here is dead, and every GPU has been reset."""
    state.jobs, state.put_off = {}, {}
    for each in list(state.recoveries.values()):
        each.fenced |= each.phase is RecoveryPhase.FENCING  # the fence may have gone up just before the end
        # Its story stays on the old clock, and ends at the last moment that is known.
        yield from recovery.fire(state, each, RecoveryTrigger.REBOOTED, max(each.entered.values()))
    # A drain may have taken effect just before the end.
    kept = [
        each
        for each in state.open_repairs()
        if each.drained_at is not None or repair.is_active(each) or state.has_drained
    ]
    state.incidents = {incident.subject: incident for incident in kept}
    for incident in kept:
        incident.faults = tuple(replace(fault, at=0.0, again=0.0) for fault in incident.faults)
        incident.surveying, incident.last_at, incident.blockers = False, 0.0, frozenset()
        incident.drained_at = None if incident.drained_at is None else 0.0
        yield from check_after_reboot(state, incident, is_our_reboot(incident), now)


def after_unclean_boot(state: NodeState, jobs: list[int], now: float) -> Iterator[Action]:
    """It is verified without a drain, since a power cut brings all nodes back at once. An open repair does that too."""
    if (incident := next(iter(state.open_repairs()), None)) is None:
        fault = Fault(UNCLEAN_BOOT, "Unclean boot", _WENT_DOWN, at=now, wall=state.epoch + now)
        incident = state.incidents[fault.subject] = state.new_incident(fault)
        incident.rung, incident.by_hand, incident.reset_at = Rung.REBOOT, True, 0.0
    under = f", under job{'s' * bool(jobs[1:])} {some([*map(str, jobs)])}" if jobs else ""
    yield Note("alert.unclean-boot", f"The node went down without a clean shutdown{under}.", incident.id)
    yield from repair.fire(state, incident, Trigger.WENT_DOWN, now)


def is_our_reboot(incident: Incident) -> bool:
    return incident.rung is Rung.REBOOT and incident.phase in (RepairPhase.REBOOTING, *repair.CHECKING)


def check_after_reboot(state: NodeState, incident: Incident, was_ours: bool, now: float) -> Iterator[Action]:
    incident.gpu = next((gpu for gpu in state.gpus if gpu.pci == incident.pci), None)
    is_swapped = incident.gpu is not None and all(gpu.uuid != incident.uuid for gpu in state.gpus)
    if is_swapped:
        incident.before, incident.last_known, incident.quarantined = None, None, False
    if incident in state.faulty_parts() and not incident.quarantined:  # a reboot is not what a quarantine waits for
        incident.by_hand, incident.rung = is_swapped or not was_ours, Rung.REBOOT
        if incident.by_hand and not incident.ports:
            escalation.note_attempt(state, incident, now)
        incident.verdict = incident.flaw = ""
        incident.reset_at = None if incident.ports else 0.0
    yield from repair.fire(state, incident, Trigger.REBOOTED, now, " has been replaced, and" * is_swapped)


def on_release(state: NodeState, event: Released, now: float) -> Iterator[Action]:
    """The parts start a new history, with a probation. The pages' addresses may mean other memory now."""
    state.offline_pages, state.page_errors = (), {}
    yield Note("daemon.release-asked", "An admin has asked to release the node.")
    if event.evacuated or event.was_held:
        for incident in state.open_repairs():
            incident.outlasted_maintenance |= incident.quarantined and not incident.is_maintenance
        yield from repair.end_maintenance(state, event.evacuated, now) if event.evacuated else ()
        return
    if event.is_drained and not state.open_repairs():
        yield from repair.adopt_drain(state, now)
    for incident in state.open_repairs():
        needs_naming = incident.outlasted_maintenance or incident.remedy is Remedy.REPLACE
        if not (repair.is_active(incident) or (needs_naming and event.is_one_of_many)):
            yield from repair.release(state, incident, event.is_drained, now)


def on_pause(state: NodeState, event: PauseSet, now: float) -> Iterator[Action]:
    if event.paused != (state.cluster_paused if event.cluster else state.paused):
        who = "The whole cluster" if event.cluster else "This node"
        code, words = ("daemon.paused", "paused") if event.paused else ("daemon.unpaused", "no longer paused")
        yield Note(code, f"{who} is {words}.")
    if event.cluster:
        state.cluster_paused = event.paused
    else:
        state.paused = event.paused
    if not event.paused:
        yield from take_up_withheld(state, now)


def take_up_withheld(state: NodeState, now: float) -> Iterator[Action]:
    if state.paused or state.cluster_paused:
        return
    spared = [job for job in state.jobs.values() if job.hit and not state.recoveries_of(job.id)]
    for job in spared:
        job.hit, job.in_the_way, job.story = False, False, None
    for job in state.jobs.values():
        job.seeks_room = job.awaits_limit = job.has_lost_launcher = False
    yield from pages.apply_again(state)
    for incident in state.incidents.values():
        yield from repair.fire(state, incident, Trigger.PERMITTED, now)
        if spared and incident.phase not in (RepairPhase.CLOSED, RepairPhase.DRAINING, RepairPhase.SURVEYING):
            incident.surveying = True
            yield Survey(incident.id)
