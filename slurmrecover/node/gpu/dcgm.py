"""Has DCGM run its quick diagnostic, which takes seconds and puts no load on a GPU."""

import asyncio
import re
import shutil
from collections.abc import Sequence

from slurmrecover.node import processes, tools
from slurmrecover.node.gpu.nvml import GpuError, ToolError
from slurmrecover.system.text import printable

_NO_CONNECTION, _FAILED, _ISOLATE = 235, 226, 205
_TRIES, _PAUSE_SECONDS = 10, 2.0  # its host engine has only just been started again
_ALL_IN_ONE = "software"  # DCGM 4's one row, under which each warning begins with its test's name
# These would fail on the node before the fault too, and no rung cures them.
_OF_THE_SETUP = {
    *("Denylist", "Blacklist", "NVML Library", "CUDA Main Library", "CUDA Toolkit Library"),
    *("Permissions and OS Blocks", "Persistence Mode", "Environment Variables", "Graphics Processes"),
}


def is_running() -> bool:
    return bool(shutil.which("dcgmi")) and processes.is_running("nv-hostengine")


async def diagnose(uuids: Sequence[str], timeout: float) -> None:
    """Raises GpuError if a GPU fails it, and ToolError if there is no verdict."""
    for tries_left in reversed(range(_TRIES)):
        if (listed := await tools.attempt(["dcgmi", "discovery", "-l"], timeout)).status != _NO_CONNECTION:
            break
        await asyncio.sleep(_PAUSE_SECONDS * bool(tries_left))
    # Its numbers are its own, and before release 4 it takes no UUID.
    numbers = {uuid: number for number, uuid in re.findall(r"(?m)^\| (\d+) [^+]*?UUID: (GPU-[\w-]+)", listed.output)}
    if missing := [uuid for uuid in uuids if uuid not in numbers]:
        raise ToolError(tools.words_of(listed) if listed.status else f"it does not list {missing[0]}")
    done = await tools.attempt(["dcgmi", "diag", "-r", "1", "-i", ",".join(map(numbers.__getitem__, uuids))], timeout)
    failed = failed_tests(done.output)
    if done.status == _ISOLATE or (done.status in (0, _FAILED) and set(failed) - _OF_THE_SETUP):
        raise GpuError(f"dcgmi diag fails its test {printable(', '.join(failed), 200)}")
    if done.status or failed:
        raise ToolError(
            f"it reports a problem with the software setup ({', '.join(failed)})" if failed else tools.words_of(done)
        )


def failed_tests(table: str) -> list[str]:
    failed = re.findall(r"(?m)^\| (\w[^|]*?) *\| Fail", table)
    if _ALL_IN_ONE in failed:
        return list(dict.fromkeys(re.findall(r"(?m)^\| Warning[^|]*\| (\w[\w /]*):", table))) or failed
    return failed
