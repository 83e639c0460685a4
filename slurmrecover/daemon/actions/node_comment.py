"""Keeps the node's Comment in Slurm up to date, for the daemon of a boot that has no journal."""

import asyncio
import contextlib
import zlib
from collections.abc import Callable

import msgspec

from slurmrecover.config import permission
from slurmrecover.config.schema import Mode
from slurmrecover.core import node_comment
from slurmrecover.core.model.events import CommentStored, Event
from slurmrecover.daemon.actions.drains import Drains
from slurmrecover.daemon.context import Context
from slurmrecover.daemon.waiting import backoff, now
from slurmrecover.slurm.errors import SlurmError

_GATHER_SECONDS = 2.0  # which also keeps it out of the way of a job's recovery
_LONGEST_PAUSE = 600.0
_EXPIRY_SECONDS = 3600.0


class NodeComment:
    def __init__(self, context: Context, drains: Drains, dispatch: Callable[[Event], None]) -> None:
        self._context, self._drains, self._dispatch = context, drains, dispatch
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                await self.store()
            except SlurmError:
                await asyncio.sleep(backoff(0.5, failures := failures + 1, _LONGEST_PAUSE))
                continue
            failures = 0
            if not self._is_due():
                await self._context.changed.wait(_EXPIRY_SECONDS)
            await asyncio.sleep(_GATHER_SECONDS)

    async def store(self) -> None:
        """Slurm is asked only if there is something to change, or a new journal to fill."""
        async with self._turn:
            if not (self._context.state().is_new or self._is_due()):
                return
            node = await self._drains.look()
            if not self._is_due():
                return
            entries = self._entries()
            with contextlib.suppress(permission.WithheldError):
                permission.require(self._context.config, "drain", node.partitions)
                if (comment := node_comment.LIST.written(node.comment, entries)) != node.comment:
                    await self._context.slurm.set_node_comment(self._context.node, comment)
            self._dispatch(CommentStored(_digest(entries)))

    def _entries(self) -> list[node_comment.Entry]:
        state = self._context.state()
        return node_comment.entries(state, state.epoch + now())

    def _is_due(self) -> bool:
        """Also during a pause, which must itself outlast a boot."""
        acts = self._context.config.mode is Mode.ACT
        return acts and _digest(self._entries()) != self._context.state().comment_digest


def _digest(entries: list[node_comment.Entry]) -> int:
    return zlib.crc32(msgspec.json.encode(entries)) if entries else 0
