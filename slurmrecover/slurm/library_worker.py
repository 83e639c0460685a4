"""Calls pyslurm for the daemon, in a process of its own, since it holds the GIL while the controller answers.

A request is a line of JSON: a function's name here, and its arguments. So is the reply.
A question that pyslurm cannot answer gets null, and is then put to the commands.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import msgspec
import pyslurm

from slurmrecover.core.model.slurm import JobRecord
from slurmrecover.slurm.hostlist import expand

_FIRST_SLURM_ERRNO = 1000


def ready() -> None:
    pass


def slurmd_start(name: str) -> float | None:
    started: float | None = pyslurm.Node.load(name).slurmd_start_time
    return started


def set_node(name: str, changes: dict[str, str]) -> None:
    pyslurm.Node(name).modify(pyslurm.Node(**changes))


def job(number: int) -> JobRecord | None:
    """None for a part of an array or of a heterogeneous job, of which pyslurm loads the wrong one."""
    found = pyslurm.Job.load(number)
    if found.array_id or found.heterogeneous_id:
        return None
    return JobRecord(
        id=found.id,
        target=str(found.id),
        name=found.name or "",
        state=found.state,
        reason=found.state_reason,
        restarts=found.requeue_count,
        uid=found.user_id,
        partition=found.partition or "",
        node_list=found.allocated_nodes or "",
        requeueable=found.is_requeueable,
        batch=found.is_batch_job,
        step_failed=bool(found.derived_exit_code or found.derived_exit_code_signal),
        priority=found.priority,
        nice=found.nice or 0,
        started_wall=found.start_time,
        comment=found.comment or "",
        admin_comment=found.admin_comment or "",
        reservation=found.reservation or "",
        node_count=found.num_nodes or 0,
        gid=found.group_id,
        user=found.user_name or "",
        account=found.account or "",
        batch_host=(found.is_batch_job and found.batch_host) or "",
    )


def excluded(number: int) -> list[str]:
    return expand(pyslurm.Job.load(number).excluded_nodes or "")


def set_job(number: int, changes: dict[str, Any]) -> None:
    pyslurm.Job(number).modify(pyslurm.JobSubmitDescription(**changes))


def order_job(number: int, method: str, *arguments: str) -> None:
    getattr(pyslurm.Job(number), method)(*arguments)


def reserve(name: str, nodes: str, minutes: int) -> None:
    flags = pyslurm.ReservationFlags.IGNORE_RUNNING_JOBS | pyslurm.ReservationFlags.OVERLAP
    now = int(time.time())
    wanted = pyslurm.Reservation(name, nodes=nodes, users=["root"], flags=flags, start_time=now)
    wanted.end_time = now + 60 * minutes
    try:
        wanted.create()
    except pyslurm.RPCError as error:
        # pyslurm reads errno even after a success, when it can hold anything of the system's.
        if error.errno >= _FIRST_SLURM_ERRNO or name not in pyslurm.Reservations.load():
            raise


def extend_reservation(name: str, minutes: int) -> None:
    pyslurm.Reservation(name, end_time=int(time.time()) + 60 * minutes).modify()


def delete_reservation(name: str) -> None:
    pyslurm.Reservation(name).delete()


_CALLS: tuple[Callable[..., object], ...] = (
    *(ready, slurmd_start, set_node, job, excluded, set_job, order_job),
    *(reserve, extend_reservation, delete_reservation),
)


def main() -> None:
    calls = {call.__name__: call for call in _CALLS}
    with open(os.dup(1), "wb", buffering=0) as replies:
        os.dup2(2, 1)  # Slurm's library may print
        for line in sys.stdin.buffer:
            name, *arguments = msgspec.json.decode(line)
            try:
                reply = [calls[name](*arguments), ""]
            except UnicodeDecodeError:  # pyslurm reads only UTF-8
                reply = [None, ""]
            except (pyslurm.PyslurmError, ValueError) as error:
                reply = [None, str(error) or repr(error)]
            replies.write(msgspec.json.encode(reply) + b"\n")


if __name__ == "__main__":
    main()
