"""All that a node's daemon knows. The journal stores it whole after each decision."""

from enum import Enum

from msgspec import Struct, field
from msgspec.structs import replace

from slurmrecover.core.faults import Fault, Gpu, Remedy, gpu_name
from slurmrecover.core.jobs import Allocation, JobRecord
from slurmrecover.core.options import Options
from slurmrecover.core.readings import Reading
from slurmrecover.core.trail import Interruption


class Policy(Struct, frozen=True):
    needs_opt_in: bool = False
    restarts: int = 5
    default_grace: float = 30.0
    max_grace: float = 600.0
    poison_margin: float = 0.1
    burst_window: float = 5.0


class Poller(Enum):
    """What in a job asks the daemon about faults."""

    CHECKPOINTER = "checkpointer"
    STEP = "step"
    SCRIPT = "script"  # the batch script, or a program that it runs without srun


class Job(Struct):
    """A job on this node, from its prolog until its epilog returns."""

    id: int
    uid: int
    gpus: frozenset[int]
    attempt: int | None
    since: float = 0.0  # 0: its prolog was missed
    hit: bool = False
    pollers: frozenset[Poller] = frozenset()
    suspect_since: float | None = None
    story: Interruption | None = None  # of a recovery that ended before the job did


class RepairPhase(Enum):
    DRAINING = "draining"
    SURVEYING = "surveying"
    INSPECTING = "inspecting"
    AWAITING_IDLE = "awaiting-idle"
    RESETTING = "resetting"
    VERIFYING = "verifying"
    RESUMING = "resuming"
    KEEPING_OUT = "keeping-out"
    KEPT_OUT = "kept-out"
    WITHHELD = "withheld"
    CLOSED = "closed"


class Incident(Struct):
    """The faults of one GPU that belong together, and its repair."""

    id: int
    pci: str
    gpu: Gpu | None
    faults: tuple[Fault, ...]  # the first of each code
    last_at: float
    phase: RepairPhase = RepairPhase.CLOSED
    withheld_in: RepairPhase = RepairPhase.DRAINING
    drained_at: float | None = None
    drained_by_others: bool = False
    before: Reading | None = None
    reset_at: float | None = None
    verdict: str = ""  # why the node must stay out

    @property
    def cause(self) -> Fault:
        """The first of the strongest faults: the others usually follow from it."""
        return max(self.faults, key=lambda fault: (fault.diagnosis.remedy.strength, fault.diagnosis.hits_jobs))

    @property
    def remedy(self) -> Remedy:
        return self.cause.diagnosis.remedy

    @property
    def codes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(fault.label for fault in self.faults))

    @property
    def gpu_name(self) -> str:
        return gpu_name(self.gpu, self.pci)

    @property
    def gres_index(self) -> int | None:
        return self.gpu.index if self.gpu else None

    @property
    def summary(self) -> str:
        return f"{self.cause.label} on {self.gpu_name}: {self.cause.diagnosis.explanation}"


class RecoveryPhase(Enum):
    FENCING = "fencing"
    NOTIFYING = "notifying"
    GRACE = "grace"
    REQUEUEING = "requeueing"
    SETTLING = "settling"
    FLUSHING = "flushing"
    PLACING = "placing"
    HOLDING = "holding"
    RELEASING = "releasing"
    STARTING = "starting"
    FINISHING = "finishing"
    CLOSED = "closed"


class Recovery(Struct):
    """Bringing one run of one job back."""

    record: JobRecord  # as it was at the fault
    allocation: Allocation
    options: Options
    node: str
    incident: int
    cause: Fault
    codes: tuple[str, ...]
    gpu_name: str
    grace: float
    script_saves: bool  # so the end of its steps says nothing about its save
    fruitless: int
    suspect_since: float | None
    drained_at: float | None
    phase: RecoveryPhase = RecoveryPhase.FENCING
    entered: dict[RecoveryPhase, float] = field(default_factory=dict)
    fenced: bool = False
    saving_steps: tuple[str, ...] = ()
    exclude_node: bool = False
    saved_step: int | None = None
    remarks: tuple[str, ...] = ()
    outcome: str = ""

    @property
    def key(self) -> str:
        return f"{self.record.id}-{self.record.restarts}"

    @property
    def told_to_stop(self) -> bool:
        return RecoveryPhase.GRACE in self.entered


class NodeState(Struct):
    node: str = ""
    boot: str = ""
    policy: Policy = Policy()
    gpus: tuple[Gpu, ...] = ()
    paused: bool = False
    incident_count: int = 0
    jobs: dict[int, Job] = field(default_factory=dict)
    incidents: dict[str, Incident] = field(default_factory=dict)  # each GPU's latest, by PCI address
    recoveries: dict[str, Recovery] = field(default_factory=dict)

    def copy(self) -> "NodeState":
        """Deep enough, because the entries' own fields are only ever replaced."""
        return replace(
            self,
            jobs={key: replace(job) for key, job in self.jobs.items()},
            incidents={key: replace(incident) for key, incident in self.incidents.items()},
            recoveries={key: replace(recovery) for key, recovery in self.recoveries.items()},
        )

    def incident_by_id(self, number: int) -> Incident | None:
        return next((incident for incident in self.incidents.values() if incident.id == number), None)

    def recoveries_of(self, job: int) -> list[Recovery]:
        return [recovery for recovery in self.recoveries.values() if recovery.record.id == job]
