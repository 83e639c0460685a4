"""The core's entry point: `step` hands each event to the part that decides on it."""

from collections.abc import Iterator

from slurmrecover.core import jobs, node_comment, reconcile
from slurmrecover.core.health import history
from slurmrecover.core.incidents import anomalies, attribution, correlate, dead_nodes, pages, synthetic_faults
from slurmrecover.core.model import actions as act
from slurmrecover.core.model import events
from slurmrecover.core.model.actions import (
    Action,
    Note,
    Outcome,
    Result,
)
from slurmrecover.core.model.faults import Remedy
from slurmrecover.core.model.state import Incident, NodeState, RecoveryPhase, RepairPhase
from slurmrecover.core.recovery import evacuation, first_step, in_place, migration, reruns
from slurmrecover.core.recovery import machine as recovery
from slurmrecover.core.recovery.table import Trigger as RecoveryTrigger
from slurmrecover.core.repair import machine as repair
from slurmrecover.core.repair.table import Trigger


def step(state: NodeState, event: events.Event, now: float) -> tuple[NodeState, list[Action]]:
    state = state.copy()
    actions = [*_handle(state, event, now), *attribution.ask_who_can_move(state), *migration.seek_room(state)]
    actions += reruns.watch_time_limits(state)
    actions += _end_hopeless_holds(state, now)
    return state, actions


def _handle(state: NodeState, event: events.Event, now: float) -> Iterator[Action]:
    match event:
        case events.Started():
            yield from reconcile.on_start(state, event, now)
        case events.Reconfigured(policy, acts):
            state.policy = policy
            yield Note("daemon.reloaded", "Reloaded the config.")
            yield from reconcile.take_up_withheld(state, now) if acts else ()
        case events.FaultSeen(fault):
            state.epoch = fault.wall - fault.at
            yield from correlate.on_fault(state, fault)
            yield from pages.on_fault(state, fault)
            history.on_fault(state, fault)
            if fault.diagnosis.remedy is Remedy.RESET_WHEN_IDLE:
                yield from correlate.start_resets_that_can_wait(state, now)
        case events.Drilled():
            yield from synthetic_faults.begin_drill(state, event, now)
        case events.Hung():
            yield from synthetic_faults.begin_hang(state, event, now)
        case events.Stalled(job_id) if job := state.jobs.get(job_id):
            yield from attribution.on_stall(state, job, now)
        case events.Suspected(job_id, suspicion) if job := state.jobs.get(job_id):
            yield from dead_nodes.on_suspicion(job, suspicion, now)
        case events.Finished(action, result):
            yield from _on_result(state, action, result, now)
        case events.JobSeen():
            yield from jobs.on_seen(state, event, now)
        case events.JobPolled(job_id, poller) if job := state.jobs.get(job_id):
            job.pollers |= {poller} if poller else set()
            job.has_keeper |= poller is None
        case events.JobReported():
            yield from jobs.on_report(state, event)
        case events.FirstStepMade(job_id) if job := state.jobs.get(job_id):
            yield from first_step.on_first_step(job, event, now)
        case events.StepReached(job_id, reached) if job := state.jobs.get(job_id):
            first_step.on_step_reached(state, job, reached)
        case events.AnomaliesReported(job_id) if job := state.jobs.get(job_id):
            yield from anomalies.on_report(state, job, event)
        case events.LauncherSeen(job_id) if job := state.jobs.get(job_id):
            yield from in_place.on_launcher(state, job, event, now)
        case events.StepReported(job_id) if job := state.jobs.get(job_id):
            yield from reruns.on_step_report(state, job, event, now)
        case events.JobFlushed(job_id) if job := state.jobs.get(job_id):
            yield from in_place.on_flushed(state, job, event)
        case events.JobEnded():
            yield from jobs.on_end(state, event, now)
        case events.PauseSet():
            yield from reconcile.on_pause(state, event, now)
        case events.Released():
            yield from reconcile.on_release(state, event, now)
        case events.EvacuationAsked(job_id, asked) if job := state.jobs.get(job_id):
            yield from evacuation.on_request(job, asked)
        case events.Recalled(node) if state.is_new:
            yield from node_comment.recall(state, node, now)
        case events.WentDown():
            history.on_unclean_boot(state, state.epoch + now)
            yield from reconcile.after_unclean_boot(state, [], now)
        case events.CommentStored(digest):
            state.comment_digest = digest
        case events.Tested():
            state.tested_wall = state.epoch + now
        case events.Scored():
            yield from migration.on_score(state, event)
        case events.Subsided():
            yield from migration.on_subsided(state, event, now)
        case events.WeightSet(site_weight):
            state.site_weight = site_weight
        case events.PendingResumeSet(resume):
            state.pending_resume = resume
        case events.Stopping():
            state.has_stopped = True
        case Note():  # the daemon's own news
            yield event


