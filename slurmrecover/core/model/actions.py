"""What the core asks the daemon to do, and the results that come back."""

from enum import Enum

from msgspec import Struct

from slurmrecover.core.model.anomalies import Anomaly
from slurmrecover.core.model.job_history import Interruption, Resumption
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.retry import Failure
from slurmrecover.core.model.slurm import Allocation, Dependent, JobRecord, NodeRecord, RunLimits
from slurmrecover.core.model.state import Incident, Recovery
from slurmrecover.core.model.suspicion import Suspicion
from slurmrecover.core.model.table import Transition


class Outcome(Enum):
    """How an action has ended. Each value means the same in every phase."""

    DONE = "done"
    ALREADY = "already"  # it was so before we acted
    SKIPPED = "skipped"  # it is not called for
    FOREIGN = "foreign"  # someone else got there, and what they did stands
    WITHHELD = "withheld"  # the mode or the config forbids it
    FAILED = "failed"
    BROKEN = "broken"  # our own code or a tool has failed, which says nothing about the part
    TIMEOUT = "timeout"
    BUSY = "busy"  # something is in the way that will end
    BLOCKED = "blocked"  # something is in the way that is not ours to end
    GONE = "gone"  # the job, or its launcher, has ended
    UNCLEAR = "unclear"  # the job is ending, and Slurm does not yet show why
    FORGOTTEN = "forgotten"  # a controller has crashed before it had saved the requeue
    STUCK = "stuck"  # its processes do not end
    SPARE = "spare"  # it can start on other nodes
    OWN_NODES = "own-nodes"  # it can start on those that it had
    NO_ROOM = "no-room"
    OVER_BUDGET = "over-budget"
    SHARED = "shared"  # another incident keeps the node out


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


class Recheck(Struct, frozen=True):
    """Find out whether someone has resumed the node that this incident keeps out."""

    incident: int


class AwaitRelease(Struct, frozen=True):
    """Wait until this incident's rung, which a holder has blocked, is worth another try."""

    incident: Incident


class WatchRanks(Struct, frozen=True):
    """Find out whether a task of this job dies of a fault, while its step goes on."""

    record: JobRecord
    until: float


class ProbeNodes(Struct, frozen=True):
    """Find out whether the slurmd on any other node of this job has stopped answering."""

    job: int
    suspicion: Suspicion


class EndStepDaemons(Struct, frozen=True):
    """If this job is requeued for a dead node, end its step daemons here that only wait for that node."""

    job: int


class SeekRoom(Struct, frozen=True):
    """Wait until this job could leave its ailing GPU for other nodes."""

    job: int


class AwaitSave(Struct, frozen=True):
    """Wait until this job, which is to be evacuated, can save."""

    job: int


class MailOwner(Struct, frozen=True):
    """Have Slurm send this to the address in the job's record."""

    record: JobRecord
    allocation: Allocation
    text: str
    is_urgent: bool  # the job waits for its owner


class CheckAtProlog(Struct, frozen=True):
    """Look this job up, whose prolog waits, since it has been given a bad GPU."""

    job: int


class AwaitTimeLimit(Struct, frozen=True):
    """Wait until this job must save, to go on in a new run."""

    job: int


class ReviewEnd(Struct, frozen=True):
    """Find out how this job has ended, whose epilog waits, since it may be run again."""

    job: int


class RecordFailure(Struct, frozen=True):
    """Put the failure of a launcher's step into the job's record."""

    job: int
    story: Interruption


class Poison(Struct, frozen=True):
    """Have the job's keeper withhold what was snapshotted from `since` on."""

    job: int
    since: float


class AmendHistory(Struct, frozen=True):
    """Put what a job reports into its record, where the daemon that leads its recovery will see it."""

    job: int
    acknowledged: bool
    resumed_step: int | None
    entry_is_due: bool  # a quick job can answer its notice before we have written the entry
    launch: int = 0  # that has resumed, after a restart in place


class RecordFirstStep(Struct, frozen=True):
    """Add the time up to a job's first step to the entry of the run or launch that was hit."""

    job: int
    uid: int
    attempt: int
    launch: int
    resumption: Resumption
    began: float  # the next run or launch, in seconds since the epoch


class RecordAnomalies(Struct, frozen=True):
    """Put what a job has noticed into its record."""

    job: int
    anomalies: tuple[Anomaly, ...]


class OfflinePages(Struct, frozen=True):
    """Have the kernel stop using these pages of host memory."""

    pages: tuple[int, ...]
    again: bool = False


class OnJobRestart(Struct, frozen=True):
    """A requeued job starts here: say why in its output, and finish what a leader that died has left."""

    job: int


class AwaitReturn(Struct, frozen=True):
    """We have set these nodes down, after which Slurm no longer pings them."""

    nodes: tuple[str, ...]


class FindLostRuns(Struct, frozen=True):
    """No journal tells which batch scripts ran here before the boot."""


class RequeueLostRun(Struct, frozen=True):
    """Its batch script has died with this node's last boot, or of our requeue, and Slurm may not know."""

    job: int
    attempt: int
    uid: int
    was_requeued: bool = False  # so recently that a controller which crashes now forgets it


class OnJobEnd(Struct, frozen=True):
    """A restarted run ends here: if the job is queued again, lift the exclusion that could not be while it ran."""

    job: int
    attempt: int
    excluded: tuple[str, ...] = ()  # by us, beside what its history says


class Note(Struct, frozen=True):
    """A decision, for the journal: its code for programs, as in `node.drained`, and a sentence for people."""

    code: str
    text: str
    incident: int | None = None
    job: int | None = None
    uid: int | None = None
    story: Interruption | Anomaly | None = None

    @property
    def kind(self) -> str:
        return self.code.partition(".")[0]


# Their results go back into the core.
_OfIncident = RepairAction | Survey | Recheck | AwaitRelease
_OfDeadNodes = ProbeNodes | EndStepDaemons | AwaitReturn | FindLostRuns | RequeueLostRun
_OfRerun = AwaitTimeLimit | ReviewEnd | RecordFailure
_OfRecovery = RecoveryAction | RecordFirstStep | AwaitSave | MailOwner
Answered = _OfIncident | _OfRerun | _OfRecovery | OfflinePages | SeekRoom | CheckAtProlog | WatchRanks | _OfDeadNodes
Work = Answered | Poison | AmendHistory | RecordAnomalies | OnJobRestart | OnJobEnd
Action = Work | Note | Transition


class LocalJob(Struct, frozen=True):
    """A job that Slurm lists on this node."""

    record: JobRecord
    allocation: Allocation


class Result(Struct, frozen=True):
    """How an action has ended, and what it found. `detail` is for people."""

    outcome: Outcome
    detail: str = ""
    reading: Reading | None = None
    other_readings: dict[str, Reading] = {}  # by address, of the other GPUs that a repair has touched
    diagnostic: str = ""
    node: NodeRecord | None = None  # that was found under a drain of ours
    local_jobs: tuple[LocalJob, ...] = ()
    lost_runs: tuple[RequeueLostRun, ...] = ()
    steps: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()
    blockers: frozenset[int] = frozenset()
    spares: tuple[str, ...] = ()
    dead_nodes: tuple[str, ...] = ()  # in the job's order
    has_batch_host: bool = False  # among those
    returned_host: str = ""
    unreached_node: str = ""  # on which srun could not start the job step, and which answers again
    dependents: tuple[Dependent, ...] = ()
    seen_out_at: float | None = None  # of a node that someone has resumed since
    limits: RunLimits | None = None
    stories: tuple[Interruption, ...] = ()
    failure: Failure | None = None
