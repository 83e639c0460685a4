"""When a step or a job that has failed without a fault is started again. The launcher and the daemon share this."""

import signal
from enum import Enum
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from slurmrecover.core.model.slurm import JobRecord

RUNS_AT_ONE_STEP = 3
_SAME_STEP = 1  # a rank that fails because of another can be this far from it
_REQUESTS_TO_STOP = (128 + signal.SIGTERM, 128 + signal.SIGINT)
_SIGNAL_NAMES = {128 + number: number.name for number in signal.Signals}
_Number = Annotated[int, Meta(ge=0, lt=2**62)]


class Verdict(Enum):
    """What follows from a failure. The values are stored."""

    RETRY = "retry"
    OWN_ERROR = "own-error"
    NO_RETRIES_LEFT = "no-retries-left"
    NO_REQUEUE = "no-requeue"
    CANCELLED = "cancelled"


class Failure(Struct, frozen=True, omit_defaults=True):
    """The first rank to fail in a run or a launch, as far as that is known. `judge` adds the rest."""

    status: _Number  # as a shell has it
    rank: _Number | None = None
    node: str = ""
    step: _Number | None = None
    error: str = ""
    verdict: Verdict | None = None
    retries: _Number = 0  # that the job has had, with any for this failure
    limit: _Number = 0
    earlier_steps: Annotated[tuple[_Number | None, ...], Meta(max_length=RUNS_AT_ONE_STEP)] = ()
    is_past: bool = False  # a later run is known to have got further

    @property
    def headline(self) -> str:
        who = "the job" if self.rank is None else f"rank {self.rank}"
        where, when = f" on {self.node}" * bool(self.node), f" in step {self.step}" * (self.step is not None)
        return f"{who}{where} failed{' first' * (self.rank is not None)}{when}"

    @property
    def cause(self) -> str:
        how = _SIGNAL_NAMES.get(self.status) or f"exit status {self.status}"
        return f"{how}, {self.error.rstrip('.')}" if self.error else how

    @property
    def decision(self) -> str:
        """To follow "It"."""
        match self.verdict:
            case Verdict.RETRY:
                return f"gets retry {self.retries} of {self.limit}"
            case Verdict.OWN_ERROR:
                is_known = None not in (*self.earlier_steps, self.step)
                where = "at the same step" if is_known else "with no sign of progress"
                return (
                    f"is not retried: {RUNS_AT_ONE_STEP} runs in a row have failed {where}, which points to an error "
                    "in the job itself"
                )
            case Verdict.NO_RETRIES_LEFT:
                return f"is not retried: it has reached its retry limit ({self.limit})"
            case Verdict.NO_REQUEUE:
                return "is not retried: requeueing is off for it (--no-requeue, or the cluster's default)"
        return "is not retried: it was told to stop"


def judge(failure: Failure, previous: Failure | None, limit: int, record: JobRecord | None) -> Failure:
    """`previous` is the job's last failure. A step that is unknown may be the same as any other.

    Without a `record`, Slurm has not answered. That is for a launcher, whose new step Slurm can still refuse.
    """
    earlier = (
        (*previous.earlier_steps, previous.step)[1 - RUNS_AT_ONE_STEP :] if previous and not previous.is_past else ()
    )
    known = [step for step in (*earlier, failure.step) if step is not None]
    recurs = len(earlier) + 1 == RUNS_AT_ONE_STEP and (not known or max(known) - min(known) <= _SAME_STEP)
    retries = previous.retries if previous else 0
    if failure.verdict is Verdict.CANCELLED or failure.status in _REQUESTS_TO_STOP:
        verdict = Verdict.CANCELLED
    elif record and record.batch and not record.requeueable:
        verdict = Verdict.NO_REQUEUE
    elif recurs:
        verdict = Verdict.OWN_ERROR
    else:
        verdict = Verdict.RETRY if retries < limit else Verdict.NO_RETRIES_LEFT
    retries += verdict is Verdict.RETRY
    return replace(failure, verdict=verdict, retries=retries, limit=limit, earlier_steps=earlier)
