"""Asks this node's daemon one question."""

import os
import socket
from pathlib import Path
from typing import TypeVar

import msgspec

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.system import json_codec

_Reply = TypeVar("_Reply")


class NoDaemonError(SlurmRecoverError):
    pass


def current_job() -> int | None:
    """The Slurm job that this process belongs to."""
    job = os.environ.get("SLURM_JOB_ID", "")
    return int(job) if job.isdecimal() else None


def launch_count(name: str) -> int:
    """One of the counts that Slurm and `slurmrecover run` put into a task's environment."""
    count = os.environ.get(name, "")
    return int(count) if count.isdecimal() else 0


def is_first_rank_here() -> bool:
    return not (launch_count("LOCAL_RANK") or launch_count("SLURM_LOCALID"))


def ask(request: wire.Request, reply: type[_Reply], timeout: float = 30.0, path: Path | None = None) -> _Reply:
    return decode(exchange(json_codec.encode_readable(request) + b"\n", timeout, path), reply)


def exchange(request: bytes, timeout: float | None, path: Path | None = None) -> bytes:
    """A line for a line."""
    path = path or wire.socket_path()
    for_admins = path.with_name(wire.ADMIN_SOCKET)
    try:
        with socket.socket(socket.AF_UNIX) as daemon:
            daemon.settimeout(timeout)
            daemon.connect(str(for_admins if os.access(for_admins, os.W_OK) else path))
            daemon.sendall(request)
            with daemon.makefile("rb") as stream:
                line = stream.readline()
    except OSError as error:
        raise NoDaemonError(
            f"No slurmrecover daemon answers at {path} ({error.strerror or error}); "
            "start it with: systemctl start slurmrecover"
        ) from None
    if not line.endswith(b"\n"):
        raise NoDaemonError("The slurmrecover daemon stopped before it answered; try again.")
    return line


def decode(line: bytes, reply: type[_Reply]) -> _Reply:
    if refusal := msgspec.json.decode(line, type=wire.Refusal).error:
        raise SlurmRecoverError(refusal)
    return msgspec.json.decode(line, type=reply)
