import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmrecover.core.faults import Remedy
from slurmrecover.node.kernel_log import KernelLog
from slurmrecover.rules.nvidia import parse_message

XID = "NVRM: Xid (PCI:0000:3b:00): "


@pytest.mark.parametrize(
    ("message", "code", "pci", "remedy"),
    [
        ("NVRM: Xid (0000:03:00): 48, An uncorrectable double bit error", 48, "0000:03:00", Remedy.RESET_GPU),
        ("NVRM: Xid (PCI:000F:2D:00): 119, pid=1, name=a b, Timeout", 119, "000f:2d:00", Remedy.RESET_GPU),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, RST: No, D-RST: No", 94, "0000:3b:00", Remedy.RESTART_APP),
        (f"{XID}94, Contained: SM (0x1). RST: No, D-RST: Yes", 94, "0000:3b:00", Remedy.RESET_GPU),
        (f"{XID}94, pid=1, name= RST: Yes, D-RST, x. RST: No, D-RST: No", 94, "0000:3b:00", Remedy.RESTART_APP),
        (f"{XID}154, GPU recovery action changed from 0x0 (None) to 0x2 (Reboot)", 154, "0000:3b:00", Remedy.REBOOT),
        (f"{XID}154, GPU recovery action changed from 0x1 (Reset) to 0x0 (None)", 154, "0000:3b:00", Remedy.NONE),
        (f"{XID}45, pid=2, name=x, Ch 00000001 caused by previous Xid 95", 45, "0000:3b:00", Remedy.NONE),
        (f"{XID}999, something new", 999, "0000:3b:00", Remedy.NONE),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", 79, "0000:3b:00", Remedy.REBOOT),
        (
            "NVRM: The NVIDIA GPU 0000:3b:00.0\nNVRM: (PCI ID: 10de:2330) installed in this system has\n"
            "NVRM: fallen off the bus and is not responding to commands.",
            *(79, "0000:3b:00", Remedy.REBOOT),
        ),
    ],
)
def test_messages(message, code, pci, remedy):
    fault = parse_message(message)

    assert (fault.code, fault.pci, fault.diagnosis.remedy) == (code, pci, remedy)


@given(st.text(min_size=1).filter(lambda text: not text.startswith("NVRM")))
def test_a_quoted_xid_line_is_no_fault(before):
    assert parse_message(f"{before}{XID}79, GPU has fallen off the bus.") is None


@given(st.text())
def test_a_process_name_cannot_change_an_applications_xid(name):
    fault = parse_message(f"{XID}13, pid=1, name={name}, Graphics Exception")

    assert (fault.code, fault.diagnosis.hits_jobs) == (13, False)


@pytest.fixture
def kernel(tmp_path):
    os.mkfifo(tmp_path / "kmsg")
    with open(tmp_path / "kmsg", "r+b", buffering=0) as writer:
        yield writer


def test_only_new_records_of_the_kernel_itself_are_read(kernel):
    log = KernelLog(kernel.name, cursor=5)
    kernel.write(b"4,5,1,-;seen before\n12,6,1,-;forged\n4,7,1,-,caller=T1;a;b\\x0ac\n SUBSYSTEM=pci\n3,8,1,-;ha")
    assert [record.text for record in log.read()] == ["a;b\nc"]

    kernel.write(b"lf \xff\n")
    assert [record.text for record in log.read()] == ["half \ufffd"]
    assert log.cursor == 8


@pytest.mark.parametrize("drift", [-3600, 3600])
def test_a_drifted_log_clock_cannot_move_a_fault_out_of_the_time_between_two_reads(kernel, drift):
    log = KernelLog(kernel.name, cursor=-1)
    before = time.monotonic()
    assert list(log.read()) == []
    kernel.write(b"4,1,%d,-;text\n" % max(0, (before + drift) * 1e6))

    [record] = log.read()
    assert before <= record.at <= time.monotonic()
