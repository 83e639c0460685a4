"""What went wrong, and what it calls for."""

from enum import Enum

from msgspec import Struct


class Remedy(Enum):
    """From mildest to strongest."""

    NONE = "none"
    RESTART_APP = "restart-app"
    RESET_GPU = "reset-gpu"
    REBOOT = "reboot"
    REPLACE = "replace"

    @property
    def strength(self) -> int:
        return list(Remedy).index(self)


class Culprit(Enum):
    USER = "user"
    HARDWARE = "hardware"
    EITHER = "either"


class Diagnosis(Struct, frozen=True, forbid_unknown_fields=True):
    """What one kind of fault means."""

    explanation: str
    remedy: Remedy = Remedy.NONE
    culprit: Culprit = Culprit.EITHER
    taints: bool = False  # results computed on the GPU may be silently wrong
    memory: bool = False  # a repair must leave no row or page waiting

    @property
    def needs_repair(self) -> bool:
        return self.remedy.strength >= Remedy.RESET_GPU.strength

    @property
    def hits_jobs(self) -> bool:
        return self.needs_repair or (self.remedy is Remedy.RESTART_APP and self.culprit is Culprit.HARDWARE)


class Fault(Struct, frozen=True):
    kind: str
    code: int | None
    pci: str
    diagnosis: Diagnosis
    line: str = ""
    source: str = ""
    at: float = 0.0  # this boot's monotonic clock, as are all times in the core but those named wall
    wall: float = 0.0

    @property
    def label(self) -> str:
        return self.kind if self.code is None else f"Xid {self.code}"

    def wall_time(self, moment: float) -> float:
        return self.wall + moment - self.at


class Gpu(Struct, frozen=True):
    pci: str
    uuid: str
    minor: int
    model: str
    index: int | None  # Slurm's GRES index; None for a GPU that Slurm does not hand out


def gpu_name(gpu: Gpu | None, pci: str) -> str:
    return f"GPU {pci}" if gpu is None or gpu.index is None else f"GPU {gpu.index} ({pci})"
