"""Copies the caches of `torch.compile` and Triton from a working node to spares, where they are on its own disk.

One step lists the source's files, a second asks the targets what they lack, and a third gives them that. srun passes
on no input until all its tasks have started, so the second is run again without a target that does not start.
"""

import asyncio
import contextlib
import inspect
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from itertools import count

from slurmrecover.core.model.job_history import some
from slurmrecover.launcher import cache_task
from slurmrecover.launcher.cache_task import MARK, SECONDS, Entry
from slurmrecover.system import mounts, subprocesses
from slurmrecover.system.text import printable

_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_HOME", "HOME", "TMPDIR", "TEMP", "TMP")
_VARIABLES_OF_THE_USER = ("LOGNAME", "USER", "LNAME", "USERNAME")
_MAX_LINE = 64 << 20
_ENDING_SECONDS = 2.0


class _Step:
    """A running `cache_task`, on one node or several."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self.input, self.output = process.stdin, process.stdout
        self.digits: dict[str, str] = {}  # of each node whose task has started
        self.problems: dict[str, str] = {}  # of each node that has ended its answer

    def tell(self, value: object) -> None:
        self.input.write(json.dumps(value).encode() + b"\n")

    async def line(self) -> str | None:
        """The next one of ours."""
        while line := await self.output.readline():
            if line.startswith(f"{MARK} ".encode()):
                return line[len(MARK) :].decode(errors="replace").strip()
        return None

    async def hear(self, nodes: Sequence[str]) -> None:
        while not self.problems.keys() >= set(nodes) and (line := await self.line()):
            node, _, text = line.partition(" ")
            if text.startswith("+"):
                self.digits[node] = self.digits.get(node, "") + text[1:]
            else:
                self.problems[node] = text[1:]

    def trouble(self, nodes: Sequence[str]) -> list[str]:
        silent = [node for node in nodes if node not in self.problems]
        said = [f"on {node}, {printable(problem)}" for node, problem in self.problems.items() if problem]
        return [f"no answer came from {some(silent)}"] * bool(silent) + said[:1]


class CacheCopier:
    """`srun` gives the front of a command that runs one task on each of some nodes, with --input=all."""

    def __init__(self, srun: Callable[[Sequence[str]], list[str]], python: str, answer_seconds: float = 30.0) -> None:
        self._srun, self._python, self._answer_seconds = srun, python, answer_seconds

    async def copy(self, source: str, targets: Sequence[str], environment: Mapping[str, str]) -> str:
        """`environment` is a running rank's. Returns a problem, or "". It can be cancelled."""
        if not (others := [node for node in dict.fromkeys(targets) if node != source]):
            return ""
        try:
            return "; ".join(await asyncio.wait_for(self._copy(source, others, environment), SECONDS))
        except asyncio.TimeoutError:
            return f"the copy from {source} did not finish in time"
        except (OSError, ValueError) as error:
            return f"the copy from {source} failed: {error}"

    async def _copy(self, source: str, targets: list[str], environment: Mapping[str, str]) -> list[str]:
        async with self._step("offer", [source]) as sender:
            sender.tell(
                {name: environment[name] for name in _VARIABLES + _VARIABLES_OF_THE_USER if name in environment}
            )
            if (listed := await sender.line()) is None:
                return sender.trouble([source])
            if not (entries := json.loads(listed)):
                return []
            asked = await self._compare(targets, entries)
            if not asked.problems and 0 < len(asked.digits) < len(targets):
                asked = await self._compare(list(asked.digits), entries)
            lacks = {node: digits for node, digits in asked.digits.items() if node in asked.problems and "1" in digits}
            if not lacks:
                return asked.trouble(targets)
            sender.tell(wanted := _wanted(entries, list(lacks.values())))
            async with self._step("receive", list(lacks)) as receivers:
                receivers.tell(wanted)
                with contextlib.suppress(ConnectionError):
                    while data := await sender.output.read(1 << 20):
                        receivers.input.write(data)
                        await receivers.input.drain()
                receivers.input.close()
                await receivers.hear(list(lacks))
        return asked.trouble(targets) + receivers.trouble(list(lacks))

    async def _compare(self, targets: list[str], entries: list[Entry]) -> _Step:
        async with self._step("compare", targets) as asked:
            asked.tell(entries)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(asked.hear(targets), self._answer_seconds)
        return asked

    @contextlib.asynccontextmanager
    async def _step(self, role: str, nodes: Sequence[str]) -> AsyncIterator[_Step]:
        command, pipe = [*self._srun(nodes), self._python, "-I", "-S", "-c", _program(), role], asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.DEVNULL,
            limit=_MAX_LINE,
            start_new_session=True,
        )
        step = _Step(process)
        try:
            yield step
        finally:
            step.input.close()
            # srun would wait for a dead node.
            await subprocesses.let_end(process, _ENDING_SECONDS, lambda: _end_of(process, step))


async def _end_of(process: asyncio.subprocess.Process, step: _Step) -> None:
    while await step.output.read(1 << 20):
        pass
    await process.wait()


def _wanted(entries: list[Entry], answers: list[str]) -> list[Entry]:
    """With only the files that some target lacks."""
    lacking, numbers = {place for digits in answers for place, digit in enumerate(digits) if digit == "1"}, count()
    cut = [entry | {"files": [file for file in entry["files"] if next(numbers) in lacking]} for entry in entries]
    return [entry for entry in cut if entry["files"]]


def _program() -> str:
    """`cache_task.py`, with the one module of ours that it imports."""
    return (
        f"import sys, types; module = sys.modules[{mounts.__name__!r}] = types.ModuleType({mounts.__name__!r})\n"
        f"exec({inspect.getsource(mounts)!r}, vars(module))\n{inspect.getsource(cache_task)}"
    )
