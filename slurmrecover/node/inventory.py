"""Lists the GPUs from the driver's pages under /proc, which needs no NVML."""

from pathlib import Path

from slurmrecover.core.faults import Gpu
from slurmrecover.errors import SlurmRecoverError


def list_gpus(driver_proc: Path) -> list[Gpu]:
    """In PCI order, and without Slurm's indexes."""
    gpus = [gpu for page in sorted(driver_proc.glob("gpus/*/information")) if (gpu := _read(page))]
    if not gpus:
        raise SlurmRecoverError(
            f"The NVIDIA driver lists no GPU in {driver_proc}/gpus; load the driver, "
            "or try slurmrecover without one: slurmrecover demo"
        )
    return gpus


def _read(page: Path) -> Gpu | None:
    try:
        lines = (line.partition(":") for line in page.read_text(errors="replace").splitlines())
        fields = {key.strip(): value.strip() for key, _, value in lines}
        pci = page.parent.name.lower().rpartition(".")[0]
        return Gpu(pci, fields["GPU UUID"], int(fields["Device Minor"]), fields["Model"], index=None)
    except (OSError, KeyError, ValueError):
        return None


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
