"""Whether an action may go ahead right now: by the config, this node's pause and the cluster's."""

import asyncio
import contextlib
import math
import random
from collections.abc import Callable, Sequence

from slurmrecover.config import permission
from slurmrecover.config.loader import Settings
from slurmrecover.config.schema import Mode
from slurmrecover.core.model.events import Event, PauseSet
from slurmrecover.core.model.slurm import Reservation
from slurmrecover.core.model.state import NodeState
from slurmrecover.daemon.waiting import Notifier, now
from slurmrecover.slurm.commands import SlurmCommands
from slurmrecover.slurm.errors import PAUSE, PAUSE_SECONDS, SlurmError

_SECONDS_BETWEEN_LOOKS = 10.0


class Gate:
    """Every action asks here before it changes anything."""

    def __init__(
        self,
        settings: Settings,
        slurm: SlurmCommands,
        state: Callable[[], NodeState],
        dispatch: Callable[[Event], None],
    ) -> None:
        self._settings = settings
        self._slurm = slurm
        self._state = state
        self._dispatch = dispatch
        self._turn = asyncio.Lock()
        self._seen: dict[str, Reservation] = {}
        self._seen_at = -math.inf

    @property
    def mode(self) -> Mode:
        state = self._state()
        return Mode.PAUSED if state.paused or state.cluster_paused else self._settings.now.mode

    def check(
        self, deed: permission.Deed | None, partitions: Sequence[str] | None = None, is_asked: bool = False
    ) -> None:
        """By what is known, without asking Slurm."""
        if self._state().paused:
            raise permission.WithheldError("the mode is paused")
        permission.require(self._settings.now, deed, partitions, is_asked)

    def why_withheld(self, deed: permission.Deed) -> str:
        try:
            self.check(deed)
        except permission.WithheldError as reason:
            return str(reason)
        return ""

    async def require(
        self, deed: permission.Deed | None, partitions: Sequence[str] | None = None, is_asked: bool = False
    ) -> None:
        self.check(deed, partitions, is_asked)
        if PAUSE in await self.reservations():
            raise permission.WithheldError("the whole cluster is paused")
        self.check(deed, partitions, is_asked)

    async def reservations(self, age: float = PAUSE_SECONDS) -> dict[str, Reservation]:
        """As of a moment ago, since the steps of one recovery come within milliseconds."""
        wanted = now() - age
        async with self._turn:
            if self._seen_at <= wanted:
                asked = now()
                self._seen, self._seen_at = await self._slurm.reservations(), asked
                if (PAUSE in self._seen) != self._state().cluster_paused:
                    self._dispatch(PauseSet(PAUSE in self._seen, cluster=True))
            return self._seen

    async def watch_pause(self, changed: Notifier) -> None:
        """Only a daemon that has held something back for the cluster's pause looks out for its end."""
        while True:
            if self._state().cluster_paused:
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS * random.uniform(0.5, 1.5))
                with contextlib.suppress(SlurmError):
                    await self.reservations()
            else:
                await changed.wait(None)
