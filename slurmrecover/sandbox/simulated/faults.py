"""The kernel messages of each named fault, and of a real log replayed as one GPU's."""

import re
from typing import NamedTuple

from slurmrecover.admin.scan.lines import LineFinder
from slurmrecover.config.schema import Rules
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.rules.book import Rulebook
from slurmrecover.sandbox.simulated.gpu import Cure, SimulatedGpu
from slurmrecover.sandbox.simulated.hardware import PORT_ACTIVE, PORT_DOWN

_NO_PROCESS = "pid='<unknown>', name=<unknown>"


def _xid(code: int, text: str) -> str:
    return f"NVRM: Xid (PCI:0000:00:00): {code}, {_NO_PROCESS}, {text}"


_DOUBLE_BIT = _xid(48, "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer.")
_ROW_MARKED = _xid(63, "Row Remapper: New row (0x0000000002a4c100) marked for remapping, reset gpu to activate.")
_CONTAINED = _xid(94, "Contained: SM (0x1). RST: No, D-RST: No")
_LINK_STATUS = "(0x00000001 0x00000000 0x00000000 0x00000000 0x00000000 0x00000000)"
_LINK_DOWN = "NETIR_LINK_DOWN Fatal"
_RESET_ADVISED = _xid(154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")

FAULTS = {
    "contained-ecc": [_DOUBLE_BIT, _ROW_MARKED, _CONTAINED],
    "uncontained-ecc": [_DOUBLE_BIT, _ROW_MARKED, _xid(95, "Uncontained: FBHUB. RST: Yes, D-RST: No")],
    "remap-failure": [
        _DOUBLE_BIT,
        _xid(64, "Row Remapper: Failed to record row (0x0000000002a4c100)."),
        _CONTAINED,
    ],
    "remap-pending": [_ROW_MARKED],
    "off-the-bus": [
        _xid(79, "GPU has fallen off the bus."),
        "NVRM: GPU 0000:00:00.0: GPU has fallen off the bus.",
    ],
    "gsp-timeout": [_xid(119, "Timeout after 6s of waiting for RPC response from GPU0 GSP!")],
    "app-error": [
        _xid(13, "Graphics SM Warp Exception on (GPC 0, TPC 0, SM 0): Out Of Range Address"),
        _xid(31, "Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS faulted @ 0x7f00_00000000."),
        _xid(43, "Ch 00000008"),
    ],
    "ecc-storm": [_xid(92, "High single-bit ECC error rate")] * 200,
    "corrected-ecc": [_xid(92, "High single-bit ECC error rate")],
    "contained-only": [_CONTAINED],
    "channel-timeout": [_xid(8, "Channel 00000010")],
    "sram-threshold": [_DOUBLE_BIT, _xid(172, "SM, Uncorrectable SRAM error")],
    "nvlink-fatal": [_xid(149, f"NETIR Fatal XC0 i0 Link 04 {_LINK_STATUS}"), _RESET_ADVISED],
    "nvlink-dead": [_xid(149, f"{_LINK_DOWN} XC0 i0 Link 00 {_LINK_STATUS}"), _RESET_ADVISED],
    "nvlink-nonfatal": [_xid(145, f"RLW_REMAP Nonfatal XC0 i0 Link 04 {_LINK_STATUS}")],
    "drain-p2p": [_xid(154, "GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)")],
    "nvswitch-fatal": ["nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): 20034, Fatal, Link 12 LTSSM Fault Up"],
    "pcie-fatal": [
        "pcieport 0000:00:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer, (Receiver ID)"
    ],
    "ib-port-down": ["mlx5_core 0000:5e:00.0 mlx5_0: Port: 1 Link DOWN"],
    "ib-port-up": ["mlx5_core 0000:5e:00.0 mlx5_0: Port: 1 Link ACTIVE"],
    "host-memory-corrected": [
        "EDAC MC1: 12 CE memory read error on DIMM_A1 (channel:0 slot:0 page:0x5f3c21 offset:0x40 grain:32 "
        "syndrome:0x0)"
    ],
    "host-memory-sigbus": [
        "mce: Uncorrected hardware memory error in user-access at 5f3c21040",
        "Memory failure: 0x5f3c21: Sending SIGBUS to python3:{pid} due to hardware memory corruption",
        "Memory failure: 0x5f3c21: recovery action for dirty LRU page: Recovered",
    ],
    "amdgpu-uncorrected": [
        "amdgpu 0000:00:00.0: amdgpu: uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
        "amdgpu 0000:00:00.0: amdgpu: GPU reset begin!",
    ],
    "log-flood": ["eth0: dropped a packet that was too long"] * 100_000,
}
# These print nothing, and only telemetry shows them.
AILMENTS = (
    *("overheating", "firmware-drift", "narrow-pcie", "lost-rail", "spare-rows-out"),
    *("stuck-fabric", "corrupt-inforom", "wedged-driver", "mended"),
)

_XID = re.compile(r"NVRM: Xid \([^)]*\): (\d+)")
_XID_ADDRESS = re.compile(r"(?<=NVRM: Xid \()[^)]+")
_FUNCTION = re.compile(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d")
_OTHER_ADDRESS = re.compile(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}(?=\.\d|: )", re.IGNORECASE)


class Fault(NamedTuple):
    """Kernel lines to be played as one GPU's, and how they show."""

    gpu: int
    messages: list[str]
    linger: float  # seconds until the processes that it hits die
    logged: bool
    announced: bool  # by NVML's events
    cure: Cure
    hangs: bool = False  # the rank that it hits does, instead of getting an error


def messages_in(log: str) -> list[str]:
    """The NVIDIA driver's messages and the other faults in a log, without whatever a log tool put before them."""
    rules = Rulebook(Rules())
    messages: list[str] = []
    for line in LineFinder([*rules.keywords, "NVRM:"]).read(log, lambda size: None):
        texts = [text for _, text in line.layout.readings]
        known = (text for text in texts if text.startswith("NVRM:") or rules.read(text))
        messages += filter(None, [next(known, texts[-1] if line.layout.marked else None)])
    if not messages:
        raise SlurmRecoverError(
            "That log has no NVRM: line or other fault to replay; give an excerpt of dmesg or syslog."
        )
    return messages


def readdressed(message: str, gpu: SimulatedGpu, instance: int | None = None) -> str:
    if message.startswith("pcieport "):
        return _FUNCTION.sub(gpu.port, message)
    if not message.startswith(("NVRM:", "nvidia ", "amdgpu ")):
        return message
    inside = "" if instance is None else f" GPU-I:{instance:02}"
    return _XID_ADDRESS.sub(f"PCI:{gpu.pci}{inside}", _OTHER_ADDRESS.sub(gpu.pci, message))


def advice_of(message: str, current: int) -> int:
    found = re.search(r"recovery action changed from .* to 0x(\d)", message)
    return int(found[1]) if found else current


def port_state_of(message: str) -> str | None:
    found = re.search(r": Port: \d+ Link (ACTIVE|DOWN)$", message)
    return {"ACTIVE": PORT_ACTIVE, "DOWN": PORT_DOWN}[found[1]] if found else None


def takes_link_down(message: str) -> bool:
    return _LINK_DOWN in message


def xid_of(message: str) -> int | None:
    if found := _XID.match(message):
        return int(found[1])
    return 79 if "fallen off the bus" in message else None
