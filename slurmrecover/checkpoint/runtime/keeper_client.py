"""A rank's side of its keeper: the node's if a daemon answers, and otherwise one that the job starts itself."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from slurmrecover.checkpoint.folder import Folder
from slurmrecover.checkpoint.runtime.io_watchdog import FolderError, Outage
from slurmrecover.checkpoint.runtime.keeper_connection import (
    KeeperConnection,
    KeeperGoneError,
    connect,
    find_own_keeper,
    start_own_keeper,
)
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.protocol import keeper as protocol
from slurmrecover.protocol.keeper import Reply
from slurmrecover.protocol.ranks import RankId
from slurmrecover.storage.slot import clock_offset
from slurmrecover.storage.writer import ShardOwner
from slurmrecover.system.text import warn

DAEMON_SECONDS = 0.25  # the most that a busy or stopped daemon may add to a step
_SECONDS_TO_FREE_MEMORY = 0.5
_SECONDS_FOR_A_FIRST_ANSWER = 30.0
_SECONDS_FOR_A_NEW_KEEPER = 15.0
_SHARE_SPENT_RECONNECTING = 0.05
_MAX_NEW_KEEPERS, _WITHIN_SECONDS = 3, 60.0
_Result = TypeVar("_Result")


class KeeperClient:
    """Hands the slots to a keeper, asks it to write them, and tracks the writes. A keeper that dies is replaced."""

    def __init__(self, folder: Folder) -> None:
        self.poison_margin = 0.0
        self.fallback_reason = ""  # why the node's keeper is not used
        self.no_restart = ""  # why the node's daemon would not restart the job
        self.writing: dict[int, int] = {}  # the step, by slot
        self.settling = False  # an earlier run's slots still take up the job's memory
        self.withheld = False  # the keeper has refused a step as poisoned
        self.failed: set[int] = set()  # the slots whose last write has
        self.outage = Outage(folder.timeout)
        self.write_seconds: float | None = None
        self._folder = folder
        self._job = client.current_job()
        self._attached: tuple[int, protocol.Attach, Sequence[int]] | None = None
        self._copies: list[tuple[protocol.HoldCopy, int]] = []  # of this attempt, each with its slot
        self._reserved = protocol.Reserve(0)
        self._replaced_at: deque[float] = deque(maxlen=_MAX_NEW_KEEPERS)
        self._allows_reuse = False
        self._reconnect_at, self._lacks_daemon = 0.0, False
        self._connection: KeeperConnection | None = None
        deadline = time.monotonic() + _SECONDS_FOR_A_NEW_KEEPER
        while not self._try_node(_SECONDS_FOR_A_FIRST_ANSWER) and self._may_miss_snapshots(deadline):
            time.sleep(DAEMON_SECONDS)
        self._connection = self._connection or find_own_keeper(folder)

    def _may_miss_snapshots(self, deadline: float) -> bool:
        """A keeper has outlived its daemon, which is likely to be restarting, and may hold what we are to restore."""
        keeper = wire.socket_path().parent / wire.keeper_name(self._job or 0)
        return self._lacks_daemon and os.path.exists(keeper) and time.monotonic() < deadline

    def reconnect(self) -> None:
        """Tries the node's keeper again. The writes of our own must have ended, or two would write one file."""
        if not (self.fallback_reason and self._job is not None) or self.writing or self.settling:
            return
        if (began := time.monotonic()) >= self._reconnect_at:
            self._try_node(DAEMON_SECONDS)
            now = time.monotonic()
            self._reconnect_at = now + max(DAEMON_SECONDS, (now - began) / _SHARE_SPENT_RECONNECTING)

    def _try_node(self, seconds: float) -> bool:
        try:
            self._hand_over_to(*self._connect_to_node(seconds))
        except (SlurmRecoverError, OSError) as error:
            words = error.cause if isinstance(error, KeeperGoneError | FolderError) else str(error).rstrip(".")
            self._lacks_daemon = isinstance(error, client.NoDaemonError)
            self.fallback_reason = _why_no_daemon() if self._lacks_daemon else words
        return not self.fallback_reason

    def _connect_to_node(self, seconds: float) -> tuple[KeeperConnection, float]:
        if self._job is None:
            raise SlurmRecoverError("this is not a Slurm job")
        address = client.ask(wire.AskKeeper(self._job), wire.KeeperAddress, seconds)
        self.no_restart = address.no_restart
        return connect(str(wire.socket_path().parent / address.name), self._folder), address.poison_margin

    @property
    def _keeper(self) -> KeeperConnection:
        self._connection = self._connection or start_own_keeper(self._folder)
        return self._connection

    @property
    def stuck(self) -> bool:
        return self._keeper.stuck

    def recall(self, attempt: int, identity: RankId) -> list[int]:
        """The slots that this rank left to the keeper when it died."""
        return self._ask_about(attempt, protocol.Recall(*identity))[1]

    def list_copies(self, attempt: int, ranks: int) -> Sequence[tuple[int, int]]:
        """The rank and step of each copy that dead ranks left to the keeper."""
        return () if self.held is None else self._ask_about(attempt, protocol.ListCopies(ranks))[0].copies

    def recall_copy(self, attempt: int, origin: RankId, step: int) -> list[int]:
        return self._ask_about(attempt, protocol.RecallCopy(*origin, step))[1]

    def _ask_about(self, attempt: int, request: protocol.Request) -> tuple[Reply, list[int]]:
        if self._connection is None:
            return Reply(), []
        with self._folder.opened_attempt(attempt) as folder:
            return self._with_keeper(lambda keeper: keeper.ask(request, [folder]))

    @property
    def held(self) -> int | None:
        """The bytes that the keeper holds, or None if it is too old to hold copies."""
        return self._with_keeper(KeeperConnection.progress).held if self._connection else 0

    def hold_copy(self, request: protocol.HoldCopy, slot: int) -> None:
        with self._folder.opened_attempt(request.attempt) as folder:
            self._ask(request, [folder, slot])
        if not request.is_restored:
            self._copies.append((request, slot))

    def settle(self) -> None:
        if self._connection:
            self._ask(protocol.Settle())

    def attach(self, attempt: int, owner: ShardOwner, slots: Sequence[int]) -> ShardOwner:
        request = protocol.Attach(*owner.identity, owner.compression, clock_offset(), attempt)
        with self._folder.opened_attempt(attempt) as folder:
            reply = self._ask(request, [folder, *slots])
        self._attached = attempt, request, slots
        self.settling, deadline = True, time.monotonic() + _SECONDS_TO_FREE_MEMORY
        self._keeper.start(protocol.Settle(free=True, reuse=True), self._on_settled)
        while self.settling and time.monotonic() < deadline:
            time.sleep(0.001)
            self.collect()
        return owner._replace(compression=None) if reply.warning else owner

    def reuse_slots(self, size: int) -> None:
        """Puts the last run's pages behind the descriptors of our slots, which must be empty and not yet mapped."""
        if not (self._allows_reuse and self._attached):
            return
        # If the keeper dies, the next gets the descriptors as they then are.
        with contextlib.suppress(KeeperGoneError):
            for slot in (*self._attached[2], *(slot for _, slot in self._copies)):
                for other in self._keeper.ask(protocol.Reuse(size), [slot])[1]:
                    os.dup2(other, slot, inheritable=False)
                    os.close(other)

    def reserve(self, size: int, copies: int = 0) -> Reply:
        self._reserved = protocol.Reserve(size, copies)
        return self._with_keeper(lambda keeper: keeper.ask(self._reserved))[0]

    def start_write(self, slot: int, step: int) -> None:
        if slot not in self.writing:
            self.writing[slot] = step
            self._keeper.start(protocol.Write(slot), partial(self._on_written, slot, time.monotonic()))

    def publish(self, step: int) -> None:
        self.withheld |= self._ask(protocol.Publish(step)).step is None

    def collect(self, slots_to_wait_for: Sequence[int] = ()) -> None:
        """Takes the keeper's replies."""

        def is_done() -> bool:
            return not slots_to_wait_for or not (self.settling or set(slots_to_wait_for) & set(self.writing))

        self._with_keeper(lambda keeper: keeper.wait_until(is_done))

    def flush(self, hold: bool) -> None:
        """A write that has failed is tried again, if its slot still holds the step."""
        if not self.stuck:
            self._ask(protocol.Flush(hold))

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _ask(self, request: protocol.Request, descriptors: Sequence[int] = ()) -> Reply:
        reply = self._checked(self._with_keeper(lambda keeper: keeper.ask(request, descriptors))[0])
        if reply.warning:
            warn(reply.warning)
        return reply

    def _checked(self, reply: Reply) -> Reply:
        if reply.problem:
            raise self._folder.error(reply.problem, reply.error_code)
        return reply

    def _with_keeper(self, call: Callable[[KeeperConnection], _Result]) -> _Result:
        """The slots are ours too, so the death of a node's keeper loses nothing if another takes them."""
        while True:
            try:
                return call(self._keeper)
            except KeeperGoneError:
                recent = [each for each in self._replaced_at if each > time.monotonic() - _WITHIN_SECONDS]
                if self.fallback_reason or self.stuck or len(recent) == _MAX_NEW_KEEPERS or not self._replace_keeper():
                    raise

    def _replace_keeper(self) -> bool:
        self._replaced_at.append(began := time.monotonic())
        while time.monotonic() < began + _SECONDS_FOR_A_NEW_KEEPER:
            try:
                self._hand_over_to(*self._connect_to_node(_SECONDS_FOR_A_FIRST_ANSWER))
            except (client.NoDaemonError, KeeperGoneError, OSError):
                time.sleep(DAEMON_SECONDS)
            except SlurmRecoverError:  # as when the job is ending
                break
            else:
                warn("this node's keeper had ended, and a new one has taken over the snapshots")
                return True
        return False

    def _hand_over_to(self, keeper: KeeperConnection, poison_margin: float) -> None:
        try:
            if self._attached:
                attempt, request, slots = self._attached
                with self._folder.opened_attempt(attempt) as folder:
                    self._checked(keeper.ask(request, [folder, *slots])[0])
                    refusals = [keeper.ask(hold, [folder, slot])[0].problem for hold, slot in self._copies]
                if any(refusals):
                    warn(f"this node holds no copies of its peers' snapshots any more: {max(refusals)}")
                keeper.ask(self._reserved)
        except BaseException:
            keeper.close()
            raise
        if self._connection:
            if self.fallback_reason and self._attached:
                with contextlib.suppress(KeeperGoneError):
                    self._connection.ask(protocol.Detach())
            self._connection.close()
        self._connection, self.poison_margin, self.fallback_reason, self.settling = keeper, poison_margin, "", False
        self._allows_reuse = False
        for slot in self.writing:
            keeper.start(protocol.Write(slot), partial(self._on_written, slot, time.monotonic()))

    def _on_settled(self, reply: Reply, _: object) -> None:
        self.settling, self._allows_reuse = False, reply.allows_reuse
        if reply.warning:
            warn(reply.warning)

    def _on_written(self, slot: int, began: float, reply: Reply, _: object) -> None:
        del self.writing[slot]
        if reply.problem:
            self.failed.add(slot)
            self.outage.note_failure(self._folder.error(reply.problem, reply.error_code), began)
            return
        self.failed.discard(slot)
        if not self.failed:
            self.outage.end()
        self.withheld |= reply.step is None
        self.write_seconds = reply.seconds


def _why_no_daemon() -> str:
    folder = wire.socket_path().parent
    return "no daemon answers" + (f" (in a container, bind {folder})" if not os.path.isdir(folder) else "")
