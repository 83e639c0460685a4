"""Runs the core: feeds it events, journals what it decides, and carries its actions out."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

import structlog
from msgspec.structs import replace

from slurmrecover.config import Config
from slurmrecover.core.messages import (
    AmendTrail,
    Answered,
    Event,
    FaultSeen,
    Finished,
    Note,
    Outcome,
    Poison,
    RecoveryAction,
    RepairAction,
    Result,
    Survey,
)
from slurmrecover.core.step import step
from slurmrecover.daemon.journal import Journal
from slurmrecover.daemon.keepers import Keepers
from slurmrecover.daemon.recovery_actions import RecoveryActions
from slurmrecover.daemon.repair_actions import RepairActions
from slurmrecover.daemon.sources import Sources
from slurmrecover.daemon.waiting import Bell, looks
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.permission import Permission, WithheldError
from slurmrecover.slurm.protocol import Slurm, SlurmUnavailableError

Work = Answered | Poison | AmendTrail
_log = structlog.get_logger()


class Executor:
    def __init__(
        self, config: Config, node: str, journal: Journal, slurm: Slurm, sources: Sources, keepers: Keepers
    ) -> None:
        self.state = journal.saved_state
        self.cursor = journal.saved_cursor
        self.changed = Bell()
        self.permission = Permission(config, lambda: self.state.paused)
        self._journal = journal
        self._keepers = keepers
        self._patience = config.slurm.patience
        self._repair = RepairActions(config, node, slurm, sources, self.permission, self.changed)
        self._recovery = RecoveryActions(config, slurm, self.permission, self.changed)
        self._running: dict[str, asyncio.Task[None]] = {}

    def dispatch(self, event: Event) -> None:
        self.state, actions = step(self.state, event, time.monotonic())
        if isinstance(event, FaultSeen) and not actions:
            return  # a repeat, of which a sick GPU prints thousands
        notes = [action for action in actions if isinstance(action, Note)]
        self._journal.record(self.state, self.cursor, notes)
        for action in actions:
            if isinstance(action, Note):
                _log.info(
                    action.text,
                    **{key: value for key in ("incident", "job") if (value := getattr(action, key))},
                )
            else:
                self._start(action)
        self.changed.ring()

    async def stop(self) -> None:
        """What was under way is in the journal, and starts again with the next daemon."""
        tasks = list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, work: Work) -> None:
        subject, phase = _describe(work)
        if superseded := self._running.get(subject):
            superseded.cancel()
        self._running[subject] = asyncio.create_task(self._carry_out(work, subject, phase))

    async def _carry_out(self, work: Work, subject: str, phase: str) -> None:
        intent = self._journal.record_intent(subject, phase)
        try:
            result = await self._persist(work)
        except WithheldError as reason:
            result = Result(Outcome.WITHHELD, str(reason))
        except SlurmRecoverError as error:
            result = Result(Outcome.FAILED, str(error))
        except Exception as error:  # a bug in one action must not leave a fence up or a job in limbo
            _log.exception("An action crashed", subject=subject, phase=phase)
            result = Result(Outcome.FAILED, f"slurmrecover met an internal error ({error!r}).")
        self._journal.record_result(intent, result.outcome.value, result.detail)
        if self._running.get(subject) is asyncio.current_task():
            del self._running[subject]
            if isinstance(work, Answered):
                self.dispatch(Finished(work, result))

    async def _persist(self, work: Work) -> Result:
        """Tries again while the controller is away, from the first time that it was."""
        try:
            return await self._handler(work)()
        except SlurmUnavailableError as error:
            _log.warning("Waiting for Slurm's controller", cause=str(error))
            last_error = error
        if isinstance(work, RecoveryAction):
            work = replace(work, repeated=True)
        async for _ in looks(time.monotonic() + self._patience):
            try:
                return await self._handler(work)()
            except SlurmUnavailableError as error:
                last_error = error
        raise last_error

    def _handler(self, work: Work) -> Callable[[], Awaitable[Result]]:
        match work:
            case RepairAction(incident):
                return partial(self._repair.by_phase[incident.phase], incident)
            case RecoveryAction(recovery):
                return partial(self._recovery.by_phase[recovery.phase], work)
            case Survey():
                return self._repair.survey
            case AmendTrail():
                return partial(self._recovery.amend_trail, work)
            case Poison():
                return partial(self._poison, work)

    async def _poison(self, poison: Poison) -> Result:
        reply = await self._keepers.poison(poison.job, poison.since)
        return Result(Outcome.FAILED if reply.problem else Outcome.DONE, reply.problem)


def _describe(work: Work) -> tuple[str, str]:
    """A subject has one action under way at most."""
    match work:
        case RepairAction(incident):
            return f"incident {incident.id}", incident.phase.value
        case RecoveryAction(recovery):
            return f"run {recovery.key}", recovery.phase.value
        case Survey(number):
            return f"jobs of incident {number}", "surveying"
        case AmendTrail(job):
            return f"record of job {job}", "amending"
        case Poison(job):
            return f"keeper of job {job}", "poisoning"
