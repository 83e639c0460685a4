"""All that a node's daemon knows. The journal stores it whole after each decision."""

import math
from enum import Enum

from msgspec import Struct, field
from msgspec.structs import replace

from slurmrecover.core.model.anomalies import Slowdown
from slurmrecover.core.model.faults import (
    ADOPTED,
    MAINTENANCE,
    RETURNED_HOST,
    UNCLEAN_BOOT,
    Culprit,
    Fault,
    Gpu,
    Remedy,
    Rung,
    Severity,
)
from slurmrecover.core.model.job_history import Interruption
from slurmrecover.core.model.launch import LauncherState
from slurmrecover.core.model.marks import Mark
from slurmrecover.core.model.readings import Reading
from slurmrecover.core.model.retry import Failure
from slurmrecover.core.model.slurm import Allocation, Dependent, JobRecord, fence_name
from slurmrecover.core.model.suspicion import Suspicion


class Policy(Struct, frozen=True):
    """The part of the config that decisions depend on. docs/config.md explains each value."""

    needs_opt_in: bool = False
    restarts: int = 5
    blind_restarts: int = 1
    most_restarts: int = 20
    boost: bool = True
    default_grace: float = 30.0
    max_grace: float = 600.0
    poison_margin: float = 0.1
    burst_window: float = 5.0
    blame_window: float = 720.0  # ranks wait ten minutes for one that hangs
    suspect_users: int = 2
    suspect_window: float = 86400.0
    rungs: tuple[Rung, ...] = (Rung.RESET,)  # those that the site allows
    resets: int = 3
    reboots: int = 2
    budget_window: float = 7 * 86400.0
    probation: float = 86400.0
    moves_jobs: bool = True
    has_check: bool = False
    settle: float = 60.0
    takeover: float = 20.0
    stuck_timeout: float = 120.0
    page_errors: int = 10
    page_window: float = 86400.0
    pages: int = 256


class Thresholds(Struct, frozen=True):
    """From which a reading is an early fault."""

    storm_errors: int = 10_000
    storm_window: float = 600.0
    slowdown_for: float = 60.0


class Poller(Enum):
    """What in a job asks the daemon about faults."""

    CHECKPOINTER = "checkpointer"
    LOOP = "loop"  # a Checkpointer between its snapshots, which shows no progress
    STEP = "step"
    SCRIPT = "script"  # the batch script, or a program that it runs without srun


class Evacuation(Struct, frozen=True):
    node: str  # one of those that a job must leave
    reason: str


class Job(Struct):
    """A job on this node, from its prolog until its epilog returns."""

    id: int
    uid: int
    gpus: frozenset[int]
    attempt: int | None
    since: float = 0.0  # 0: its prolog was missed
    failed_at: float | None = None
    ending: bool = False  # its epilog has begun
    is_first_node: bool = False
    node_list: str = ""  # at its prolog. Once the job is ending, Slurm lists only the nodes that it has not left.
    spared_from: int | None = None  # the incident for which it is restarted only if it fails
    had_failed_step: bool = False  # when it was spared. Slurm keeps only the worst status of all its steps.
    watched_until: float = 0.0  # for a rank's death
    hit: bool = False
    in_the_way: bool = False  # of a repair, and we have looked whether it can move
    has_keeper: bool = False
    pollers: frozenset[Poller] = frozenset()
    suspect_since: float | None = None
    story: Interruption | None = None  # of a recovery that ended before the job did
    name: str = ""  # from that recovery too, as 7_3 for a task of an array
    launcher_state: LauncherState | None = field(default=None, name="stance")  # None without a launcher
    launch: int = 0
    awaits_flush: bool = False  # by a node that the launcher has replaced
    acknowledged: bool = False
    has_spare: bool = False  # its launcher has
    seeks_room: bool = False  # for an early move, or has had its chance
    waits_at_prolog: bool = field(default=False, name="is_at_the_door")  # to hear whether it is turned away
    retries: int = 0  # that it has asked for, as with `continuations`
    continuations: int = 0
    awaits_limit: bool = False  # we watch its time limit, or have
    is_under_review: bool = False  # its end is being looked into, or its step's failure recorded
    has_rank_0: bool = False  # of its launcher's step
    recorded_launch: int = 0  # the last one whose failure is on record
    suspicion: Suspicion | None = None  # for which its other nodes are being probed
    suspected_at: float = 0.0
    has_lost_a_rank: bool = False
    has_lost_launcher: bool = False  # with its host, which its agents go on reporting
    prolog_at: float = 0.0  # as `since`, which each launch moves on
    reached: tuple[int, int] | None = None  # the launch that has ended last, and the step that it had begun here
    timed_launch: int | None = None  # the last one whose first step was reported
    evacuation: Evacuation | None = None  # until it can save

    @property
    def is_idle(self) -> bool:
        return self.launcher_state is LauncherState.IDLE

    @property
    def has_saved(self) -> bool:
        """In this run or launch."""
        return self.acknowledged or Poller.CHECKPOINTER in self.pollers

    @property
    def may_have_lost_a_node(self) -> bool:
        """It has failed or is ending, and a probe is yet to say whether that is why."""
        return self.suspicion is not None and (self.failed_at is not None or self.ending)

    @property
    def reads_notices(self) -> bool:
        return bool(self.pollers & {Poller.STEP, Poller.SCRIPT})


