"""Keeps one NVML probe process running, and never waits for it without a deadline."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable

import msgspec

from slurmrecover.core.readings import Reading
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.node.probe_messages import Answer, Broken, GpuEvent, ProbeMessage, Watching

_RETRY_SECONDS = 30.0
_EXIT_SECONDS = 2.0
_decode = msgspec.json.Decoder(ProbeMessage).decode


class GpuError(SlurmRecoverError):
    pass


class Nvml:
    def __init__(self, on_event: Callable[[GpuEvent], None], timeout: float) -> None:
        self.watching = False
        self.condition = "starting"
        self._on_event = on_event
        self._timeout = timeout
        self._turn = asyncio.Lock()  # one question, or one reset, at a time
        self._process: asyncio.subprocess.Process | None = None
        self._listener: asyncio.Task[None] | None = None
        self._answers: asyncio.Queue[Answer | Broken] = asyncio.Queue()

    async def run(self) -> None:
        try:
            while True:
                async with self._turn:
                    await self._start()
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            await self._stop()

    async def read(self, uuid: str) -> Reading:
        async with self._turn:
            process = await self._start()
            assert process.stdin
            process.stdin.write(uuid.encode() + b"\n")
            try:
                answer = await asyncio.wait_for(self._answer_for(uuid), self._timeout)
            except asyncio.TimeoutError:
                raise GpuError(f"NVML did not answer within {self._timeout:g} s.") from None
        if isinstance(answer, Answer) and answer.reading:
            return answer.reading
        raise GpuError(f"{answer.problem}.")

    @contextlib.asynccontextmanager
    async def released(self) -> AsyncIterator[None]:
        """Our own probe is a client of every GPU, and would block a reset."""
        async with self._turn:
            await self._stop()
            self.condition = "paused for a reset"
            try:
                yield
            finally:
                await self._start()

    async def _answer_for(self, uuid: str) -> Answer | Broken:
        while True:
            answer = await self._answers.get()
            if isinstance(answer, Broken) or answer.uuid == uuid:
                return answer

    async def _start(self) -> asyncio.subprocess.Process:
        while not self._answers.empty():
            self._answers.get_nowait()
        # A probe that cannot be killed is not joined by a second one.
        if self._process is None or self._process.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            command = (sys.executable, "-I", "-m", "slurmrecover.node.probe")
            self._process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
            self._listener = asyncio.create_task(self._listen(self._process))
        return self._process

    async def _stop(self) -> None:
        """Asks first: killing an NVML client has been seen to freeze a GPU."""
        process, self.watching = self._process, False
        if process is None or process.stdin is None or self._listener is None:
            return
        process.stdin.close()
        if not (await asyncio.wait([self._listener], timeout=_EXIT_SECONDS))[0]:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await asyncio.wait([self._listener], timeout=_EXIT_SECONDS)

    async def _listen(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout and process.stdin
        problem = "the NVML probe ended"
        async for line in process.stdout:
            with contextlib.suppress(msgspec.DecodeError):  # the library itself may print
                match message := _decode(line):
                    case GpuEvent():
                        self._on_event(message)
                    case Answer():
                        self._answers.put_nowait(message)
                    case Watching(uuids):
                        self.watching, self.condition = bool(uuids), f"events of {len(uuids)} GPUs"
                    case Broken():
                        problem = f"NVML does not start: {message.problem}"
                        process.stdin.close()
        await process.wait()
        self.watching, self.condition = False, problem
        self._answers.put_nowait(Broken(problem))
