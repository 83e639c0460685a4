"""What went wrong, where, and what it calls for."""

from enum import Enum
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

UNKNOWN_GPU = "unknown"  # for a line that gives no address
DRILL, HANG, FAILURE, TIME_LIMIT = "drill", "hang", "failure", "time-limit"
DEAD_NODE, RETURNED_HOST, LAUNCHER, UNCLEAN_BOOT = "dead-node", "returned-host", "launcher", "unclean-boot"
ADOPTED = "node"  # a drain of ours whose record is lost
SITE, EVACUATION, MAINTENANCE = "site", "evacuation", "maintenance"  # a check's finding; a job's move; a node's return


class _Ranked(Enum):
    """Its members are in ascending order."""

    @cached_property
    def rank(self) -> int:
        return list(type(self)).index(self)


class Remedy(_Ranked):
    """What a fault calls for. A rule's `action` in the config."""

    NONE = "none"
    RESET_WHEN_IDLE = "reset-when-idle"
    RESTART_APP = "restart-app"
    AWAIT_LINK = "await-link"
    RESET_GPU = "reset-gpu"
    REBOOT = "reboot"
    DRAIN = "drain"
    REPLACE = "replace"


class Rung(_Ranked):
    """The repairs that need no person, mildest first."""

    RESET = "reset"
    RELOAD = "reload"
    REBOOT = "reboot"


class Severity(_Ranked):
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    FATAL = "fatal"


class Scope(Enum):
    """What a fault can reach."""

    PROCESS = "process"
    MIG_INSTANCE = "mig-instance"
    GPU = "gpu"
    NVLINK_DOMAIN = "nvlink-domain"
    NODE = "node"


class Culprit(Enum):
    USER = "user"
    HARDWARE = "hardware"
    EITHER = "either"


class Restart(_Ranked):
    """Which of the jobs in a fault's scope are restarted. Each includes those before it."""

    NONE = "none"
    FAILED = "failed"
    MULTI_NODE = "multi-node"
    ALL = "all"


class Diagnosis(Struct, frozen=True, omit_defaults=True):
    """What one kind of fault means."""

    explanation: str
    severity: Severity = Severity.WARNING
    scope: Scope = Scope.GPU
    culprit: Culprit = Culprit.EITHER
    remedy: Remedy = Remedy.NONE
    restart: Restart = Restart.NONE
    taints: bool = False  # results computed on the GPU may be silently wrong
    memory: bool = False  # a repair must leave no row or page waiting
    symptom: bool = False  # it follows from another fault of the same part
    collateral: bool = False  # it follows from a fault of any part
    can_wait: bool = False  # its repair gives way to any job
    may_lapse: bool = False  # the driver withdraws this advice if an idle GPU was enough
    early: bool = False  # the part still works, so a job is moved only if that costs it nothing
    is_rechecked: bool = False  # by the site's check that has found it

    @property
    def needs_repair(self) -> bool:
        return self.remedy.rank > Remedy.RESTART_APP.rank

    @property
    def hits_jobs(self) -> bool:
        return self.restart.rank > Restart.FAILED.rank

    @property
    def is_urgent(self) -> bool:
        return self.needs_repair or self.hits_jobs

    def disarmed(self) -> "Diagnosis":
        return replace(self, remedy=Remedy.NONE, restart=Restart.NONE, taints=False)


# A machine check is how a memory error arrives, so both belong to one incident.
_SUBJECTS = {"mce": "host-memory"}
_PLACES = {
    "host-memory": "host memory",
    "gpu-driver": "the GPU driver",
    "iommu": "the IOMMU",
    "mce": "a processor",
    "network": "the network",
    "pcie": "the PCIe bus",
    "sxid": "the NVSwitch",
    "storage": "storage",
    "check": "the node",
    DRILL: "a fake GPU",
    HANG: "the node",
    FAILURE: "the node",
    TIME_LIMIT: "the node",
    DEAD_NODE: "another node",
    RETURNED_HOST: "another node",
    LAUNCHER: "the node",
    UNCLEAN_BOOT: "the node",
    SITE: "the node",
    EVACUATION: "a node",
    MAINTENANCE: "the node",
}


