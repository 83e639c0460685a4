"""Waits for things that Slurm does not announce, without flooding its controller."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

_SHORTEST = 0.05
_LONGEST = 15.0


class Bell:
    """Wakes all who wait, each time it rings."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()
        self._rung = asyncio.Event()

    async def wait(self, timeout: float) -> bool:
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(self._rung.wait(), timeout)
        return False


async def looks(deadline: float, bell: Bell | None = None, longest: float = _LONGEST) -> AsyncIterator[None]:
    """Yields at once, then at a twentieth of the time waited so far, and last at the deadline.

    The bell says that something has changed here, after which looking often is worthwhile again.
    """
    bell = bell or Bell()
    since = time.monotonic()
    yield
    while (now := time.monotonic()) < deadline:
        if await bell.wait(min(max(_SHORTEST, (now - since) / 20), longest, deadline - now)):
            since = time.monotonic()
        yield
