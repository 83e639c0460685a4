"""One simulated GPU: who it is, and what each Xid does to it."""

import uuid
from dataclasses import dataclass

MODEL = "Simulated H100 80GB HBM3"
_END_RUNNING_WORK = {8, 13, 31, 43, 48, 62, 79, 94, 95, 140}
CONTAINED = {8, 13, 31, 43, 48, 94}  # within one MIG instance
_FIRST_INSTANCE = 7
_HANG = {119, 120}


@dataclass
class SimulatedGpu:
    place: int  # in gres.conf, and so its GRES index unless it is cut into MIG instances
    nvml_index: int
    minor: int
    pci: str
    uuid: str
    instances: int = 0
    corrected_errors: int = 0
    uncorrected_errors: int = 0
    remapped_rows: int = 0
    remap_pending: bool = False
    remap_failed: bool = False
    sram_worn_out: bool = False
    recovery_action: int = 0
    hung: bool = False
    stuck_calls: int = 0  # of NVML, since it hung
    lost: bool = False
    resets: int = 0

    @property
    def gres_indexes(self) -> range:
        each = self.instances or 1
        return range(self.place * each, (self.place + 1) * each)

    @property
    def pair(self) -> int:
        """Two GPUs share a PCIe port and an NVLink bridge."""
        return self.place // 2

    @property
    def port(self) -> str:
        return f"0000:00:01.{self.pair}"

    def instance_id(self, gres_index: int) -> int | None:
        return _FIRST_INSTANCE + self.gres_indexes.index(gres_index) if self.instances else None

    def capabilities(self) -> dict[int, tuple[int, int]]:
        """For each instance, the minors of its GPU instance and its compute instance, as the driver numbers them."""
        ids = range(_FIRST_INSTANCE, _FIRST_INSTANCE + self.instances)
        return {each: (first := 135 * self.minor + 9 * each + 3, first + 1) for each in ids}

    def suffer(self, xid: int) -> bool:
        """Returns whether the processes on this GPU die of it."""
        if xid in (48, 140):
            self.uncorrected_errors += 1
        elif xid == 92:
            self.corrected_errors += 1000
        elif xid == 63:
            self.remapped_rows += 1
            self.remap_pending = True
        self.remap_failed |= xid == 64
        self.sram_worn_out |= xid == 172
        self.lost |= xid == 79
        self.hung |= xid in _HANG
        return xid in _END_RUNNING_WORK

    def reset(self) -> None:
        self.resets += 1
        self.corrected_errors = self.uncorrected_errors = self.recovery_action = 0
        self.remap_pending = self.hung = False

    def information(self) -> str:
        """The driver's page on this GPU under /proc."""
        return (
            f"Model: \t\t {MODEL}\nGPU UUID: \t {self.uuid}\nBus Type: \t PCIe\n"
            f"Bus Location: \t {self.pci}.0\nDevice Minor: \t {self.minor}\n"
        )


def make_gpus(node: str, count: int, instances: int) -> list[SimulatedGpu]:
    """In GRES order. The three numberings differ, so that code which confuses them hits the wrong GPU."""
    gpus = []
    for place in range(count):
        nvml_index = (place + 1) % count
        identity = uuid.uuid5(uuid.NAMESPACE_DNS, f"{node}-{place}")
        pci = f"0000:{0x1A + 0x0D * nvml_index:02x}:00"
        gpus.append(SimulatedGpu(place, nvml_index, place + 2, pci, f"GPU-{identity}", instances))
    return gpus
