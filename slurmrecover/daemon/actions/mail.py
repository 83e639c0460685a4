"""Tells a job's owner of a recovery or a hold, if they have asked Slurm for mail."""

from slurmrecover.core.model.actions import MailOwner, Outcome, Result
from slurmrecover.daemon.context import Context
from slurmrecover.daemon.waiting import now

_QUIET_SECONDS = 600.0  # a job can cause its own restarts, and each mail leaves a row in accounting


class Mail:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._sent: dict[int, float] = {}

    async def send(self, mail: MailOwner) -> Result:
        self._sent = {job: at for job, at in self._sent.items() if now() - at < _QUIET_SECONDS}
        is_repeat = mail.record.id in self._sent and not mail.is_urgent
        if is_repeat or not self._context.config.jobs.mail:
            return Result(Outcome.SKIPPED)
        await self._context.slurm.mail(mail.record, mail.allocation, mail.text)
        self._sent[mail.record.id] = now()
        return Result(Outcome.DONE)
