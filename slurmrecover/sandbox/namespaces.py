"""The Linux calls that wall a sandbox off. The calling process must have a single thread."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

from slurmrecover.errors import SlurmRecoverError

MOUNT, HOSTNAME, _TIME = 0x00020000, 0x04000000, 0x80
_IPC, _USER, _PID, _NETWORK = 0x08000000, 0x10000000, 0x20000000, 0x40000000
MOVE, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 0x2000, 0x20, 0x1000, 0x4000, 0x40000
_PR_CAPBSET_DROP = 24
_SIOCSIFFLAGS, _SIOCSIFADDR, _IFF_UP = 0x8914, 0x8916, 0x1

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), what)


def unshare(kinds: int) -> None:
    _check(_libc.unshare(kinds), "unshare")


def join(descriptor: int) -> None:
    _check(_libc.setns(descriptor, 0), "setns")


def current_place() -> list[int]:
    """Descriptors of this process's host name, mounts and root folder."""
    return [os.open(path, os.O_RDONLY) for path in ("/proc/self/ns/uts", "/proc/self/ns/mnt", "/")]


def go_to(place: Sequence[int]) -> None:
    hostname, mounts, root = place
    join(hostname)
    join(mounts)
    # Joining moves to the top of the mounts, which is not our root if we were started in a chroot.
    os.fchdir(root)
    os.chroot(".")


def set_clock_ahead(seconds: int) -> None:
    """The monotonic clock, for this process and its children."""
    unshare(_TIME)
    Path("/proc/self/timens_offsets").write_text(f"monotonic {seconds} 0")
    join(os.open("/proc/self/ns/time_for_children", os.O_RDONLY))


def mount(source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags))
    _check(_libc.mount(*arguments, options.encode()), f"mount {target}")


def bind(source: str | Path, target: str | Path) -> None:
    mount(source, target, flags=_MS_BIND | _MS_REC)


def mount_scratch(target: str | Path, size: str, mode: str = "755") -> None:
    mount("tmpfs", target, "tmpfs", options=f"size={size},mode={mode}")


def make_read_only(mount_point: str | Path) -> None:
    """Only here. A user namespace may not drop the flags that the mount has, so they are repeated."""
    kept = os.statvfs(mount_point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    mount("none", mount_point, flags=_MS_REMOUNT | _MS_BIND | os.ST_RDONLY | kept)


def withhold(capability: int) -> None:
    """From every program that this process or its children start."""
    _check(_libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(capability)), "prctl")


def isolate() -> None:
    """Leaves the machine's network, mounts, System V IPC and host name. The next child is process 1."""
    uid, gid = os.getuid(), os.getgid()
    try:
        unshare(MOUNT | HOSTNAME | _IPC | _PID | _NETWORK | (_USER if uid else 0))
        if uid:
            # Keeping our own id matters: as a mapped root, Slurm would call setgroups and fail.
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
            Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
        place = current_place()
        join(place[1])  # only a mount's top can be made private, and a chroot's root may be none
        mount("none", "/", flags=_MS_REC | _MS_PRIVATE)
        go_to(place)
    except OSError as error:
        raise SlurmRecoverError(_refusal(uid, error)) from None
    _start_loopback()


def mount_proc() -> None:
    try:
        mount("proc", "/proc", "proc")
    except PermissionError:
        raise SlurmRecoverError(
            "The sandbox needs a /proc of its own, which Linux refuses where parts of /proc are covered; "
            "in a container, start it with --privileged."
        ) from None


def _refusal(uid: int, error: OSError) -> str:
    if uid == 0:
        return (
            f"The sandbox needs Linux namespaces, which root may not create here ({error.strerror}); in a "
            "container, start it with --privileged."
        )
    return (
        f"The sandbox needs user namespaces, which are disabled here ({error.strerror}); run it as root, or have "
        "an admin set the sysctls user.max_user_namespaces above 0, kernel.unprivileged_userns_clone to 1 and, "
        "on Ubuntu, kernel.apparmor_restrict_unprivileged_userns to 0."
    )


def _start_loopback() -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        # getaddrinfo(AI_ADDRCONFIG), which Slurm uses, fails while 127.0.0.1 is the only address.
        second = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
        fcntl.ioctl(control, _SIOCSIFADDR, second)
