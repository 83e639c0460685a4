"""Resets one GPU. NVML has no call for that."""

import asyncio
import re

from slurmrecover import subprocesses
from slurmrecover.node.nvml import GpuError
from slurmrecover.text import printable

_ATTEMPTS = 3
_UUID = re.compile(r"GPU-[0-9a-fA-F-]{36}")


async def reset_gpu(uuid: str, timeout: float) -> None:
    # Without a valid -i, nvidia-smi would reset every GPU.
    if not _UUID.fullmatch(uuid):
        raise GpuError("the driver gives no UUID for it")
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            done = await subprocesses.run(["nvidia-smi", "--gpu-reset", "-i", uuid], timeout)
        except asyncio.TimeoutError:
            raise GpuError(f"nvidia-smi did not end within {timeout:g} s") from None
        except OSError as error:
            raise GpuError(f"nvidia-smi cannot be run: {error.strerror}") from None
        if done.status == 0:
            return
        said = printable(" ".join((done.output + done.errors).split()), 200)
        # A killed process holds the device until the driver has torn its context down.
        if "use by another client" not in said.lower() or attempt == _ATTEMPTS:
            raise GpuError(said or f"nvidia-smi ended with status {done.status}")
        await asyncio.sleep(2)
