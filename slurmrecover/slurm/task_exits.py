"""Reads srun's messages about tasks that have failed. While the step goes on, Slurm tells that nowhere else."""

import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

UNREACHED_STATUS = 1001 % 256  # srun exits with its error number, SLURM_COMMUNICATIONS_CONNECTION_ERROR
_MESSAGE = re.compile(
    rb"srun: error: (\S+): tasks? ([0-9,-]{1,900}): (?:Exited with exit code ([0-9]{1,3})|([A-Z][\w /]*\w)).*\n"
)
_UNREACHED = re.compile(rb"srun: error: Task launch for \S+ failed on node (\S+): Communication connection failure")
_LOST = re.compile(
    _UNREACHED.pattern + rb"|srun: \S+ aborted before step completely launched|srun: error: Node failure on"
)
_BY_NAME = {(signal.strsignal(number) or "").encode(): 128 + number for number in signal.Signals}


class BadExit(NamedTuple):
    nodes: str
    tasks: str  # as in 0-3,6
    status: int  # as a shell has it

    def is_of(self, node: str, task: int) -> bool:
        spans = re.findall(r"([0-9]+)(?:-([0-9]+))?", self.tasks)
        return node == self.nodes and any(int(first) <= task <= int(last or first) for first, last in spans)


def bad_exits(errors: bytes) -> Iterator[BadExit]:
    for nodes, tasks, code, name in (each.groups() for each in _MESSAGE.finditer(errors)):
        yield BadExit(nodes.decode(errors="replace"), tasks.decode(), int(code) if code else _BY_NAME.get(name, 1))


def unreached_node(errors: bytes) -> str:
    """The last one on which srun could not start its tasks."""
    return b"".join(_UNREACHED.findall(errors)[-1:]).decode(errors="replace")


def is_lost_step(errors: bytes) -> bool:
    """Slurm could not start it, or has ended it for a dead node. Neither the program nor a person is the cause.

    A controller that has crashed gives a step's id out again, and the first step's end then aborts the second.
    """
    return bool(_LOST.search(errors))
