"""Jobs and nodes as Slurm's controller describes them, and what may be done with them."""

import re
from collections.abc import Iterable
from enum import Enum

from msgspec import Struct

REASON_PREFIX = "slurmrecover:"
EVACUATED_PREFIX = "evacuated:"  # which a repair takes for someone else's drain, and so never lifts
NOT_RESPONDING = "Not responding"  # Slurm's own reason, with which a node comes back by ReturnToService
REBOOTED = "Node unexpectedly rebooted"
DOWN_BY_SLURM = (NOT_RESPONDING, REBOOTED)
TOP_PRIORITY = 4294967293
PUT_OFF_MARK = 997  # the begin times that we set are its multiples
_FAILURE_REASONS = {"NonZeroExitCode", "JobLaunchFailure", "RaisedSignal", "OutOfMemory"}
_HOLD = "slurmrecover-maintenance-"
_FENCE = re.compile(r"slurmrecover-[0-9]+-[0-9]+")
_KILL = re.compile(rf"({_FENCE.pattern})(?:-relaunch)?")


class JobRecord(Struct, frozen=True):
    """A job, as `squeue` shows it."""

    id: int
    target: str  # how commands must name it: the bare id of an array's last task means the whole array
    name: str
    state: str
    reason: str
    restarts: int
    uid: int
    partition: str
    node_list: str
    requeueable: bool
    batch: bool
    step_failed: bool
    priority: int
    nice: int
    started_wall: float | None
    comment: str
    admin_comment: str
    reservation: str = ""
    node_count: int = 0  # while it is COMPLETING, of those left, which 25.11's node list does not always show
    gid: int | None = None
    output_paths: tuple[str, ...] = ()  # of its batch script, if the backend has them
    user: str = ""
    account: str = ""
    batch_host: str = ""  # where its script runs. Of a heterogeneous job, only the leader has one.

    @property
    def whole(self) -> str:
        """The name of all that is requeued with it: of a heterogeneous job, the leader's id."""
        return self.target.partition("+")[0]

    @property
    def run(self) -> str:
        """The same on each node of this run."""
        return f"{self.whole if '+' in self.target else self.id}-{self.restarts}"

    def shows_boost(self, own_nice: int) -> bool:
        """Taking it back needs two calls, of which the second restores the Nice that it erased."""
        return self.priority == TOP_PRIORITY or self.nice == 0 < own_nice

    @property
    def running(self) -> bool:
        return self.state in ("RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "SIGNALING", "RESIZING")

    @property
    def completing(self) -> bool:
        return self.state == "COMPLETING"

    @property
    def has_timed_out(self) -> bool:
        return self.state == "TIMEOUT" or (self.completing and self.reason == "TimeLimit")

    @property
    def holds_nodes(self) -> bool:
        return self.running or self.completing

    @property
    def pending(self) -> bool:
        return self.state == "PENDING"

    @property
    def queued(self) -> bool:
        return self.pending or self.state in ("REQUEUED", "EXPEDITING", "REQUEUE_HOLD", "SPECIAL_EXIT")


class RunLimits(Struct, frozen=True):
    """When a job's run must end, or how it has."""

    seconds: float | None = None
    seconds_left: float | None = None
    is_preempted: bool = False  # its end is then that of the grace time, and not of its limit
    status: int = 0  # of its script, as a shell has it


def fence_name(run: str) -> str:
    return f"slurmrecover-{run}"


def dead_node_mark(run: str) -> str:
    """A reservation, since 22.05 may refuse all changes to the record of a job that has lost a node."""
    return f"{fence_name(run)}-dead-node"


def repair_guard(node: str) -> str:
    """Keeps jobs off a node during a reset, a reload or a test."""
    return f"slurmrecover-repair-{node}"


def is_repair_guard(reservation: str) -> bool:
    return reservation.startswith(repair_guard(""))


def maintenance_hold(node: str, reason: str) -> str:
    """Keeps an evacuated node out whose drain is another's, and so may be lifted at any time."""
    words = re.sub(r"[^A-Za-z0-9.-]+", "_", reason)[:100]
    return f"{_HOLD}{node}:{words}"


def maintenance_holds(reservations: Iterable[str]) -> list[tuple[str, str, str]]:
    """Each one's name, its node, and the drain reason that it stands for."""
    parts = ((name, *name.removeprefix(_HOLD).partition(":")) for name in reservations if name.startswith(_HOLD))
    return [(name, node, f"{EVACUATED_PREFIX} {words.replace('_', ' ').strip()}") for name, node, _, words in parts]


def is_dead_node_mark(reservation: str) -> bool:
    return is_ours(reservation) and reservation.endswith("-dead-node")


def is_fence(reservation: str) -> bool:
    return bool(_FENCE.fullmatch(reservation))


def is_ours(reservation: str) -> bool:
    return reservation.startswith("slurmrecover-")


def runs_in_recovery(reservations: Iterable[str]) -> set[str]:
    """The fences of the jobs that count against the budget of kills."""
    return {found[1] for name in reservations if (found := _KILL.fullmatch(name))}


class Reservation(Struct, frozen=True):
    node_list: str
    starts_wall: float = 0.0
    ends_wall: float = 0.0
    flags: frozenset[str] = frozenset()


class Dependent(Struct, frozen=True):
    """A pending job that waits for another's end."""

    target: str
    dependency: str
    begins_wall: float | None

    @property
    def is_put_off(self) -> bool:
        """By the recovery of another job that it waits for, which knows its own begin time."""
        return self.begins_wall is not None and self.begins_wall % PUT_OFF_MARK == 0


class OutputFiles(Struct, frozen=True):
    """Where Slurm writes a batch script's output. The owner chose these paths, so only the owner opens them."""

    uid: int
    paths: tuple[str, ...]
    gid: int | None = None


class JobOutcome(Enum):
    """What has become of the run that a fault hit."""

    RUNNING = "running"
    FAILED = "failed"
    REQUEUED = "requeued"
    UNCLEAR = "unclear"
    ENDED = "ended"


def job_outcome(record: JobRecord | None, attempt: int, told_to_stop: bool) -> JobOutcome:
    if record is None:
        return JobOutcome.ENDED
    if record.restarts > attempt:
        return JobOutcome.REQUEUED
    if record.running:
        return JobOutcome.RUNNING
    # From 23.02 a signal follows, as in RaisedSignal:6(Aborted).
    if record.state == "FAILED" or (record.completing and record.reason.partition(":")[0] in _FAILURE_REASONS):
        return JobOutcome.FAILED
    # COMPLETING hides whether the job was cancelled or exited with 0, and a requeue would undo a cancel.
    if record.completing and record.reason == "None":
        return JobOutcome.UNCLEAR
    if record.state == "COMPLETED" and (told_to_stop or record.step_failed):
        return JobOutcome.FAILED
    return JobOutcome.ENDED


class NodeRecord(Struct, frozen=True):
    """One node, as `sinfo` shows it."""

    out_of_service: bool
    reason: str
    partitions: tuple[str, ...]
    rebooting: bool = False  # someone has asked Slurm for a reboot, which is not over
    weight: int = 1
    is_idle: bool = False
    is_completing: bool = False
    gpus: int = 0
    gpus_in_use: int = 0
    shares_in_use: int = 0  # shards, or percents of MPS
    features: frozenset[str] = frozenset()
    is_allocated: bool = False
    is_promised: bool = False  # to a job that is yet to start, or to a reservation
    comment: str = ""
    reason_time: str = ""

    @property
    def drain_id(self) -> str:
        """It begins with the reason, and changes when the same one is given again."""
        return f"{self.reason} [{self.reason_time}]"

    @property
    def is_evacuated(self) -> bool:
        return self.out_of_service and self.reason.startswith(EVACUATED_PREFIX)

    @property
    def ours(self) -> bool:
        return self.out_of_service and self.reason.startswith(REASON_PREFIX)


class NodeGroup(Struct, frozen=True):
    """Nodes that are alike, as far as being out of service goes."""

    names: tuple[str, ...]
    has_gpus: bool
    out_of_service: bool
    reason: str
    since_wall: float | None = None  # when that reason was given
    user: str = ""  # who gave it
    flags: frozenset[str] = frozenset()  # the words of its state, such as idle and drain
    comment: str = ""


class Slurmd(Struct, frozen=True):
    """Where a node's slurmd listens, and what the controller makes of it."""

    node: str
    address: str
    port: int
    is_responding: bool = True
    is_completing: bool = False
    is_down: bool = False
    reason: str = ""


class Resources(Struct, frozen=True):
    gpus: dict[str, int] = {}  # by type; "" counts them all


class Demands(Struct, frozen=True):
    """What a job asks of each of its nodes, for a question to the scheduler."""

    options: tuple[str, ...] = ()  # as sbatch takes them
    constraint: str = ""
    account: str = ""
    nodes: int = 0  # of a heterogeneous job, this component's
    segment: int = 0
    time_limit: float | None = None
    deadline_wall: float | None = None


class Allocation(Struct, frozen=True):
    """A running job's share of one node, and its demands on a replacement."""

    nodes: tuple[str, ...]
    gpus: frozenset[int] | None = None  # None once the job is COMPLETING: Slurm no longer says
    share: Resources = Resources()
    required: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    expedited: bool = False  # sbatch --requeue=expedite: Slurm puts no hold on it after a requeue
    demands: Demands = Demands()
    mail_user: str = ""  # if it has asked for any mail


class Forecast(Struct, frozen=True):
    """The scheduler's answer to where and when a job would start."""

    nodes: tuple[str, ...]
    is_on_time: bool  # as early as it was asked for
