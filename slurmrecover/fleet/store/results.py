"""What has become of an interrupted job.

Its daemon follows it for `jobs.start_timeout`. The end of a longer wait is told by the node on which the job starts,
or by Slurm. Until then its row has `checked_at`, the last time at which someone saw it wait.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sql
from msgspec.structs import replace

from slurmrecover.core.model.job_history import Interruption
from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.fleet.store.database import Row
from slurmrecover.fleet.store.rows import as_json
from slurmrecover.fleet.store.schema import DAY, interruptions
from slurmrecover.protocol.fleet import Restart

# Where several nodes tell of one interruption, the later in this list has led its recovery.
RANKED = ("not restarted", "under way", "ended", "held", "waiting", "cancelled", "restarted")
NOT_RESTARTED, UNDER_WAY, ENDED, HELD, WAITING, CANCELLED, RESTARTED = RANKED
UNKNOWN = "unknown"
_FOLLOWED = (WAITING, HELD, ENDED)  # only Slurm tells a job that has ended from one that was cancelled
_MAX_UNSEEN_WAIT = DAY
_BY_CODE = {
    **dict.fromkeys(("job.queued", "job.left-to-slurm", "job.requeued-before-reboot"), WAITING),
    **dict.fromkeys(("job.held", "job.held-by-others"), HELD),
}
_OUTCOMES = {
    RESTARTED: ("job.restarted", "Job {} restarted after a wait in the queue."),
    CANCELLED: ("job.ended", "Job {} was cancelled."),
}
story_of = msgspec.json.Decoder(Interruption).decode


def cells_of(story: Interruption, at: float) -> Row:
    result = _result_of(story)
    checked_at = at if result in _FOLLOWED else None
    return {"story": as_json(story), "seconds": story.seconds, "result": result, "checked_at": checked_at}


def _result_of(story: Interruption) -> str:
    if story.resumption:
        return RESTARTED
    if not story.outcome:
        return WAITING if story.is_restart else UNDER_WAY
    if story.outcome_code == "job.ended":
        return CANCELLED if story.is_restart else ENDED
    if story.is_restart or story.outcome_code == "job.held":
        return _BY_CODE.get(story.outcome_code, RESTARTED)
    return NOT_RESTARTED


def as_of(row: Any, now: float) -> tuple[str, float | None]:
    """Its result, and the seconds that the job has lost, if that is known."""
    if row.result in (WAITING, HELD):
        is_seen = now - row.checked_at < _MAX_UNSEEN_WAIT
        return row.result if is_seen else UNKNOWN, max(row.seconds, (now if is_seen else row.checked_at) - row.at)
    return row.result, row.seconds if row.result in (RESTARTED, CANCELLED) else None


def followed(connection: sql.Connection, now: float) -> Sequence[Any]:
    query = sql.select(interruptions).where(interruptions.c.checked_at > now - _MAX_UNSEEN_WAIT)
    return connection.execute(query).all()


def update(connection: sql.Connection, row: Row, **changes: Any) -> None:
    its = (key == row[key.name] for key in interruptions.primary_key)
    connection.execute(interruptions.update().where(*its).values(changes))


def take_restarts(connection: sql.Connection, restarts: Iterable[Restart], now: float) -> None:
    by_job = {each.job: each for each in restarts}
    for row in followed(connection, now) if by_job else ():
        if (restart := by_job.get(row.job)) and restart.attempt > row.attempt and row.result != ENDED:
            _end_wait(connection, row, RESTARTED, min(restart.at, now))


def take_records(connection: sql.Connection, records: Iterable[JobRecord], now: float) -> None:
    """A job that Slurm does not list may only be hidden from us, and is left as it is."""
    by_job = {each.id: each for each in records if not each.completing}
    for row in followed(connection, now):
        if (job := by_job.get(row.job)) is None:
            continue
        if row.result == ENDED:
            update(connection, row._asdict(), result=CANCELLED if job.state == "CANCELLED" else ENDED, checked_at=None)
        elif job.restarts > row.attempt + 1 or (job.restarts > row.attempt and job.node_list and not job.queued):
            _end_wait(connection, row, RESTARTED, min(job.started_wall or now, now))
        elif job.queued:
            update(connection, row._asdict(), result=WAITING if job.priority else HELD, checked_at=now)
        elif job.state == "CANCELLED":
            _end_wait(connection, row, CANCELLED, now)


def _end_wait(connection: sql.Connection, row: Any, result: str, at: float) -> None:
    story, (code, outcome) = story_of(row.story), _OUTCOMES[result]
    waited = story.spent.get("schedule", 0.0) + max(0.0, at - row.at - story.seconds)
    phases = story.phases | {"schedule": round(waited, 3)}
    story = replace(story, phases=phases, outcome=outcome.format(row.target or row.job), outcome_code=code)
    update(connection, row._asdict(), story=as_json(story), seconds=story.seconds, result=result, checked_at=None)
