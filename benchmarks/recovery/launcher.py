"""The real launcher over a stand-in for srun and its agents, of which one has a fault and one stops reading."""

import asyncio
import io
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path

from slurmrecover.launcher.agents import Agents
from slurmrecover.launcher.runner import Runner
from slurmrecover.launcher.state import AgentStatus, Limits, State

SPARES = 8


class Steps:
    """Starts no process. Notes when each launch is asked for, and on which nodes."""

    def __init__(self):
        self.launches, self._ended = asyncio.Queue(), asyncio.Event()

    async def start(self, state):
        self._ended = ended = asyncio.Event()
        self.launches.put_nowait((time.monotonic(), state.layout))
        return Step(ended)


class NoDaemon:
    async def tell_daemon(self, suspicion):
        return False


class Step:
    def __init__(self, ended):
        self._ended, self.bad_exit, self.lost = ended, asyncio.Future(), asyncio.Future()

    async def wait(self):
        await self._ended.wait()
        return 137

    def send_signal(self, _):
        self._ended.set()


async def relaunch(folder, count, deaf):
    """Returns the seconds from the fault to the next launch, its nodes, and the bytes that each agent was sent."""
    nodes, steps = [f"a-long-gpu-node-name-{number:04}" for number in range(count)], Steps()
    (srun := folder / "srun").write_text(
        f'#!/bin/sh\nexec {sys.executable} {Path(__file__).with_name("many_agents.py")} {folder} "$@"\n'
    )
    srun.chmod(0o755)
    layout = tuple(nodes[:-SPARES])
    state = State(Limits(SPARES, 5, 300), dict.fromkeys(nodes, AgentStatus()), layout, (8,) * len(layout))
    running = asyncio.create_task(Runner(state, Agents(str(srun), nodes), steps, NoDaemon()).run())
    try:
        await asyncio.wait_for(steps.launches.get(), 60)
        await asyncio.sleep(1.1)
        (folder / "draft").write_text(" ".join(nodes[3 : 4 + deaf]))
        (folder / "draft").rename(folder / "trouble")
        faulted = time.monotonic()
        launched, layout = await asyncio.wait_for(steps.launches.get(), 60)
        return launched - faulted, layout, (folder / "input").stat().st_size
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


def measure(count, deaf):
    with tempfile.TemporaryDirectory(prefix="slurmrecover-benchmark-") as folder, redirect_stderr(io.StringIO()):
        return asyncio.run(relaunch(Path(folder), count, deaf))


def main():
    for count in (16, 2048):
        for deaf in (0, 1):
            seconds, _, sent = zip(*(measure(count, deaf) for _ in range(7)), strict=True)
            times = f"median {statistics.median(seconds):.3f} s, at most {max(seconds):.3f} s"
            print(f"{count} agents, {deaf} not reading: {times}; {max(sent)} bytes to each", flush=True)