def _on_result(state: NodeState, action: act.Answered, result: Result, now: float) -> Iterator[Action]:
    """The result of a phase that has been left in the meantime is dropped."""
    match action:
        case act.RecoveryAction(asked) if (run := state.recoveries.get(asked.key)) and run.phase is asked.phase:
            yield from recovery.advance(state, run, result, now)
            if run.phase is RecoveryPhase.CLOSED:  # a job that was spared may have failed meanwhile
                yield from attribution.ask_about_failures(state)
        case act.RepairAction(was) if (incident := state.incident_by_id(was.id)) and incident.phase is was.phase:
            if incident.phase is RepairPhase.SURVEYING:
                yield from _on_survey(state, incident, result, now)
            yield from repair.advance(state, incident, result, now)
        case act.Survey(number) if incident := state.incident_by_id(number):
            incident.surveying = False
            yield from _on_survey(state, incident, result, now)
            yield from correlate.start_resets_that_can_wait(state, now) if incident.pci in state.put_off else ()
        case act.Recheck(number) if result.outcome is Outcome.FOREIGN and (incident := state.incident_by_id(number)):
            yield from repair.fire(state, incident, Trigger.FOUND_RESUMED, now)
        case act.AwaitRelease(was) if incident := state.incident_by_id(was.id):
            yield from repair.on_holder_gone(state, incident, now) if result.outcome is Outcome.DONE else ()
        case act.WatchRanks(record) if result.outcome is Outcome.DONE and (job := state.jobs.get(record.id)):
            yield from attribution.on_dead_rank(state, job, action, result, now)
        case act.AwaitTimeLimit(job_id) if job := state.jobs.get(job_id):
            yield from reruns.on_time_limit(state, job, result, now)
        case act.ReviewEnd(job_id) if job := state.jobs.get(job_id):
            yield from reruns.on_review(state, job, result, now)
        case act.RecordFailure(job_id) if job := state.jobs.get(job_id):
            job.is_under_review = False
        case act.RecordFirstStep():
            yield from first_step.on_recorded(action, result.stories, result.detail)
        case act.ProbeNodes(job_id, suspicion) if (job := state.jobs.get(job_id)) and job.suspicion == suspicion:
            yield from dead_nodes.on_probe(state, job, suspicion, result, now)
        case act.EndStepDaemons(job_id) if result.steps:
            yield from dead_nodes.on_step_daemons_ended(job_id, result.steps)
        case act.AwaitReturn() if result.outcome is Outcome.DONE:
            yield Note("job.dead-node-back", f"slurmd answers again on {result.detail}, so Slurm was asked to call it.")
        case act.FindLostRuns():
            yield from result.lost_runs
        case act.RequeueLostRun(job_id, uid=uid) if result.outcome is Outcome.DONE:
            missed = "had forgotten its requeue" if action.was_requeued else "had not noticed the node's reboot"
            text = f"Requeued job {result.detail}, since Slurm's controller {missed}."
            yield Note("job.lost-run-requeued", text, job=job_id, uid=uid)
        case act.OfflinePages():
            yield from pages.on_result(state, action, result)
        case act.SeekRoom(job_id) if job := state.jobs.get(job_id):
            yield from migration.on_room(state, job, result, now)
        case act.AwaitSave(job_id) if job := state.jobs.get(job_id):
            yield from evacuation.on_ready(state, job, result, now)
        case act.MailOwner(record) if result.outcome is Outcome.FAILED:
            text = f"Could not mail the owner of job {record.whole}: {result.detail}"
            yield Note("job.not-mailed", text, job=record.id, uid=record.uid)
        case act.CheckAtProlog(job_id) if job := state.jobs.get(job_id):
            yield from migration.on_prolog_check(state, job, result, now)


def _on_survey(state: NodeState, incident: Incident, result: Result, now: float) -> Iterator[Action]:
    if result.outcome is Outcome.DONE:
        yield from attribution.on_survey(state, incident, result.local_jobs, now)
    else:
        yield Note("node.survey-failed", f"Could not find this node's jobs: {result.detail}", incident=incident.id)
    synthetic_faults.spend(incident)


def _end_hopeless_holds(state: NodeState, now: float) -> Iterator[Action]:
    for each in list(state.recoveries.values()):
        is_hopeless = repair.is_unguarded(state) or not repair.expects_return(state, each.incident)
        if each.phase is RecoveryPhase.AWAITING_REPAIR and is_hopeless:
            yield from recovery.fire(state, each, RecoveryTrigger.REPAIR_GIVEN_UP, now)
