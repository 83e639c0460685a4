"""One simulated GPU: who it is, and what each Xid does to it."""

import uuid
from dataclasses import dataclass

MODEL = "Simulated H100 80GB HBM3"
_END_RUNNING_WORK = {13, 31, 43, 48, 62, 79, 94, 95, 140}
_HANG = {119, 120}


@dataclass
class SimulatedGpu:
    gres_index: int
    nvml_index: int
    minor: int
    pci: str
    uuid: str
    corrected_errors: int = 0
    uncorrected_errors: int = 0
    remapped_rows: int = 0
    remap_pending: bool = False
    remap_failed: bool = False
    hung: bool = False
    lost: bool = False
    resets: int = 0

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
        self.lost |= xid == 79
        self.hung |= xid in _HANG
        return xid in _END_RUNNING_WORK

    def reset(self) -> None:
        self.resets += 1
        self.corrected_errors = self.uncorrected_errors = 0
        self.remap_pending = self.hung = False

    def information(self) -> str:
        """The driver's page on this GPU under /proc."""
        return (
            f"Model: \t\t {MODEL}\nGPU UUID: \t {self.uuid}\nBus Type: \t PCIe\n"
            f"Bus Location: \t {self.pci}.0\nDevice Minor: \t {self.minor}\n"
        )


def make_gpus(node: str, count: int) -> list[SimulatedGpu]:
    """In GRES order. The three numberings differ, so that code which confuses them hits the wrong GPU."""
    gpus = []
    for gres_index in range(count):
        nvml_index = (gres_index + 1) % count
        identity = uuid.uuid5(uuid.NAMESPACE_DNS, f"{node}-{gres_index}")
        pci = f"0000:{0x1A + 0x0D * nvml_index:02x}:00"
        gpus.append(SimulatedGpu(gres_index, nvml_index, gres_index + 2, pci, f"GPU-{identity}"))
    return gpus
