"""The events that go into the core, and the actions that come out."""

from enum import Enum

from msgspec import Struct

from slurmrecover.core.faults import Fault, Gpu
from slurmrecover.core.jobs import Allocation, JobRecord
from slurmrecover.core.readings import Reading
from slurmrecover.core.state import Incident, Policy, Poller, Recovery
from slurmrecover.core.trail import Interruption


class Outcome(Enum):
    DONE = "done"
    ALREADY = "already"  # it was so before we acted
    FOREIGN = "foreign"  # someone else got there, and what they did stands
    WITHHELD = "withheld"  # the mode or the config forbids it
    FAILED = "failed"
    TIMEOUT = "timeout"
    BUSY = "busy"
    GONE = "gone"
    UNCLEAR = "unclear"
    SPARE = "spare"
    OWN_NODES = "own-nodes"
    NO_ROOM = "no-room"
    # The core refines a plain result into one of these.
    HARMLESS = "harmless"
    CONDEMNED = "condemned"
    SHARED = "shared"
    LINK_DOWN = "link-down"
    WANTS_GRACE = "wants-grace"
    REPAIR_EXPECTED = "repair-expected"


class RepairAction(Struct, frozen=True):
    """Do the work of the phase that this incident has entered."""

    incident: Incident


class RecoveryAction(Struct, frozen=True):
    """Do the work of the phase that this recovery has entered."""

    recovery: Recovery
    story: Interruption
    repeated: bool = False  # the daemon may have done it just before it died


class Survey(Struct, frozen=True):
    """List the node's jobs for this incident, whose repair goes on meanwhile."""

    incident: int


class Poison(Struct, frozen=True):
    """Have the job's keeper withhold what was snapshotted from `since` on."""

    job: int
    since: float


class AmendTrail(Struct, frozen=True):
    """Put what a job reports into its record, where the daemon that leads its recovery will see it."""

    job: int
    acknowledged: bool
    resumed_step: int | None
    entry_is_due: bool  # a quick job can answer its notice before we have written the entry


class Note(Struct, frozen=True):
    """A decision and its reason, for the journal."""

    kind: str
    text: str
    incident: int | None = None
    job: int | None = None
    uid: int | None = None
    story: Interruption | None = None


Answered = RepairAction | RecoveryAction | Survey  # their results go back into the core
Action = Answered | Poison | AmendTrail | Note


class Occupant(Struct, frozen=True):
    record: JobRecord
    allocation: Allocation


class Result(Struct, frozen=True):
    outcome: Outcome
    detail: str = ""
    reading: Reading | None = None
    occupants: tuple[Occupant, ...] = ()
    steps: tuple[str, ...] = ()


class Started(Struct, frozen=True):
    node: str
    boot: str
    policy: Policy
    gpus: tuple[Gpu, ...]


class FaultSeen(Struct, frozen=True):
    fault: Fault


class JobSeen(Struct, frozen=True):
    """From a hook, or from Slurm when the prolog was missed."""

    job: int
    uid: int
    gpus: frozenset[int]
    attempt: int | None = None  # an epilog cannot tell
    starting: bool = False
    failed: bool = False


class JobPolled(Struct, frozen=True):
    job: int
    poller: Poller


class JobReported(Struct, frozen=True):
    job: int
    acknowledged: bool = False
    resumed_step: int | None = None


class JobEnded(Struct, frozen=True):
    job: int
    saved_step: int | None = None
    flush_problem: str = ""


class PauseSet(Struct, frozen=True):
    paused: bool


class SourceChanged(Struct, frozen=True):
    """A source of faults has missed something, gone blind, or sees again."""

    text: str


class Finished(Struct, frozen=True):
    action: Answered
    result: Result


Event = Started | FaultSeen | JobSeen | JobPolled | JobReported | JobEnded | PauseSet | SourceChanged | Finished
