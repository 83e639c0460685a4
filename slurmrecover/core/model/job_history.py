"""The history of a job's interruptions, kept in its AdminComment so that every node can read it."""

import re
from collections.abc import Sequence
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from slurmrecover.core.model.retry import Failure
from slurmrecover.core.model.slurm import Allocation, JobRecord

_Entry = TypeVar("_Entry")
Step = Annotated[int, Meta(ge=0, lt=2**62)]
_Seconds = Annotated[float, Meta(ge=0, le=1e9)]
_MAX_PHASE = 1e7
_KEPT = 5  # of the requeues, and as many of the restarts in place


class MarkedList(Generic[_Entry]):
    """A JSON list in a comment, where a site's own words may stand on either side.

    In a comment that is a JSON object, the list is a member, and the mark is its key.
    """

    def __init__(self, mark: str, kind: type[list[_Entry]]) -> None:
        self._mark, self._kind = mark, kind
        # It ends at the first "}]" outside a string.
        self._pattern = re.compile(rf'(?: ?{mark}|"{mark}":\s*)(\[(?:"(?:[^"\\]|\\.)*"|[^"])*?\}}\])')

    def read(self, comment: str) -> list[_Entry]:
        found = self._pattern.search(comment)
        try:
            return msgspec.json.decode(found[1].encode(errors="replace"), type=self._kind) if found else []
        except msgspec.DecodeError:
            return []

    def written(self, comment: str, entries: list[_Entry]) -> str:
        """Without entries, the list is taken out."""
        listed = msgspec.json.encode(entries).decode()
        try:
            members = msgspec.json.decode(comment.encode(), type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return (self._pattern.sub("", comment) + f" {self._mark}{listed}" * bool(entries)).lstrip(" ")
        members[self._mark] = msgspec.Raw(listed)
        return msgspec.json.encode({key: it for key, it in members.items() if entries or key != self._mark}).decode()


class Start(Struct, frozen=True):
    """From rank 0 of a job that was restarted. It has only durations, since a container may have its own clock."""

    step: Step  # the first that it has made
    in_place: bool
    restore: _Seconds  # from the making of its Checkpointer
    first_step: _Seconds
    seconds_ago: _Seconds  # that this step ended
    process_age: _Seconds


class Resumption(Struct, frozen=True, omit_defaults=True):
    """The rest of a recovery, after the job's tasks have started."""

    step: Step  # the first that the next run or launch made
    phases: dict[str, float]  # up to that step's end. One that the recovery has too replaces it.
    steps_redone: Step | None = None  # that were whole, and were lost. None if that is unknown.


class Interruption(Struct, frozen=True, omit_defaults=True):
    """One fault, failure or time limit in the life of a job. Times are seconds since the epoch."""

    attempt: int  # Slurm's restart count of the run that was hit
    node: str
    gpu: str  # or the other part that failed
    codes: tuple[str, ...]
    cause: str
    at: float
    doubtful: bool = False  # the job's own code can cause this fault too
    suspect_since: float | None = None  # state computed from then until `stopped_at` may be wrong
    stopped_at: float | None = None
    saved_step: int | None = None
    resumed_step: int | None = None
    acknowledged: bool = False
    restarts_without_progress: int = field(default=0, name="fruitless")  # runs in a row, this one included
    excluded: bool = False  # we added `node` to the job's excluded nodes
    watched: bool = False  # its progress can be seen
    held: bool = False  # it has had its restarts
    moved: bool = False  # the fault did not hit it, but it was in the way of the repair
    drill: bool = False
    boosted: bool = False  # the top priority is ours to take back, and `nice` to put back
    nice: int = 0
    phases: dict[str, float] = {}
    remarks: tuple[str, ...] = ()
    outcome: str = ""  # empty while the recovery is under way
    launch: int = 0  # that was hit, if the job restarted in place
    hang: bool = False  # no part is known to have failed
    early: bool = False  # it was moved before the part failed
    turned_away: int = 0  # from a bad part before it began, so many times in a row
    bad_nodes: tuple[str, ...] = field(default=(), name="shunned")  # the nodes that we excluded with `node`
    dead_nodes: tuple[str, ...] = ()  # `node` is the first of them
    was_batch_host: bool = False  # `node`, whose srun may live on
    has_returned: bool = False  # `node`, and that srun has killed this run's step
    by_launcher: bool = False  # which restarted it or asked for the requeue, with no known fault
    failure: Failure | None = None  # no fault is known, and it has asked for retries
    continuation: int = 0  # it has reached its time limit, so many times with this one
    reached_step: Step | None = None  # that it had begun when it was stopped
    resumption: Resumption | None = None  # once it has made a step again
    outcome_code: str = ""  # that of the event which told the outcome
    evacuated: bool = False  # an admin has had it moved off `node`, for the maintenance in `cause`

    @property
    def was_asked(self) -> bool:
        return self.drill or self.evacuated

    @property
    def is_rerun(self) -> bool:
        return bool(self.failure or self.continuation)

    @property
    def exclusions(self) -> tuple[str, ...]:
        return (*self.bad_nodes, self.node) if self.excluded else ()

    @property
    def key(self) -> tuple[int, bool, int, str]:
        """In the order of time. A run has one requeue at most, but each of a launch's nodes can ask for a restart."""
        return self.attempt, not self.launch, self.launch, self.node if self.launch else ""

    @property
    def is_restart(self) -> bool:
        """Whether the job was in fact stopped and sent on its way again."""
        return not self.held and (self.stopped_at is not None if self.launch else "flush" in self.phases)

    @property
    def spent(self) -> dict[str, float]:
        """Its phases up to the first step if that is known, fit to be added up whoever wrote them."""
        phases = self.phases | (self.resumption.phases if self.resumption else {})
        return {phase: min(max(0.0, seconds), _MAX_PHASE) for phase, seconds in phases.items()}

    @property
    def seconds(self) -> float:
        return sum(self.spent.values())

    @property
    def steps_redone(self) -> int | None:
        return self.resumption.steps_redone if self.resumption else None

    @property
    def fullness(self) -> tuple[bool, bool, bool, float]:
        return self.is_restart, bool(self.outcome), bool(self.resumption), self.seconds

    @property
    def headline(self) -> str:
        if self.is_rerun:
            return self.failure.headline if self.failure else "the job reached its time limit"
        if self.evacuated:
            return f"node {self.node} was evacuated for maintenance"
        if self.dead_nodes:
            return f"node{'s' * bool(self.dead_nodes[1:])} {some(self.dead_nodes)} stopped answering"
        if self.has_returned:
            return f"node {self.node}, an earlier run's batch host, came back"
        if self.by_launcher:
            return "its launcher replaced a node" if self.launch else "its job step could not be started"
        state = "showed signs of failing" if self.early else "had a known fault" if self.turned_away else "failed"
        is_whole, detail = self.gpu.startswith("the node"), self.gpu.removeprefix("the node")
        part = f"node {self.node}{detail}" if is_whole else f"{self.gpu} on node {self.node}"
        return "the job hung" if self.hang else f"{part} {state}"


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def notice_of(entry: Interruption, job: str) -> str:
    """For the job's output."""
    what = f"{entry.headline}: {entry.cause}"
    if entry.launch:
        deed = "was restarted in place"
    elif entry.failure:
        deed = f"was requeued, and {entry.failure.decision}"
    elif entry.held:
        deed = (
            f"is held after {entry.restarts_without_progress} runs in a row without progress (scontrol release {job})"
        )
    elif entry.evacuated:
        deed = "was saved and moved"
    elif entry.early or entry.turned_away:
        deed = "was moved as a precaution" if entry.early else "was requeued before it started"
    else:
        deed = "was moved to make way for a repair" if entry.moved else "was requeued"
    when = f"in run {entry.attempt + 1}" if entry.launch else f"after run {entry.attempt + 1}"
    return f"slurmrecover: {when}, job {job} {deed}; {what}. See: slurmrecover explain {job}"


_HISTORY = MarkedList("slurmrecover:v1:", list[Interruption])
read_history = _HISTORY.read


def entry_for(admin_comment: str, attempt: int) -> Interruption | None:
    return next((each for each in read_history(admin_comment) if (each.attempt, each.launch) == (attempt, 0)), None)


def last_failure(admin_comment: str) -> Failure | None:
    """A run that has lasted to its time limit since has got past that failure's step."""
    failure = None
    for entry in read_history(admin_comment):
        if entry.continuation and failure:
            failure = msgspec.structs.replace(failure, is_past=True)
        failure = entry.failure or failure
    return failure


def continuations_of(record: JobRecord) -> int:
    """Before this run."""
    earlier = (each for each in read_history(record.admin_comment) if each.attempt < record.restarts)
    return max((each.continuation for each in earlier), default=0)


def lost_batch_hosts(admin_comment: str) -> dict[str, float]:
    """Of earlier runs, each with the time of its loss, unless its return has been noted."""
    latest = {each.node: each for each in read_history(admin_comment) if each.was_batch_host or each.has_returned}
    return {node: each.at for node, each in latest.items() if each.was_batch_host}


def owners_exclusions(record: JobRecord, allocation: Allocation) -> list[str]:
    """Slurm refuses to change a running job's list, so the nodes that we added last time are still in it."""
    previous = entry_for(record.admin_comment, record.restarts - 1)
    return [node for node in allocation.excluded if not (previous and node in previous.exclusions)]


def with_entry(admin_comment: str, entry: Interruption) -> str:
    """Adds or replaces an entry. What the job itself reported in the meantime is kept."""
    entries = {each.key: each for each in read_history(admin_comment)}
    if known := entries.get(entry.key):
        # A requeue for a fault counts for more: its entry says which state is suspect, and what to take back.
        entry = known if entry.is_rerun and not known.is_rerun and "fence" in known.phases else entry
        entry = msgspec.structs.replace(
            entry,
            acknowledged=entry.acknowledged or known.acknowledged,
            resumed_step=known.resumed_step if entry.resumed_step is None else entry.resumed_step,
            resumption=known.resumption or entry.resumption,
        )
    entries[entry.key] = entry
    in_place, requeues = (sorted(key for key in entries if key[1] is kind)[-_KEPT:] for kind in (False, True))
    # The last of each kind holds the count that the job's limit is for.
    failures = sorted(key for key, each in entries.items() if each.failure)[-1:]
    continuations = sorted(key for key, each in entries.items() if each.continuation)[-1:]
    kept = sorted({*in_place, *requeues, *failures, *continuations})
    return _HISTORY.written(admin_comment, [entries[key] for key in kept])