class Fault(Struct, frozen=True, omit_defaults=True):
    """One message or reading that a rule has matched."""

    kind: str
    name: str  # of its rule
    diagnosis: Diagnosis
    code: int | None = None
    pci: str | None = None  # of the device that the line names
    gpu: str | None = None  # the address of the GPU that suffers it
    instance: int | None = None  # its MIG instance
    part: str = ""  # a port, disk, memory module or PCI function
    pid: int | None = None  # only where the kernel names the process that it kills
    job: int | None = None  # of that process: 0 if it has none, None if it was gone
    peers: tuple[str, ...] | None = None  # the GPU's NVLink domain; None if unknown
    escalation: Diagnosis | None = None  # what it means once it is confirmed, or seen across users
    confirms: int | None = None  # the code of a Nonfatal Xid for which the driver has ended the application
    nodes: tuple[str, ...] = ()  # of the job's other nodes, those that have died
    has_batch_host: bool = False  # it is the first of those
    line: str = ""
    source: str = ""
    at: float = 0.0  # this boot's monotonic clock, as are all times in the core but those named wall
    again: float = 0.0  # its last repeat
    wall: float = 0.0

    @property
    def label(self) -> str:
        return self.name if self.code is None else f"{'SXid' if self.kind == 'sxid' else 'Xid'} {self.code}"

    @property
    def subject(self) -> str:
        """Faults of one subject can be one incident."""
        if self.is_synthetic:
            return f"{self.kind} {self.job}"
        return self.gpu or (
            f"{SITE} {self.name} {self.part}" if self.kind == SITE else _SUBJECTS.get(self.kind, self.kind)
        )

    @property
    def is_drill(self) -> bool:
        return self.kind == DRILL

    @property
    def is_asked(self) -> bool:
        """By a person's command."""
        return self.kind in (DRILL, EVACUATION, MAINTENANCE)

    @property
    def is_synthetic(self) -> bool:
        """It hits one named job, and no part of this node."""
        return self.kind in (DRILL, HANG, FAILURE, TIME_LIMIT, DEAD_NODE, RETURNED_HOST, LAUNCHER, EVACUATION)

    @property
    def is_owners_request(self) -> bool:
        """A user has raised it, or asked for it. It gets no fence and no priority, which a user could not take."""
        return self.is_synthetic and not (
            self.diagnosis.needs_repair or self.is_of_another_node or self.kind == EVACUATION
        )

    @property
    def is_of_another_node(self) -> bool:
        return self.kind in (DEAD_NODE, RETURNED_HOST)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for a repeat. NVML gives a code alone, so the log's line for the same code may still say more."""
        meaning = self.diagnosis.explanation, self.diagnosis.remedy, self.diagnosis.restart
        return self.name, meaning, self.gpu, self.instance, self.part, self.pid, self.confirms

    @property
    def latest(self) -> float:
        return max(self.at, self.again)

    def wall_time(self, moment: float) -> float:
        return self.wall + moment - self.at

    def place(self, gpus: tuple["Gpu", ...]) -> str:
        if self.gpu is None:
            place, detail = _PLACES.get(self.kind, "the host"), self.part or self.pci
            return f"{place} ({detail})" if detail else place
        if self.gpu == UNKNOWN_GPU:
            return "a GPU without an address"
        index = next((gpu.index for gpu in gpus if gpu.pci == self.gpu), None)
        name = f"GPU {self.gpu}" if index is None else f"GPU {index} ({self.gpu})"
        return name if self.instance is None else f"MIG instance {self.instance} of {name}"


class Instance(Struct, frozen=True):
    """A compute instance of a GPU in MIG mode, which Slurm hands out as a GPU of its own."""

    id: int  # of its GPU instance, as in an Xid line
    minor: int  # of its file in /dev/nvidia-caps
    index: int | None = None


class Gpu(Struct, frozen=True):
    """One GPU, under each of the names that the kernel, NVML and Slurm have for it."""

    pci: str
    uuid: str
    minor: int
    model: str
    index: int | None  # Slurm's GRES index; None for a GPU that Slurm does not hand out whole
    instances: tuple[Instance, ...] = ()
    bridges: tuple[str, ...] = ()  # the PCI functions above it
    amd: bool = False  # its minor is then that of /dev/dri/renderD, and only the kernel log tells of it
    slot: str | None = None  # as the firmware names it

    def indexes(self, instance: int | None = None) -> frozenset[int]:
        named = [each for each in self.instances if each.id == instance] or self.instances
        return frozenset(index for index in (self.index, *(each.index for each in named)) if index is not None)
