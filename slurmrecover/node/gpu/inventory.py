"""Lists the GPUs from the driver's pages under /proc and from sysfs, which needs no NVML."""

import re
from concurrent import futures
from pathlib import Path

from msgspec.structs import replace

from slurmrecover.config.schema import Gpus, Paths
from slurmrecover.core.model.faults import Gpu, Instance
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.sysfs import read_text
from slurmrecover.system.event_loop import start_thread

_FUNCTION = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_listings: dict[Paths, futures.Future[list[Gpu]]] = {}


class NoGpuError(SlurmRecoverError):
    pass


class DriverHungError(SlurmRecoverError):
    pass


def list_gpus(paths: Paths, timeout: float = Gpus().read_timeout) -> list[Gpu]:
    """In PCI order, and without Slurm's indexes. A GPU's page takes the driver's lock, which may never be free."""
    if paths not in _listings or _listings[paths].done():  # one that hangs is not joined by another
        _listings[paths] = start_thread(lambda: _list(Path(paths.driver_proc), Path(paths.sysfs)))
    try:
        return _listings[paths].result(timeout)
    except futures.TimeoutError:
        raise DriverHungError(
            f"The NVIDIA driver did not list its GPUs within {timeout:g} s; reboot the node."
        ) from None


def _list(driver_proc: Path, sysfs: Path) -> list[Gpu]:
    gpus = [gpu for page in sorted(driver_proc.glob("gpus/*/information")) if (gpu := _read(page, sysfs))]
    gpus = gpus or [_read_amd(node, sysfs) for node in sorted(sysfs.glob("bus/pci/drivers/amdgpu/*/drm/renderD*"))]
    if not gpus:
        raise NoGpuError(
            f"The NVIDIA driver lists no GPU in {driver_proc}/gpus, nor amdgpu in {sysfs}; load the driver, "
            "or try slurmrecover without one: slurmrecover demo"
        )
    return [replace(gpu, slot=slot_of(gpu, sysfs)) for gpu in gpus]


def gpus_in_pci_order(paths: Paths) -> tuple[Gpu, ...]:
    """Where no daemon knows Slurm's numbers. A node may have none."""
    try:
        gpus = list_gpus(paths)
    except NoGpuError:
        return ()
    return tuple(replace(gpu, index=index) for index, gpu in enumerate(gpus))


def _read(page: Path, sysfs: Path) -> Gpu | None:
    function = page.parent.name.lower()
    try:
        fields = _fields(page)
        minor = int(fields["Device Minor"])
        instances = _instances(page.parents[2] / f"capabilities/gpu{minor}/mig")
        pci, bridges = function.rpartition(".")[0], _bridges(function, sysfs)
        return Gpu(pci, fields["GPU UUID"], minor, fields["Model"], None, instances, bridges)
    except (OSError, KeyError, ValueError):
        return None


def _read_amd(render_node: Path, sysfs: Path) -> Gpu:
    device = render_node.parents[1]

    def attribute(name: str, default: str) -> str:
        return read_text(device / name) or default

    if (mode := attribute("current_compute_partition", "SPX")) != "SPX":
        raise SlurmRecoverError(
            f"The AMD GPU {device.name} is partitioned ({mode}), and its partitions cannot be told apart; put it "
            "into SPX mode, or use only slurmrecover scan on this node."
        )
    pci, minor = device.name.rpartition(".")[0], int(render_node.name.removeprefix("renderD"))
    identity, model = attribute("unique_id", pci), attribute("product_name", "AMD GPU")
    return Gpu(pci, identity, minor, model, None, bridges=_bridges(device.name, sysfs), amd=True)


def _bridges(function: str, sysfs: Path) -> tuple[str, ...]:
    return tuple(filter(_FUNCTION.fullmatch, (sysfs / "bus/pci/devices" / function).resolve().parent.parts))


def _instances(folder: Path) -> tuple[Instance, ...]:
    pages = folder.glob("gi*/ci*/access")
    found = (Instance(int(page.parts[-3][2:]), int(_fields(page)["DeviceFileMinor"])) for page in pages)
    return tuple(sorted(found, key=lambda instance: instance.minor))


def _fields(page: Path) -> dict[str, str]:
    lines = (line.partition(":") for line in page.read_text(errors="replace").splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def slot_of(gpu: Gpu, sysfs: Path) -> str | None:
    """The firmware's name for the slot of the GPU, or of the nearest bridge above it that has one."""
    slots = {read_text(page): page.parent.name for page in sysfs.glob("bus/pci/slots/*/address")}
    places = (gpu.pci, *(bridge.rpartition(".")[0] for bridge in reversed(gpu.bridges)))
    return next((slots[place] for place in places if place in slots), None)
