"""Runs the system's own tools, and words their failures."""

import asyncio
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from slurmrecover.node.gpu.nvml import GpuError, GpuHeldError, NoAnswerError, ToolError
from slurmrecover.system import subprocesses, systemd
from slurmrecover.system.text import printable

_UUID = re.compile(r"GPU-[0-9a-fA-F-]{36}")
_IN_USE = re.compile(r"in use by another (client|process)", re.IGNORECASE)
_NOT_RUN = (126, 127, 203)  # by a shell, and by systemd
_MISUSED = (2, 4)  # nvidia-smi's for a bad argument, and for no permission


async def attempt(
    command: Sequence[str], timeout: float, receipt: Path | None = None, ends_with_us: bool = False
) -> subprocesses.Completed:
    name = os.path.basename(command[0])
    launch = partial(systemd.as_service, timeout=timeout, ends_with_us=ends_with_us)
    try:
        done = await subprocesses.run(command, timeout, receipt=receipt, launch=launch)
    except asyncio.TimeoutError:
        raise NoAnswerError(f"{name} did not finish within {timeout:g} s") from None
    except OSError as error:
        raise ToolError(f"{name} cannot be run: {error.strerror}") from None
    if done.status in _NOT_RUN:
        raise ToolError(f"{name} cannot be run: {words_of(done)}")
    return done


def words_of(done: subprocesses.Completed) -> str:
    """Its first and its last, since tools put their verdict at either end."""
    said = " ".join((done.output + done.errors).split())
    return printable(said if len(said) <= 200 else f"{said[:95]} ... {said[-100:]}") or f"status {done.status}"


async def run(command: Sequence[str], timeout: float, receipt: Path | None = None, ends_with_us: bool = False) -> None:
    if (done := await attempt(command, timeout, receipt, ends_with_us)).status != 0:
        raise GpuError(words_of(done))


async def nvidia_smi(uuids: Sequence[str], *arguments: str, timeout: float, receipt: Path | None = None) -> str:
    # Without a valid -i, nvidia-smi would act on every GPU.
    if not uuids or not all(map(_UUID.fullmatch, uuids)):
        raise GpuError("the driver reports no UUID for it")
    done = await attempt(["nvidia-smi", "-i", ",".join(uuids), *arguments], timeout, receipt)
    if done.status == 0:
        return done.output
    if refusal := _IN_USE.search(done.output + done.errors):
        raise GpuHeldError(f"nvidia-smi says that it is {refusal[0].lower()}")
    raise (ToolError if done.status in _MISUSED else GpuError)(words_of(done))