class RepairPhase(Enum):
    """See `core/repair/table.py`. The values are stored, and shown by `status`."""

    DRAINING = "draining"
    SURVEYING = "surveying"
    AWAITING_BUDGET = "awaiting-budget"
    INSPECTING = "inspecting"
    AWAITING_IDLE = "awaiting-idle"
    AWAITING_LINK = "awaiting-link"
    RESETTING = "resetting"
    RELOADING = "reloading"
    REBOOTING = "rebooting"
    VERIFYING = "verifying"
    CLAIMING = "claiming"
    TESTING = "testing"
    RESUMING = "resuming"
    KEEPING_OUT = "keeping-out"
    KEPT_OUT = "kept-out"
    WITHHELD = "withheld"
    CLOSED = "closed"


class Incident(Struct):
    """The faults of one GPU, or of another part of the node, that belong together, and its repair."""

    id: int
    subject: str
    gpu: Gpu | None
    faults: tuple[Fault, ...]  # the first of each code
    last_at: float
    count: int = 1
    shared: bool = False  # several jobs were in the reach of a fault that hits one
    surveying: bool = False  # apart from its phase, for a job that has failed or a fault that reaches further
    phase: RepairPhase = RepairPhase.CLOSED
    withheld_in: RepairPhase = RepairPhase.DRAINING
    drained_at: float | None = None
    drained_by_others: bool = False
    over_budget: bool = False
    uuid: str = ""  # of the GPU that had the fault, which may since have been lost or swapped
    last_known: Reading | None = None  # from before the fault
    before: Reading | None = None  # from before the repair
    peers: tuple[str, ...] = ()  # the addresses of the GPUs that can only be reset with it
    blockers: frozenset[int] = frozenset()  # jobs that have its GPU open without holding it
    rung: Rung | None = None
    failed_rung: Rung | None = None
    held_rung: Rung | None = None  # that is tried again once nothing has the GPU open
    times_held: int = 0
    by_hand: bool = False  # a person has repaired it, and it is only verified
    reset_at: float | None = None
    was_interrupted: bool = False  # a daemon died during its rung, which may have been carried out
    flaw: str = ""  # why the rung that is being tried, or was tried last, is no cure
    advice: str = ""  # what a person can do about that flaw, if not reboot
    settles_at: float | None = None  # until when its verification is tried again
    diagnostic: str = ""  # what DCGM said at its verification
    drain_marks: tuple[str, ...] = ()  # how the drain reasons begin that we may have set for this part
    verdict: str = ""  # why the node must stay out
    quarantined: bool = False  # the verdict outlasts a reboot
    outlasted_maintenance: bool = False  # so a list of nodes that is released again does not mean it
    first_verdict: str = ""  # of a quarantine that a person has tried to end
    was_degraded: bool = field(default=False, name="was_wary")  # the node's score was high before it

    @property
    def part(self) -> str:
        """What its history is kept under."""
        return self.uuid or self.subject

    @property
    def can_wait(self) -> bool:
        return all(fault.diagnosis.can_wait for fault in self.faults if fault.diagnosis.needs_repair)

    @property
    def may_lapse(self) -> bool:
        needs = (fault.diagnosis for fault in self.faults if fault.diagnosis.needs_repair)
        return self.failed_rung is None and all(each.may_lapse for each in needs)

    @property
    def has_nothing_pending(self) -> bool:
        """By its inspection, a reset that can wait would apply nothing."""
        return self.can_wait and not (self.before and self.before.remap_pending)

    @property
    def is_a_failure(self) -> bool:
        """One that counts in a node's history and a fleet's."""
        is_routine = (self.can_wait and self.needs_repair) or self.subject in (MAINTENANCE, ADOPTED)
        return any(fault.diagnosis.is_urgent for fault in self.faults) and not (self.cause.is_synthetic or is_routine)

    @property
    def is_maintenance(self) -> bool:
        """It stands for an evacuation's drain, which an admin has released."""
        return self.subject == MAINTENANCE

    @property
    def is_unclaimed(self) -> bool:
        """The node went down by itself, and whether it is in service is still up to Slurm."""
        return self.faults[0].kind == UNCLEAN_BOOT and self.drained_at is None

    @property
    def is_early(self) -> bool:
        urgent = [fault.diagnosis for fault in self.faults if fault.diagnosis.is_urgent]
        return any(each.early for each in urgent) and all(each.early or each.can_wait for each in urgent)

    @property
    def is_of_memory(self) -> bool:
        return self.gpu is not None and any(fault.diagnosis.memory for fault in self.faults)

    @property
    def strongest(self) -> Fault:
        """The fault that decides what is done."""
        return max(self.faults, key=lambda fault: (fault.diagnosis.remedy.rank, fault.diagnosis.restart.rank))

    @property
    def cause(self) -> Fault:
        """The first of the gravest faults that follow from no other. Applications also fail when their GPU does."""
        roots = [fault for fault in self.faults if _is_root(fault)] or self.faults
        return max(roots, key=lambda fault: (fault.diagnosis.is_urgent, fault.diagnosis.severity.rank))

    @property
    def needs_repair(self) -> bool:
        return self.strongest.diagnosis.needs_repair

    @property
    def remedy(self) -> Remedy:
        return self.strongest.diagnosis.remedy

    @property
    def codes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(fault.label for fault in self.faults))

    @property
    def pci(self) -> str | None:
        """The address of its GPU, also of one that the driver does not list."""
        return self.faults[0].gpu

    @property
    def ports(self) -> tuple[str, ...]:
        return tuple(fault.part for fault in self.faults if fault.diagnosis.remedy is Remedy.AWAIT_LINK)

    @property
    def indexes(self) -> frozenset[int]:
        return self.gpu.indexes() if self.gpu else frozenset()

    @property
    def place(self) -> str:
        fault = replace(self.faults[0], instance=None) if self.pci else self.cause
        return fault.place((self.gpu,) if self.gpu else ())

    @property
    def summary(self) -> str:
        return f"{self.cause.label} on {self.place}: {self.cause.diagnosis.explanation}"


