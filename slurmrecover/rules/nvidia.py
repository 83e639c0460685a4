"""Turns the NVIDIA driver's kernel messages and Xid codes into faults."""

import re
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from slurmrecover.core.faults import Culprit, Diagnosis, Fault, Remedy

_ADDRESS = r"(?P<pci>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
# Anchored, because other messages quote process names, which users choose.
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)]*\): (?P<code>[0-9]{{1,4}}),")
_LOST = re.compile(
    rf"NVRM: (?:GPU (?:at )?|The NVIDIA GPU ){_ADDRESS}\.\d"
    r"(?::? (?:GPU )?has |\s+NVRM: \(PCI ID: \S+\) installed in this system has\s+NVRM: )fallen off the bus"
)
_RESET_FLAGS = re.compile(r" RST: (Yes|No), D-RST: (Yes|No)\s*$")
_ADVICE = re.compile(r"recovery action changed from .* to 0x([0-9a-f]+) \([^()]*\)\s*$")
_ADVISED = {1: Remedy.RESET_GPU, 2: Remedy.REBOOT, 4: Remedy.RESET_GPU, 6: Remedy.REBOOT, 7: Remedy.REBOOT}

_OFF_THE_BUS, _DOUBLE_BIT, _CONTAINED, _NEW_ADVICE = 79, 48, 94, 154
_UNKNOWN = Diagnosis("an error that slurmrecover has no rule for")
_CORRECTED = Diagnosis("a memory error that the GPU corrected", culprit=Culprit.HARDWARE)


@cache
def catalogue() -> dict[int, Diagnosis]:
    return msgspec.yaml.decode(Path(__file__).with_name("xids.yaml").read_bytes(), type=dict[int, Diagnosis])


def parse_message(message: str) -> Fault | None:
    """`message` is one kernel record's text. The caller adds the source and the time."""
    if found := _XID.match(message):
        code = int(found["code"])
        return Fault("xid", code, _normal(found["pci"]), _diagnose(code, message), message)
    if found := _LOST.match(message):
        return replace(xid_fault(_OFF_THE_BUS, _normal(found["pci"])), line=message)
    return None


def xid_fault(code: int, pci: str) -> Fault:
    return Fault("xid", code, pci, catalogue().get(code, _UNKNOWN))


def ecc_fault(corrected: bool, pci: str) -> Fault:
    return Fault("ECC event", None, pci, _CORRECTED) if corrected else xid_fault(_DOUBLE_BIT, pci)


def _normal(address: str) -> str:
    domain, bus, device = address.lower().split(":")
    return f"{int(domain, 16):04x}:{bus}:{device}"


def _diagnose(code: int, message: str) -> Diagnosis:
    """The line's own flags, and the driver's advice, can ask for more than the code does."""
    diagnosis = catalogue().get(code, _UNKNOWN)
    if code == _CONTAINED and (flags := _RESET_FLAGS.search(message)) and "Yes" in flags.groups():
        return replace(diagnosis, remedy=Remedy.RESET_GPU)
    if code == _NEW_ADVICE and (advice := _ADVICE.search(message)):
        return replace(diagnosis, remedy=_ADVISED.get(int(advice[1], 16), Remedy.NONE))
    return diagnosis
