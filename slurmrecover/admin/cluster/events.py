"""Reads nodes' journals: the past, what comes from now on, and what follows from one request."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from slurmrecover.admin.cluster.daemons import Daemon, Daemons
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire

MAX_FOLLOWED = 256  # each keeps an ssh open
_FOLLOW_SECONDS, _RETRY_SECONDS, _WATCH_SECONDS = 1.0, 5.0, 0.2
Tell = Callable[[str, wire.JournalEvent], None]


async def read(daemon: Daemon, wanted: wire.AskEvents) -> list[wire.JournalEvent]:
    return (await daemon.ask(wanted, wire.Events)).events


async def last_id(daemon: Daemon) -> int:
    return max((event.id for event in await read(daemon, wire.AskEvents(limit=1))), default=0)


async def watch(
    daemon: Daemon, after: int, tell: Tell, is_busy: Callable[[wire.Status], object], job: int | None = None
) -> wire.Status:
    """Tells each event for as long as the daemon is busy."""
    last = None
    while True:
        for event in await read(daemon, wire.AskEvents(after, wire.MAX_EVENTS, job=job)):
            after = event.id
            tell(daemon.node, event)
        if last:
            return last
        if is_busy(status := await daemon.ask(wire.AskStatus(), wire.Status)):
            await asyncio.sleep(_WATCH_SECONDS)
        else:
            last = status


async def begin_and_watch(
    daemons: Daemons,
    nodes: Sequence[str],
    begin: Callable[[Daemon], Awaitable[object]],
    tell: Tell,
    is_busy: Callable[[wire.Status], object],
) -> tuple[dict[str, wire.Status], dict[str, str]]:
    """All begin before any is waited for, since the work may take minutes and only some can be watched at once."""

    async def mark_and_begin(daemon: Daemon) -> int:
        seen = await last_id(daemon)
        await begin(daemon)
        return seen

    marks, refusals = await daemons.on_each(nodes, mark_and_begin)
    statuses, errors = await daemons.on_each([*marks], lambda it: watch(it, marks[it.node], tell, is_busy))
    return statuses, refusals | errors


async def follow(
    daemons: Daemons, node: str, wanted: wire.AskEvents, seen: float, tell: Tell, complain: Callable[[str], None]
) -> None:
    """Those later than `seen`, for ever. After a reboot a stateless node counts from 1 again, so times decide."""
    is_away = False
    while True:
        try:
            async with daemons.connect(node) as daemon:
                after = 0
                while True:
                    for event in await read(daemon, replace(wanted, after=after, since=seen, limit=wire.MAX_EVENTS)):
                        if after or event.at > seen:
                            tell(node, event)
                        after, seen = event.id, max(seen, event.at)
                    is_away = False
                    await asyncio.sleep(_FOLLOW_SECONDS)
        except SlurmRecoverError as error:
            if not is_away:
                complain(f"{node}: {error}")
            is_away = True
        await asyncio.sleep(_RETRY_SECONDS)
