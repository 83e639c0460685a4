"""Writes a central syslog of a GPU cluster: mostly services' chatter, some of which holds the rules' keywords."""

import random
from datetime import datetime, timedelta
from pathlib import Path

HOSTS = 256
CHATTER = {
    "systemd[1]: Started Session {n} of User u{m}.": 90,
    "systemd[1]: session-{n}.scope: Deactivated successfully.": 90,
    "systemd[1]: run-user-{n}.mount: Consumed {m}ms CPU time, 0B memory swap peak.": 60,
    "sshd[{n}]: Accepted publickey for u{m} from 192.0.2.{m} port {n} ssh2: ED25519 SHA256:Zm9vYmFy{n}cXV4cXV1": 70,
    "sshd[{n}]: Received disconnect from 192.0.2.{m} port {n}:11: disconnected by user": 70,
    "sshd[{n}]: pam_unix(sshd:session): session opened for user u{m}(uid={n}) by (uid=0)": 70,
    "slurmd[{m}]: launch task StepId={n}.0 request from UID:{n} GID:{n} HOST:192.0.2.{m} PORT:{n}": 110,
    "slurmstepd[{n}]: task/cgroup: _memcg_initialize: job: alloc={n}MB mem.limit={n}MB memsw.limit=unlimited": 110,
    "CRON[{n}]: (root) CMD (command -v debian-sa1 > /dev/null && debian-sa1 1 1)": 50,
    'dcgm-exporter[{m}]: level=info msg="Collected {m} fields from 8 GPUs" duration={n}us': 60,
    "chronyd[{m}]: Selected source 192.0.2.{m} (time{m}.cluster), offset 0.000{n} s": 20,
    'kernel: [{up}] audit: type=1400 audit({n}.{m}:{n}): apparmor="ALLOWED" operation="open" pid={n} comm="sssd"': 80,
    "kernel: [{up}] [UFW BLOCK] IN=eno1 OUT= SRC=192.0.2.{m} DST=192.0.2.1 LEN=60 TTL=64 ID={n} PROTO=TCP SPT={n}": 70,
    "kernel: [{up}] nvidia-uvm: Loaded the UVM driver, major device number {m}.": 20,
    "kernel: [{up}] python3[{n}]: segfault at 0 ip 00007f{n} sp 00007ffc{n} error 4 in libtorch_cpu.so": 5,
    "kernel: [{up}] Lustre: scratch-OST00{m}-osc: Connection restored to 192.0.2.{m}@o2ib": 5,
    # These hold a keyword, and are no fault.
    "slurmctld[{m}]: error: Nodes gpu{m} not responding": 1,
    "sssd[{m}]: Connection to ldap{m} was reset; trying again": 1,
    "mysqld[{m}]: Fatal error in a client's query; I/O error {m}": 0.5,
}
XID = "kernel: [{up}] NVRM: Xid (PCI:0000:{bus}:00): "
# About one line in a thousand is a fault.
FAULTS = {
    (
        *[XID + "13, pid={n}, name=python3, Graphics SM Warp Exception on (GPC 1, TPC 2, SM 0)"] * 12,
        XID + "43, pid={n}",
    ): 0.02,
    (XID + "31, pid={n}, name=python3, Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS",): 0.1,
    (XID + "45, pid={n}, name=python3, Ch 00000010",) * 8: 0.02,
    (
        XID + "48, An uncorrectable double bit error",
        XID + "63, Row Remapper",
        XID + "94, SM. RST: No, D-RST: No",
    ): 0.003,
    (XID + "79, GPU has fallen off the bus.",): 0.001,
    ("kernel: [{up}] EDAC MC1: 1 CE memory read error on DIMM_A{m} (channel:0 slot:0 page:0x{n} offset:0x0)",): 0.15,
    (
        "kernel: [{up}] pcieport 0000:{bus}:01.0: AER: Corrected error received: 0000:{bus}:01.0",
        "kernel: [{up}] pcieport 0000:{bus}:01.0: PCIe Bus Error: severity=Corrected, type=Physical Layer",
    ): 0.07,
    (
        "kernel: [{up}] python3 invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0",
        "kernel: [{up}] Memory cgroup out of memory: Killed process {n} (python3) total-vm:{n}kB",
    ): 0.07,
    ("kernel: [{up}] nfs: server home not responding, still trying",): 0.05,
}


def write(path: Path, size: int, fault_factor: float) -> int:
    """Returns the number of fault lines."""
    chance = random.Random(4)
    bursts = [*((line,) for line in CHATTER), *FAULTS]
    weights = [*CHATTER.values(), *(weight * fault_factor for weight in FAULTS.values())]
    seconds = faults = 0
    with path.open("w") as log:
        while log.tell() < size:
            seconds += 3
            stamp = f"{datetime(2026, 3, 1) + timedelta(seconds=seconds):%b %e %H:%M:%S}"
            lines = []
            for burst in chance.choices(bursts, weights, k=20):
                bits = chance.getrandbits(48)
                values = {
                    "n": bits % 900_000 + 100_000,
                    "m": bits >> 20 & 63,
                    "bus": f"{0x1A + 16 * (bits >> 26 & 7):x}",
                }
                prefix = f"{stamp} gpu{(bits >> 30) % HOSTS:03} "
                uptime = f"{1000 + seconds}.{bits % 10**6:06}"
                lines += [prefix + line.format(up=uptime, **values) + "\n" for line in burst]
                faults += len(burst) * (burst in FAULTS)
            log.writelines(lines)
    return faults
