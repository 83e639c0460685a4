"""The parts of a Checkpointer that outlast an attempt, and that saving and restoring both need."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurmrecover.checkpoint.announce import Announcer
from slurmrecover.checkpoint.folder import Folder
from slurmrecover.checkpoint.peers.network import PeerNetwork
from slurmrecover.checkpoint.retention.hook import DurableHook
from slurmrecover.checkpoint.runtime.collectives import ALONE, Ranks, TimedRanks, find_ranks
from slurmrecover.checkpoint.runtime.daemon_client import DaemonClient
from slurmrecover.checkpoint.runtime.keeper_client import KeeperClient
from slurmrecover.checkpoint.runtime.lock import FolderOwner
from slurmrecover.checkpoint.runtime.progress import Progress
from slurmrecover.checkpoint.save.nan_guard import NanGuard
from slurmrecover.checkpoint.settings import Settings
from slurmrecover.checkpoint.state.fingerprint import Fingerprint
from slurmrecover.checkpoint.state.flatten import FlatState
from slurmrecover.checkpoint.state.jax_resume import IgnoredRestore
from slurmrecover.checkpoint.state.stateful import Detached, never_saved
from slurmrecover.storage.notes import Notes


class JobContext:
    """One rank's state, folder and settings, and its ways to the other ranks, its keeper and its daemon."""

    def __init__(
        self, path: Path, state: dict[Any, Any], settings: Settings, on_durable: Callable[[int, Path], object] | None
    ) -> None:
        self.progress = Progress()
        self.state, self.settings = state, settings
        self.folder = Folder(path, settings.timeout)
        self.fingerprint = Fingerprint(state)
        self.ranks = TimedRanks(Ranks(ALONE) if settings.independent else find_ranks())
        self.network = PeerNetwork(self.ranks, settings.peers)
        self.owner = FolderOwner(self.folder, self.ranks, settings.overwrite)
        self.announcer = Announcer(self.ranks)
        self.guard = NanGuard(settings.allow_nan)
        self.hook = DurableHook(self.folder, on_durable) if on_durable and self.ranks.rank == 0 else None
        self.any_ranks_keys: set[object] = set()  # of entries that may differ between ranks, and still be resized
        self.may_grow = False  # a framework builds again what the state gains in training
        self.notes = Notes()  # of the shard that this rank has last restored or taken
        self.ignored_restore: IgnoredRestore | None = None  # until the first snapshot after a restore
        self._daemon: DaemonClient | None = None
        self._extent = (0, 0)  # the keys and arrays of the last snapshot

    @property
    def daemon(self) -> DaemonClient:
        """It connects on first use, and anew for each attempt."""
        self._daemon = self._daemon or DaemonClient(self.ranks, KeeperClient(self.folder))
        return self._daemon

    @property
    def keeper(self) -> KeeperClient:
        return self.daemon.keeper

    def leave_to_framework(self, key: str) -> None:
        """That entry is a framework's bookkeeping. It holds scores such as inf, and its adapter sees to a resize."""
        kept = tuple(each for each in self.settings.reset_on_resize if each != key)
        self.settings = replace(self.settings, allow_nan=(*self.settings.allow_nan, key), reset_on_resize=kept)
        self.any_ranks_keys, self.may_grow = {key}, True

    @property
    def has_detached_weights(self) -> bool:
        """Then the framework's adapter calls `initialize`, once it has put the live objects in."""
        return any(isinstance(value, Detached) for key, value in self.state.items() if key not in self.any_ranks_keys)

    def disconnect(self) -> None:
        daemon, self._daemon = self._daemon, None
        if daemon:
            daemon.keeper.close()

    def flatten(self) -> FlatState:
        if self.ignored_restore:
            self.ignored_restore.check()
            self.ignored_restore = None
        flat = FlatState(self.state, self.fingerprint, self.settings.allow_pickle)
        if never_saved:
            self.announcer.warn_once("a ResumableLoader is missing from the state, so a restart repeats its batches")
        if self._extent != (extent := (len(self.state), len(flat.named))):
            self._extent = extent
            if not self.may_grow and (added := self.fingerprint.first_addition(self.state)):
                self.announcer.warn_once(
                    f"{added} is new or has grown; after a restart, create it the same way before restoring"
                )
        return flat
