"""Asks nodes' slurmd directly whether they are alive. The controller does so only every third of SlurmdTimeout."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence

from slurmrecover.core.model.slurm import Slurmd

_SECONDS = 3.0  # in which a slurmd that is only restarted is back, and a lost packet is sent again
_RETRY_SECONDS = 0.25
_AT_ONCE = 256


async def unanswering(slurmds: Sequence[Slurmd]) -> list[str]:
    """Empty if none answers, since the fault is then more likely ours. So the asking node belongs in the list."""
    alive = set(await answering(slurmds))
    return [each.node for each in slurmds if alive and each.node not in alive]


async def answering(slurmds: Sequence[Slurmd]) -> list[str]:
    turns = asyncio.Semaphore(_AT_ONCE)

    async def in_turn(slurmd: Slurmd) -> bool:
        async with turns:
            return await answers(slurmd)

    answered = await asyncio.gather(*map(in_turn, slurmds))
    return [each.node for each, is_alive in zip(slurmds, answered, strict=True) if is_alive]


async def answers(slurmd: Slurmd) -> bool:
    try:
        await asyncio.wait_for(_knock(slurmd), _SECONDS)
    except asyncio.TimeoutError:
        return False
    return True


async def _knock(slurmd: Slurmd) -> None:
    """A kernel accepts a connection for a frozen process too, but only a working slurmd closes an empty one."""
    while True:
        try:
            reader, writer = await asyncio.open_connection(slurmd.address, slurmd.port)
        except socket.gaierror:  # which says nothing about the node
            return
        except OSError:
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        with contextlib.closing(writer), contextlib.suppress(OSError):
            writer.write_eof()
            await reader.read(1)
        return
