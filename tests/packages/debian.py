"""A guest in which dpkg and apt work, with the packages in /opt/dist."""

import contextlib
import subprocess

from guest import machine

SLOW = 900  # seconds, for unpacking under emulation


@contextlib.contextmanager
def running(folder, deb, **under_opt):
    # It runs on this machine's /usr, and so has its C library.
    (folder / "dpkg").mkdir()
    (folder / "dpkg/status").write_bytes(subprocess.check_output(["dpkg-query", "--status", "libc6"]))
    with machine.running(folder, dist=deb.parent, dpkg=folder / "dpkg", **under_opt) as guest:
        guest.run(
            "mkdir -p /var/lib/dpkg/{info,updates} /var/lib/apt/lists/partial /var/cache/apt/archives/partial "
            "/etc/apt/{apt.conf,sources.list,preferences}.d; touch /var/lib/dpkg/info/libc6:amd64.list;"
            "echo 1 > /var/lib/dpkg/info/format; grep -v '^Depends:' /opt/dpkg/status > /var/lib/dpkg/status"
        )
        yield guest


def left_behind(guest):
    """All that is written under /usr lands in the upper layers."""
    return sorted(guest.run("find /etc /var/lib /layers/upper* -ipath '*slurmrecover*'").split())
