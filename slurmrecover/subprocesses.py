"""Runs a command under a deadline, without a shell."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Completed:
    status: int
    output: str
    errors: str


async def run(command: Sequence[str], timeout: float, environment: Mapping[str, str] | None = None) -> Completed:
    """Raises OSError if it cannot start, and asyncio.TimeoutError if it does not end."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), timeout)
    except BaseException:
        # Not awaited: a process stuck in a driver may never end.
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        raise
    return Completed(process.returncode or 0, output.decode(errors="replace"), errors.decode(errors="replace"))