def _is_root(fault: Fault) -> bool:
    diagnosis = fault.diagnosis
    follows = diagnosis.symptom or diagnosis.collateral or diagnosis.severity is Severity.INFO
    return not follows and (diagnosis.culprit is not Culprit.USER or fault.gpu is None)


class Attempt(Struct, frozen=True):
    """One rung that was tried. These outlast reboots, for budgets, probation and the report."""

    part: str
    incident: int
    rung: Rung
    wall: float
    cause: str
    line: str
    by_hand: bool = False
    could_wait: bool = False
    result: str = ""
    cured_wall: float | None = None
    was_degraded: bool = field(default=False, name="was_wary")


class PendingResume(Struct, frozen=True):
    """A resume of ours, which a controller that crashes could still forget."""

    incident: int
    reason: str  # of the drain that it lifted


class RecoveryPhase(Enum):
    """See `core/recovery/table.py`. The values are stored, and shown by `status`."""

    CONSULTING = "consulting"
    RELAUNCHING = "relaunching"
    RECORDING = "recording"
    FENCING = "fencing"
    FOLLOWING = "following"
    NOTIFYING = "notifying"
    GRACE = "grace"
    REQUEUEING = "requeueing"
    SETTLING = "settling"
    SETTING_DOWN = "setting-down"
    AWAITING_DOWN = "awaiting-down"
    EXPEDITING = "expediting"
    FLUSHING = "flushing"
    UNSTICKING = "unsticking"
    KEEPING_OUTPUT = "keeping-output"
    HOLDING_JOB = "parking"
    PLACING = "placing"
    AWAITING_REPAIR = "holding"
    RELEASING = "releasing"
    STARTING = "starting"
    FINISHING = "finishing"
    EXCLUDING_NODE = "shunning"
    CLOSED = "closed"


