"""The files that stand in for one node's /dev, /sys and the driver's pages under /proc."""

import os
from pathlib import Path

from slurmrecover.sandbox.gpu import SimulatedGpu

BOOT_ID = "boot_id"
PAGE_FLAGS = "kpageflags"
SOFT_OFFLINE = "sys/devices/system/memory/soft_offline_page"
PORT_ACTIVE, PORT_DOWN = "4: ACTIVE\n", "1: DOWN\n"
_PORT_STATE = "sys/class/infiniband/mlx5_0/ports/1/state"
_DRIVER_VERSION = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.124.06  Wed Feb 26 02:12:04 UTC 2025\n"


def lay_out(folder: Path, node: str, gpus: list[SimulatedGpu], amd: bool) -> None:
    """What no boot changes."""
    for name in ("dev", "sys/module", "sys/bus/pci/devices", Path(SOFT_OFFLINE).parent):
        (folder / name).mkdir(parents=True)
    for name in ("kmsg", SOFT_OFFLINE):
        os.mkfifo(folder / name, 0o600)
    (folder / BOOT_ID).touch()
    _write(folder / "sys/class/dmi/id/product_name", "Simulated GPU Server\n")
    _write(folder / "sys/class/dmi/id/product_serial", f"SIM-{node.upper()}\n")
    if not amd:
        _write(folder / "proc/version", _DRIVER_VERSION)
    for gpu in gpus:
        if amd:
            (folder / f"sys/bus/pci/drivers/amdgpu/{gpu.pci}.0/drm/renderD{128 + gpu.minor}").mkdir(parents=True)
        else:
            device_file(folder, gpu).touch()
        device = folder / f"sys/devices/pci0000:00/{gpu.port}/{gpu.pci}.0"
        device.mkdir(parents=True)
        (folder / f"sys/bus/pci/devices/{gpu.pci}.0").symlink_to(Path("../../..", *device.parts[-4:]))
        _write(folder / f"sys/bus/pci/slots/{gpu.place + 1}/address", f"{gpu.pci}\n")
        for instance, (_, minor) in gpu.capabilities().items():
            access = folder / f"proc/capabilities/gpu{gpu.minor}/mig/gi{instance}/ci0/access"
            _write(access, f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\n")


def device_file(folder: Path, gpu: SimulatedGpu) -> Path:
    return folder / f"dev/nvidia{gpu.minor}"


def show_gpus(folder: Path, gpus: list[SimulatedGpu]) -> None:
    for gpu in gpus:
        _write(folder / f"proc/gpus/{gpu.pci}.0/information", gpu.information())


def set_port_state(folder: Path, state: str) -> None:
    _write(folder / _PORT_STATE, state)


def _write(path: Path, text: str) -> None:
    """Nobody sees half of a kernel's page."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)
