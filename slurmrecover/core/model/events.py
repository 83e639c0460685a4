"""What the daemon tells the core."""

from msgspec import Struct

from slurmrecover.core.model.actions import Answered, Note, Result
from slurmrecover.core.model.anomalies import Anomaly
from slurmrecover.core.model.faults import Fault, Gpu
from slurmrecover.core.model.job_history import Start
from slurmrecover.core.model.launch import LauncherState
from slurmrecover.core.model.retry import Failure
from slurmrecover.core.model.slurm import NodeRecord
from slurmrecover.core.model.state import Evacuation, PendingResume, Policy, Poller
from slurmrecover.core.model.suspicion import Suspicion


class Started(Struct, frozen=True):
    """The daemon has started, perhaps after a reboot."""

    node: str
    boot: str
    policy: Policy
    gpus: tuple[Gpu, ...]
    wall: float = 0.0


class Reconfigured(Struct, frozen=True):
    """The config was reloaded. With `acts`, it allows more than before."""

    policy: Policy
    acts: bool


class FaultSeen(Struct, frozen=True):
    fault: Fault


class Drilled(Struct, frozen=True):
    """Someone has asked for a drill."""

    job: int
    drains: bool
    wall: float


class Stalled(Struct, frozen=True):
    """A job says that it hangs, and asks for nothing."""

    job: int


class Hung(Struct, frozen=True):
    """The job says so, and asks for a restart."""

    job: int
    finding: str
    wall: float


class Suspected(Struct, frozen=True):
    job: int
    suspicion: Suspicion


class JobSeen(Struct, frozen=True):
    """From a hook, or from Slurm when the prolog was missed."""

    job: int
    uid: int
    gpus: frozenset[int]
    attempt: int | None = None  # an epilog cannot tell
    starting: bool = False
    ending: bool = False
    failed: bool = False
    is_first_node: bool = False
    node_list: str = ""
    known_bad: tuple[Fault, ...] = ()  # what its GPUs still report, whoever has put the node back
    options: str = ""  # as in recover=retry=2


class JobPolled(Struct, frozen=True):
    """Something in a job has asked about faults, which shows how it saves."""

    job: int
    poller: Poller | None  # None: it asked for its keeper


class JobReported(Struct, frozen=True):
    """A job has saved, resumed, or stopped to be moved."""

    job: int
    acknowledged: bool = False
    resumed_step: int | None = None
    in_place: bool = False
    stands_still: bool = False


class FirstStepMade(Struct, frozen=True):
    """By rank 0 of a job that was restarted."""

    job: int
    start: Start
    wall: float


class StepReached(Struct, frozen=True):
    """A job's run or launch is over, and its first rank here had begun this step."""

    job: int
    step: int


class AnomaliesReported(Struct, frozen=True):
    job: int
    anomalies: tuple[Anomaly, ...]
    suspicion: Fault | None = None  # what it is if other users find that their jobs slow down on this GPU too
    was_faster: bool = True  # the straggler, earlier in this run


class LauncherSeen(Struct, frozen=True):
    """A job's launcher says what it is doing on this node."""

    job: int
    launch: int
    launcher_state: LauncherState
    awaits_flush: bool = False
    has_spare: bool = False


class StepReported(Struct, frozen=True):
    """A job's launcher says whether rank 0 is on this node, and there, how a launch has failed without a fault."""

    job: int
    launch: int
    has_rank_0: bool
    failure: Failure | None = None


class JobFlushed(Struct, frozen=True):
    """A launch has ended here, and its snapshots are on disk."""

    job: int
    saved_step: int | None
    problem: str


class JobEnded(Struct, frozen=True):
    """Its epilog here is over, and its keeper has flushed."""

    job: int
    saved_step: int | None = None
    flush_problem: str = ""


class PauseSet(Struct, frozen=True):
    paused: bool
    cluster: bool = False


class Released(Struct, frozen=True):
    """A person says that the node is repaired."""

    is_drained: bool  # by us, as Slurm has it
    evacuated: NodeRecord | None = None  # if its drain is an evacuation's
    was_held: bool = False  # by an evacuation's reservation
    is_one_of_many: bool = False


class EvacuationAsked(Struct, frozen=True):
    job: int
    evacuation: Evacuation


class Recalled(Struct, frozen=True):
    """The first look at the node's record since the journal began."""

    node: NodeRecord


class WentDown(Struct, frozen=True):
    """Slurm keeps the node down, so the boot that has lost its journal was unclean."""


class CommentStored(Struct, frozen=True):
    digest: int


class Tested(Struct, frozen=True):
    """A GPU test has begun."""


class Scored(Struct, frozen=True):
    """The health score has crossed its threshold."""

    is_degraded: bool
    summary: str


class Subsided(Struct, frozen=True):
    """The evidence for this early rule is gone, or this check of the site's passes again."""

    rule: str
    gpu: str | None
    part: str = ""


class WeightSet(Struct, frozen=True):
    """We have raised the node's Weight from this, or put it back."""

    site_weight: int | None


class PendingResumeSet(Struct, frozen=True):
    """We have resumed the node, or the controller has had time to store that."""

    resume: PendingResume | None


class Stopping(Struct, frozen=True):
    pass


class Finished(Struct, frozen=True):
    """An action has ended."""

    action: Answered
    result: Result


JobEvent = JobSeen | JobPolled | JobReported | AnomaliesReported | LauncherSeen | StepReported | JobFlushed | JobEnded
ProgressEvent = FirstStepMade | StepReached
HealthEvent = Scored | Subsided | WeightSet | Tested
AdminEvent = PauseSet | Released | EvacuationAsked | Drilled
DaemonEvent = Started | Reconfigured | Stopping | PendingResumeSet | Recalled | WentDown | CommentStored | Note
Event = (
    DaemonEvent
    | AdminEvent
    | FaultSeen
    | Hung
    | Stalled
    | Suspected
    | JobEvent
    | ProgressEvent
    | HealthEvent
    | Finished
)