class RestartReason(Enum):
    """Why a job is restarted."""

    HIT = "hit"
    IN_THE_WAY = "in-the-way"  # of a repair
    EARLY = "early"  # its GPU is getting sick
    TURNED_AWAY = "turned-away"  # it was about to start on a bad GPU
    EVACUATED = "evacuated"  # one of its nodes, for maintenance
    FAILED = "failed"  # without a fault
    TIME_LIMIT = "time-limit"
    REPLACED = "replaced"  # its launcher has replaced dead nodes, which is only recorded


class SaveRequest(Struct, frozen=True):
    """How a job is given the chance to save before it is stopped."""

    grace: float = 0.0
    signal: str | None = None
    to_batch_shell: bool = False
    script_saves: bool = False  # so the end of its steps says nothing about its save
    stands_still: bool = False  # its Checkpointer is asked to save, and to wait at that step
    is_optional: bool = False  # it goes on running unless it does
    may_finish: bool = False  # nothing has asked it to exit, so status 0 means that its work is done


class RestartCount(Struct, frozen=True):
    """Where a job stands against its limits on restarts."""

    without_progress: int = field(default=0, name="fruitless")  # runs in a row, this one included
    watched: bool = False  # we could see its progress, if it made any
    held: bool = False  # it has had its restarts, and is requeued only to be held
    turned_away: int = 0  # times in a row


class Placement(Struct, frozen=True):
    """What we change in a job's record to steer its next start, and must take back."""

    spares: tuple[str, ...] = ()  # that the fence keeps for it
    bad_nodes: tuple[str, ...] = field(default=(), name="shunned")  # that it has just come from
    exclude_node: bool = False
    boosted: bool = False
    nice: int = 0  # from before any boost


class Recovery(Struct):
    """Bringing one run or launch of one job back. Its path so far is `entered`, from which the rest is derived."""

    record: JobRecord  # as it was at the fault
    allocation: Allocation
    launch: int  # that was hit, in a job with a launcher

    node: str
    incident: int
    cause: Fault
    codes: tuple[str, ...]
    place: str
    reason: RestartReason = field(name="occasion")
    drained_at: float | None
    suspect_since: float | None

    save: SaveRequest
    restarts: RestartCount
    placement: Placement

    phase: RecoveryPhase = RecoveryPhase.CLOSED
    entered: dict[RecoveryPhase, float] = field(default_factory=dict)  # each phase's first time
    fenced: bool = False
    kills_working_job: bool = False  # it has not failed, cannot save, and nothing says that it cannot go on
    dependents: tuple[Dependent, ...] = ()  # that are put off until its requeue
    dead_nodes: tuple[str, ...] = ()  # that would keep it COMPLETING
    saving_steps: tuple[str, ...] = ()
    acknowledged: bool = False
    saved_step: int | None = None
    remarks: tuple[str, ...] = ()
    outcome: str = ""
    outcome_code: str = ""
    failure: Failure | None = None
    continuation: int = 0
    reached_step: int | None = None

    @property
    def key(self) -> str:
        return f"{self.record.run}.{self.launch}" if self.launch else self.record.run

    @property
    def fence(self) -> str:
        return fence_name(self.record.run)

    @property
    def takeover_lock(self) -> str:
        return f"{self.fence}-takeover"

    @property
    def relaunch_mark(self) -> str | None:
        """Counts a restart in place against the budget of kills, unless the job has snapshots and so loses little."""
        return f"{self.fence}-relaunch" if self.kills_working_job and not self.restarts.watched else None

    @property
    def in_place(self) -> bool:
        """It is the launcher's to restart, and has not fallen back."""
        has_fallen_back = RecoveryPhase.FENCING in self.entered or RecoveryPhase.FINISHING in self.entered
        return self.reason is RestartReason.REPLACED or (
            RecoveryPhase.CONSULTING in self.entered and not has_fallen_back
        )

    @property
    def requeued_at(self) -> float:
        after = (RecoveryPhase.SETTING_DOWN, RecoveryPhase.EXPEDITING, RecoveryPhase.FLUSHING)
        return min(self.entered.get(phase, math.inf) for phase in after)

    @property
    def has_requeued(self) -> bool:
        return self.requeued_at < math.inf

    @property
    def is_expedited(self) -> bool:
        """It is to start again at the instant that its epilog here ends."""
        return RecoveryPhase.EXPEDITING in self.entered and RecoveryPhase.FLUSHING not in self.entered

    @property
    def deadline(self) -> float:
        """Of a job that is asked to stop. A requeue leaves it no time, even if no grace came before."""
        return self.entered[self.phase] + (0.0 if self.phase is RecoveryPhase.REQUEUEING else self.save.grace)

    @property
    def told_to_stop(self) -> bool:
        """Or its step was killed. Then an exit with 0 does not mean that its work is done."""
        is_told = RecoveryPhase.GRACE in self.entered and (self.acknowledged or not self.save.is_optional)
        return is_told or self.cause.kind == RETURNED_HOST


