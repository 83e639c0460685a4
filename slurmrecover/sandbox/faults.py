"""The kernel messages of each named fault, and of a real log replayed as one GPU's."""

import re

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.text import decode

_NO_PROCESS = "pid='<unknown>', name=<unknown>"


def _xid(code: int, text: str) -> str:
    return f"NVRM: Xid (PCI:0000:00:00): {code}, {_NO_PROCESS}, {text}"


_DOUBLE_BIT = _xid(48, "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer.")
_ROW_MARKED = _xid(63, "Row Remapper: New row (0x0000000002a4c100) marked for remapping, reset gpu to activate.")
_CONTAINED = _xid(94, "Contained: SM (0x1). RST: No, D-RST: No")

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
}

_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]|\0")
_XID = re.compile(r"NVRM: Xid \([^)]*\): (\d+)")
_XID_ADDRESS = re.compile(r"(?<=NVRM: Xid \()[^ )]+")
_OTHER_ADDRESS = re.compile(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}(?=\.\d|: )", re.IGNORECASE)


def driver_messages(log: bytes) -> list[str]:
    """The NVIDIA driver's messages in a log, without whatever a log tool put before them."""
    lines = _COLOURS.sub("", decode(log, errors="replace")).splitlines()
    messages = [line[line.index("NVRM:") :].rstrip() for line in lines if "NVRM:" in line]
    if not messages:
        raise SlurmRecoverError("That log has no NVRM: line to replay; give an excerpt of dmesg or syslog.")
    return messages


def readdressed(message: str, pci: str) -> str:
    return _XID_ADDRESS.sub(f"PCI:{pci}", _OTHER_ADDRESS.sub(pci, message))


def xid_of(message: str) -> int | None:
    if found := _XID.match(message):
        return int(found[1])
    return 79 if "fallen off the bus" in message else None
