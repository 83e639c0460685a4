"""Runs the core: feeds it events, journals what it decides, and carries its actions out."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import structlog
from msgspec.structs import replace

from slurmrecover.config.loader import Settings
from slurmrecover.config.permission import WithheldError
from slurmrecover.core.model import actions as act
from slurmrecover.core.model.actions import Action, Answered, Note, Outcome, Result, Work
from slurmrecover.core.model.events import Event, FaultSeen, Finished, PauseSet, Reconfigured
from slurmrecover.core.model.job_history import some
from slurmrecover.core.recovery.machine import UNDECIDED
from slurmrecover.core.step import step
from slurmrecover.daemon.actions.dead_nodes import (
    await_return,
    end_step_daemons,
    find_lost_runs,
    probe_nodes,
    requeue_lost_run,
)
from slurmrecover.daemon.actions.dead_ranks import watch_ranks
from slurmrecover.daemon.actions.drains import Drains
from slurmrecover.daemon.actions.evacuation import await_save
from slurmrecover.daemon.actions.gpu_tests import GpuTests
from slurmrecover.daemon.actions.mail import Mail
from slurmrecover.daemon.actions.migration import seek_room
from slurmrecover.daemon.actions.node_comment import NodeComment
from slurmrecover.daemon.actions.post_requeue import PostRequeue
from slurmrecover.daemon.actions.recovery import RecoveryActions
from slurmrecover.daemon.actions.repair import RepairActions
from slurmrecover.daemon.actions.reruns import Reruns
from slurmrecover.daemon.context import Context, Host
from slurmrecover.daemon.gate import Gate
from slurmrecover.daemon.journal import Journal
from slurmrecover.daemon.local_jobs import LocalJobs
from slurmrecover.daemon.waiting import Notifier, looks, now
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.gpu.nvml import ToolError
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import SlurmUnavailableError
from slurmrecover.system import event_loop
from slurmrecover.system.text import readable

_log = structlog.get_logger()


class Executor:
    """Owns the core's state, and the tasks of the actions that are under way."""

    def __init__(self, settings: Settings, node: str, journal: Journal, slurm: SlurmCommands, host: Host) -> None:
        self.state = journal.saved_state
        self.cursor = journal.saved_cursor
        self.changed = Notifier()
        self.observers: list[Callable[[Event, Sequence[Action]], None]] = []
        self.gate = Gate(settings, slurm, lambda: self.state, self.dispatch)
        self.settings, self.journal, self.slurm = settings, journal, slurm
        context = Context(node, settings, slurm, host, self.gate, self.changed, lambda: self.state, self._make_durable)
        self.context = context
        self.local_jobs = LocalJobs(context)
        self.drains = Drains(context, self.dispatch)
        self.comment = NodeComment(context, self.drains, self.dispatch)
        self._repair = RepairActions(context, self.drains, self.local_jobs, self.comment)
        self.gpu_tests = GpuTests(context, self._repair, self.dispatch)
        self._mail = Mail(context)
        self._recovery = RecoveryActions(context, self.drains)
        self._post_requeue = PostRequeue(context)
        self._reruns = Reruns(context, self.local_jobs)
        self._running: dict[str, asyncio.Task[None]] = {}
        self._changes_of_permission = 0
        self._has_stopped = False

    def save(self) -> None:
        self.journal.record(self.state, self.cursor, ())

    def _make_durable(self) -> bool:
        self.save()
        return self.journal.sync()

    def dispatch(self, event: Event) -> None:
        self._changes_of_permission += isinstance(event, PauseSet | Reconfigured)
        before = self.state
        self.state, actions = step(before, event, now())
        for observe in self.observers:
            observe(event, actions)
        if isinstance(event, FaultSeen) and not actions:
            return  # a repeat, of which a sick GPU prints thousands
        notes = [action for action in actions if isinstance(action, Note)]
        self.journal.record(self.state, self.cursor, notes, before)
        for note in notes:
            about = {key: value for key in ("incident", "job") if (value := getattr(note, key))}
            (_log.error if note.kind == "alert" else _log.info)(note.text, **about)
        for action in actions:
            if isinstance(action, Work) and not self._has_stopped:
                self._start(action)
        self.changed.notify()

    async def tidy_after_reboot(self) -> None:
        await self._repair.tidy_after_reboot()

    async def stop(self) -> None:
        """What was under way, or comes up from now on, is in the journal for the next daemon."""
        self._has_stopped = True
        await event_loop.end(self._running.values())

    def _start(self, work: Work) -> None:
        """A subject has one action under way at most."""
        subject, phase, _ = self._plan(work)
        if superseded := self._running.get(subject):
            superseded.cancel()
        self._running[subject] = asyncio.create_task(self._carry_out(work, subject, phase))

    async def _carry_out(self, work: Work, subject: str, phase: str) -> None:
        intent = self.journal.record_intent(subject, phase)
        ours = Outcome.BROKEN if isinstance(work, act.RepairAction) else Outcome.FAILED  # no reason for the next rung
        try:
            result = await self._persist_if_allowed(work)
        except WithheldError as reason:
            result = Result(Outcome.WITHHELD, str(reason))
        except SlurmRecoverError as error:
            result = Result(ours if isinstance(error, ToolError) else Outcome.FAILED, str(error))
        except Exception as error:  # a bug in one action must not leave a fence up or a job in limbo
            _log.exception("An action crashed", subject=subject, phase=phase)
            result = Result(ours, f"slurmrecover hit an internal error ({error!r}).")
        result = replace(result, detail=readable(result.detail))  # it can quote Slurm, and goes into the job's history
        self.journal.record_result(intent, result.outcome.value, result.detail)
        if self._running.get(subject) is asyncio.current_task():
            del self._running[subject]
            if isinstance(work, Answered):
                self.dispatch(Finished(work, result))

    async def _persist_if_allowed(self, work: Work) -> Result:
        """A pause can end while its refusal is on the way back, after which nothing would take the work up again."""
        while True:
            changes = self._changes_of_permission
            try:
                return await self._persist(work)
            except WithheldError:
                if changes == self._changes_of_permission:
                    raise

    async def _persist(self, work: Work) -> Result:
        """Tries again while the controller is away. Only a requeue grows stale; the rest must be finished."""
        is_perishable = isinstance(work, act.RecoveryAction) and work.recovery.phase in UNDECIDED
        errors: list[SlurmUnavailableError] = []
        async for _ in looks(now() + self.settings.now.slurm.patience if is_perishable else math.inf):
            try:
                return await self._plan(work)[2]()
            except SlurmUnavailableError as error:
                if not errors:
                    _log.warning("Waiting for Slurm's controller", cause=str(error))
                errors, work = [error], replace(work, repeated=True) if isinstance(work, act.RecoveryAction) else work
        raise errors[0]

    def _plan(self, work: Work) -> tuple[str, str, Callable[[], Awaitable[Result]]]:
        """Its subject and its name in the journal, and the call that does it."""
        repair, later = self._repair, self._post_requeue
        match work:
            case act.RepairAction(each):
                return f"incident {each.id}", each.phase.value, partial(repair.by_phase[each.phase], each)
            case act.RecoveryAction(run):
                return f"run {run.key}", run.phase.value, partial(getattr(self._recovery, run.phase.name.lower()), work)
            case act.Survey(number):
                return f"jobs of incident {number}", "surveying", repair.survey
            case act.Recheck(number):
                return f"drain of incident {number}", "rechecking", self.drains.recheck
            case act.AwaitRelease(each):
                return f"incident {each.id}", "awaiting-release", partial(repair.await_release, each)
            case act.WatchRanks(record):
                return f"ranks of job {record.id}", "watching-ranks", partial(watch_ranks, self.context, work)
            case act.ProbeNodes(job):
                return f"nodes of job {job}", "probing", partial(probe_nodes, self.context, self.local_jobs, work)
            case act.AwaitReturn(nodes):
                return f"return of {some(nodes)}", "awaiting-return", partial(await_return, self.context, nodes)
            case act.FindLostRuns():
                return "lost runs", "finding", partial(find_lost_runs, self.context)
            case act.RequeueLostRun(job):
                return f"lost run of job {job}", "requeueing", partial(requeue_lost_run, self.context, work)
            case act.EndStepDaemons(job):
                return f"steps of job {job}", "ending-step-daemons", partial(end_step_daemons, self.context, job)
            case act.OfflinePages(pages, again):
                subject = "known bad pages" if again else f"page {pages[0]:#x}"
                return subject, "offlining", partial(repair.take_offline, work)
            case act.SeekRoom(job):
                return f"move of job {job}", "seeking-room", partial(seek_room, self.context, self.local_jobs, job)
            case act.AwaitSave(job):
                return (
                    f"evacuation of job {job}",
                    "awaiting-save",
                    partial(await_save, self.context, self.local_jobs, job),
                )
            case act.MailOwner(record):
                return f"mail of job {record.id}", "mailing", partial(self._mail.send, work)
            case act.CheckAtProlog(job):
                return f"prolog of job {job}", "checking", repair.survey
            case act.AwaitTimeLimit(job):
                return f"limit of job {job}", "awaiting-limit", partial(self._reruns.await_time_limit, job)
            case act.ReviewEnd(job):
                return f"review of job {job}", "reviewing", partial(self._reruns.review_end, job)
            case act.RecordFailure(job):
                return f"failure of job {job}", "recording", partial(self._reruns.record_failure, work)
            case act.OnJobRestart(job):
                return f"start of job {job}", "explaining-restart", partial(later.on_job_restart, job)
            case act.OnJobEnd(job):
                return f"end of job {job}", "lifting-exclusion", partial(later.on_job_end, work)
            case act.AmendHistory(job):
                return f"record of job {job}", "amending", partial(later.amend_history, work)
            case act.RecordFirstStep(job, launch=launch):
                return f"first step {launch} of job {job}", "recording", partial(later.record_first_step, work)
            case act.RecordAnomalies(job, anomalies):
                return f"{anomalies[-1].kind} of job {job}", "recording", partial(later.record_anomalies, work)
            case act.Poison(job, since):
                return f"keeper of job {job}", "poisoning", partial(self.context.host.poison, job, since)