class NodeState(Struct):
    """The core's whole memory."""

    node: str = ""
    boot: str = ""
    policy: Policy = Policy()
    gpus: tuple[Gpu, ...] = ()
    epoch: float = 0.0  # the wall time at which the core's clock read 0
    paused: bool = False
    cluster_paused: bool = False
    has_drained: bool = False
    pending_resume: PendingResume | None = field(default=None, name="unsaved_lift")
    incident_count: int = 0
    jobs: dict[int, Job] = field(default_factory=dict)
    incidents: dict[str, Incident] = field(default_factory=dict)  # each subject's latest
    recoveries: dict[str, Recovery] = field(default_factory=dict)
    app_errors: dict[str, dict[int, float]] = field(default_factory=dict)  # GPU's UUID, user: the last one's wall time
    attempts: tuple[Attempt, ...] = ()
    put_off: dict[str, Fault] = field(default_factory=dict)  # by address, the GPUs to reset once they are idle
    page_errors: dict[int, tuple[float, int]] = field(default_factory=dict)  # by page: since when, and how many
    offline_pages: tuple[int, ...] = ()
    slowdowns: dict[str, Slowdown] = field(default_factory=dict)  # by the GPU's UUID
    marks: tuple[Mark, ...] = ()
    counts: dict[str, int] = field(default_factory=dict)
    counted_at: dict[str, float] = field(default_factory=dict)
    is_degraded: bool = field(default=False, name="is_wary")  # its health score is high
    site_weight: int | None = None  # its Weight in Slurm, while we have raised that
    has_stopped: bool = False  # in good order
    is_new: bool = False  # the journal is, and the node's Comment in Slurm is yet to be read
    comment_digest: int | None = 0  # of what we have put there
    tested_wall: float = 0.0

    def copy(self) -> "NodeState":
        """Deep enough, because the entries' own fields are only ever replaced."""
        return replace(
            self,
            jobs={key: replace(job) for key, job in self.jobs.items()},
            incidents={key: replace(incident) for key, incident in self.incidents.items()},
            recoveries={key: replace(recovery) for key, recovery in self.recoveries.items()},
        )

    def new_incident(self, fault: Fault) -> Incident:
        """It has the next number, and is not yet among `incidents`."""
        self.incident_count += 1
        gpu = next((gpu for gpu in self.gpus if gpu.pci == fault.gpu), None)
        return Incident(self.incident_count, fault.subject, gpu, (fault,), fault.at, uuid=gpu.uuid if gpu else "")

    def incident_by_id(self, number: int) -> Incident | None:
        return next((incident for incident in self.incidents.values() if incident.id == number), None)

    def open_repairs(self) -> list[Incident]:
        return [each for each in self.incidents.values() if each.phase is not RepairPhase.CLOSED and each.needs_repair]

    def faulty_parts(self) -> list[Incident]:
        """The open repairs that are no drill's."""
        return [incident for incident in self.open_repairs() if not incident.cause.is_drill]

    def recoveries_of(self, job: int) -> list[Recovery]:
        return [recovery for recovery in self.recoveries.values() if recovery.record.id == job]
