"""A running srun. While other tasks live on, only its messages tell that one has failed."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

from slurmrecover.core.model.retry import Failure
from slurmrecover.slurm.first_failure import FailureReader
from slurmrecover.slurm.task_exits import bad_exits, is_lost_step
from slurmrecover.system.event_loop import start_thread

_LAST_WORDS_SECONDS = 2.0
_LONGEST_MESSAGE = 1000


class StepProcess:
    """Its standard error goes through us, unchanged."""

    def __init__(self, process: asyncio.subprocess.Process, errors: int) -> None:
        self._process, self._loop = process, asyncio.get_running_loop()
        self.bad_exit: asyncio.Future[int] = self._loop.create_future()
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self._reader = FailureReader()
        self.failure: Callable[[int], Failure] = self._reader.failure
        self._relay = asyncio.wrap_future(start_thread(lambda: self._pass_on(errors)))

    @classmethod
    async def start(cls, command: Sequence[str], environment: Mapping[str, str]) -> "StepProcess":
        errors, theirs = os.pipe()
        with open(theirs, "wb") as sink:
            srun = await asyncio.create_subprocess_exec(*command, stderr=sink, env=environment, start_new_session=True)
        return cls(srun, errors)

    def send_signal(self, number: int, /) -> None:
        self._process.send_signal(number)

    def mark_lost(self) -> None:
        if not self.lost.done():
            self.lost.set_result(None)

    async def wait(self) -> int:
        status = await self._process.wait()
        await asyncio.wait([self._relay], timeout=_LAST_WORDS_SECONDS)
        return status

    def _pass_on(self, errors: int) -> None:
        recent, found = b"", None
        with open(errors, "rb", buffering=0) as source:
            while data := source.read(1 << 16):
                recent = recent[-_LONGEST_MESSAGE:] + data
                self._reader.feed(data)
                if not found and b"srun: " in recent and is_lost_step(recent):
                    self._loop.call_soon_threadsafe(self.mark_lost)
                if not found and (found := next(bad_exits(recent), None)):
                    self._loop.call_soon_threadsafe(self.bad_exit.set_result, found.status)
                with contextlib.suppress(OSError):  # a full disk must not stop the job
                    while data:
                        data = data[os.write(2, data) :]
