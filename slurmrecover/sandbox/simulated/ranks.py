"""What a fault does to a job: the rank on that GPU gets an error or hangs, and the others wait for it."""

import asyncio
import contextlib
import resource
import signal
from collections.abc import Iterable

from slurmrecover.sandbox import processes
from slurmrecover.sandbox.processes import JobProcess

_NCCL_TIMEOUT = 600.0


def hit(users: Iterable[JobProcess], gpus: range, hangs: bool) -> None:
    """`users` are the processes that were given the GPU. Most of them compute on another."""
    victims = {each for each in users if not each.working_gpus.isdisjoint(gpus)}
    steps = {(each.job, each.step) for each in victims}
    ranks = {each for each in processes.job_processes() if (each.job, each.step) in steps and each.gpus}
    waiting = ranks if hangs else ranks - victims
    processes.kill(waiting, signal.SIGSTOP)
    _abort(victims - waiting)
    asyncio.get_running_loop().call_later(_NCCL_TIMEOUT, lambda: _abort(waiting & set(processes.job_processes())))


def _abort(ranks: set[JobProcess]) -> None:
    """As PyTorch's watchdog does."""
    for each in ranks:
        with contextlib.suppress(OSError):
            resource.prlimit(each.pid, resource.RLIMIT_CORE, (0, 0))
    for number in (signal.SIGABRT, signal.SIGCONT):
        processes.kill(ranks, number)
