"""Finds the user at the other end of a TCP connection on loopback, in the kernel's table of sockets."""

import contextlib
import ipaddress
import struct

_TABLES = ("/proc/self/net/tcp", "/proc/self/net/tcp6")
_ESTABLISHED = "01"


def uid_of(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """None once the client has closed its socket, which the table then shows as root's."""
    hosts, ports = [_plain(ipaddress.ip_address(host)) for host, _ in (client, server)], (client[1], server[1])
    for path in _TABLES * 2:  # a table that changes while it is read can skip a line
        with contextlib.suppress(OSError), open(path) as table:
            for cells in (line.split() for line in table if f":{client[1]:04X} " in line):
                ends = [each.split(":") for each in cells[1:3]]
                is_it = [_host(each) for each, _ in ends] == hosts and tuple(int(each, 16) for _, each in ends) == ports
                if is_it and cells[3] == _ESTABLISHED and cells[9] != "0":
                    return int(cells[7])
    return None


def _host(digits: str) -> object:
    """The kernel prints an address as 32-bit words, in this machine's byte order."""
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return _plain(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)))


def _plain(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> object:
    return getattr(address, "ipv4_mapped", None) or address
