"""What a keeper does with each request: it holds the slots of a job's ranks on one node, and their peers' copies."""

import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurmrecover.errors import CheckpointError
from slurmrecover.keeper.attempt import AttemptFolder, SupersededError
from slurmrecover.keeper.peer_copy import QUIET_SECONDS, PeerCopy
from slurmrecover.keeper.rank_buffers import RankBuffers
from slurmrecover.keeper.unused_slots import UnusedSlots
from slurmrecover.protocol import keeper as protocol
from slurmrecover.protocol.keeper import Reply
from slurmrecover.protocol.ranks import RankId
from slurmrecover.storage.compression import find_codec
from slurmrecover.storage.parallel import in_parallel
from slurmrecover.storage.slot import clock_offset, is_slot
from slurmrecover.storage.writer import ShardOwner, Writer
from slurmrecover.system.mounts import dies_with

# A dead rank's slots count against the job's memory, so they wait only this long for a restart.
_HOLD_SECONDS = 120.0
_MAX_REMEMBERED = 512
_Held = RankBuffers | PeerCopy


class Limits(NamedTuple):
    """What a site allows a keeper. The defaults are for one that a job has started by itself."""

    threads: int = 32
    connections: int = 256
    memory: float = math.inf


class Keeper:
    """Answers the requests of ranks and of the daemon, each on the caller's thread."""

    def __init__(self, limits: Limits, inside_job: bool = False) -> None:
        self._limits, self._inside_job = limits, inside_job
        self._writer = Writer(limits.threads)
        self._lock = threading.Lock()
        self._poisoned_since = math.inf
        self._buffers: list[RankBuffers] = []  # oldest first: a job may run several steps in turn
        self._connected: dict[socket.socket, RankBuffers] = {}
        self._copies: dict[PeerCopy, socket.socket | None] = {}  # each with the rank that may still fill it
        self._unused = UnusedSlots()
        self._replacing = threading.Lock()

    def answer(
        self, connection: socket.socket, request: protocol.Request, descriptors: list[int]
    ) -> tuple[Reply, list[int]]:
        """Takes from `descriptors` those that it keeps, and returns new ones to send."""
        try:
            return self._answer(connection, request, descriptors)
        except SupersededError:
            return Reply(problem="a later run has started writing there"), []

    def _answer(
        self, connection: socket.socket, request: protocol.Request, descriptors: list[int]
    ) -> tuple[Reply, list[int]]:
        buffers = self._connected.get(connection)
        reply = Reply()
        match request:
            case protocol.Progress():
                reply = self._progress()
            case protocol.Recall(rank, ranks) if descriptors:
                folder = os.fstat(descriptors[0])
                left = [each for each in self._of_dead_ranks() if each.owner.identity == RankId(rank, ranks)]
                ours = [each for each in left if each.attempt.is_same(folder)]
                for each in ours:
                    each.note_user(connection)
                return reply, [slot for each in ours for slot in each.duplicate_clean_slots()]
            case protocol.ListCopies(ranks) if descriptors:
                reply = Reply(copies=tuple(self._copies_to_lend(descriptors[0], ranks)))
            case protocol.RecallCopy(rank, ranks, step) if descriptors:
                if copy := self._copies_to_lend(descriptors[0], ranks).get((rank, step)):
                    copy.note_user(connection)
                    return reply, copy.duplicate()
            case protocol.HoldCopy() if len(descriptors) == 2:
                reply = self._hold_copy(connection, request, descriptors)
            case protocol.Settle(free, reuse):
                reply = self._settle(free, reuse)
            case protocol.Reuse(size) if buffers and descriptors:
                return reply, self._reuse(connection, [buffers, *self._copies_of(connection)], descriptors[0], size)
            case protocol.Attach() if len(descriptors) == 3 and buffers is None:
                reply = self._attach(connection, request, descriptors)
            case protocol.Reserve(size, copies) if buffers:
                reply = self._reserve(buffers, 2 * size + copies)
            case protocol.Write(slot) if buffers and slot in (0, 1):
                reply = Reply(buffers.write(slot))
            case protocol.Publish(step) if buffers:
                reply = Reply(buffers.publish(step))
            case protocol.Flush(hold) if buffers:
                buffers.keep_after_exit = hold
                for copy in self._copies_of(connection):
                    copy.keep_after_exit = hold
                buffers.flush()
                reply = Reply(max(buffers.steps, default=None), buffers.problem)
            case protocol.Detach() if buffers:
                buffers.free_memory()
                for copy in self._copies_of(connection):
                    copy.free_memory()
            case protocol.Poison(since):
                reply = Reply(problem=self._poison(since))
            case protocol.Withdraw(step) if buffers:
                buffers.withdraw(step)
            case protocol.ClearPoison():
                self._poisoned_since = math.inf
            case protocol.Finish(poisoned_since) | protocol.Evacuate(poisoned_since):
                reply = self._finish(poisoned_since)
            case protocol.Quit():
                pass
            case _:
                reply = Reply(problem="the keeper got a request out of order")
        return reply, []

    def disconnect(self, connection: socket.socket) -> str:
        """The rank has died or closed. Returns what kept its snapshots from being written."""
        with self._lock:
            buffers = self._connected.pop(connection, None)
        if buffers is None:
            return ""
        copies = self._copies_of(connection)
        buffers.flush()
        if self._inside_job:  # no epilog follows
            self._secure(copies, QUIET_SECONDS)
        if not buffers.problem:  # otherwise the epilog tries again
            self._release_after(_HOLD_SECONDS if buffers.keep_after_exit else 0, [buffers], copies)
        return _first_problem([buffers, *copies])

    def _release_after(self, seconds: float, own: Sequence[RankBuffers], copies: Sequence[PeerCopy]) -> None:
        def release() -> None:
            _free_the_written(own)
            self._secure(copies, QUIET_SECONDS)
            _free_the_written(copies)

        _call_later(seconds, release)

    def _progress(self) -> Reply:
        writer, held = self._writer, self._all_held()
        return Reply(
            moved=writer.moved + writer.watched,
            unwritten=sum(each.unwritten for each in held),
            bandwidth=writer.bandwidth,
            held=sum(each.size for each in held) + self._unused.size,
        )

    def _all_held(self) -> list[_Held]:
        return [*self._buffers, *self._copies]

    def _hold_copy(self, connection: socket.socket, request: protocol.HoldCopy, descriptors: list[int]) -> Reply:
        if problem := _why_refused(connection, descriptors):
            return Reply(problem=problem)
        attempt = AttemptFolder(descriptors[0], request.attempt)
        copy = PeerCopy(RankId(request.rank, request.ranks), attempt, descriptors[1], self._writer)
        descriptors.clear()
        copy.note_user(connection)
        with self._lock:
            kept = {each: holder for each, holder in self._copies.items() if not each.is_freed}
            self._copies = kept | {copy: None if request.is_restored else connection}
        if request.is_restored:
            self._release_after(_HOLD_SECONDS, [], [copy])
        return Reply()

    def _copies_of(self, connection: socket.socket) -> list[PeerCopy]:
        return [copy for copy, holder in self._copies.items() if holder is connection]

    def _copies_of_dead_ranks(self) -> list[PeerCopy]:
        living = self._living()
        return [copy for copy, holder in self._copies.items() if holder not in living]

    def _copies_to_lend(self, folder: int, ranks: int) -> dict[tuple[int, int], PeerCopy]:
        """By rank and step."""
        identity = os.fstat(folder)
        left = (each for each in self._copies_of_dead_ranks() if each.keep_after_exit or each.problem)
        ours = (each for each in left if each.attempt.is_same(identity) and each.origin.size == ranks)
        return {(each.origin.rank, stamp.step): each for each in ours if (stamp := each.stamp)}

    def _secure(self, copies: Sequence[PeerCopy], patience: float) -> None:
        """`patience` is the time that their own nodes get to begin."""
        due = time.monotonic() + patience
        in_parallel(lambda copy: copy.secure(due), copies, self._limits.threads)

    def _attach(self, connection: socket.socket, request: protocol.Attach, descriptors: list[int]) -> Reply:
        if problem := _why_refused(connection, descriptors):
            return Reply(problem=problem)
        owner, warning = ShardOwner(RankId(request.rank, request.ranks), request.compression), ""
        try:
            if owner.compression:
                find_codec(owner.compression)
        except CheckpointError:
            warning = f"this node's keeper lacks {owner.compression}, so checkpoints are not compressed"
            owner = owner._replace(compression=None)
        attempt = AttemptFolder(descriptors[0], request.attempt)
        buffers = RankBuffers(owner, attempt, descriptors[1:], request.clock_offset - clock_offset(), self._writer)
        descriptors.clear()
        buffers.note_user(connection)
        with self._lock:
            buffers.poisoned_since = self._poisoned_since
            self._connected[connection] = buffers
            self._buffers.append(buffers)
            forgotten = [each for each in self._buffers[:-_MAX_REMEMBERED] if not each.size]
            self._buffers = [each for each in self._buffers if each not in forgotten]
        for each in forgotten:
            each.close()
        buffers.adopt()
        return Reply(warning=warning)

    def _reuse(self, connection: socket.socket, own: Sequence[_Held], empty: int, size: int) -> list[int]:
        status = os.fstat(empty)
        holder = next((each for each in own if status.st_ino in each.inodes), None)
        with self._replacing:  # a rank that attached twice has left its slots twice, and each may go out only once
            in_use = {inode for each in self._all_held() for inode in each.inodes}
            if not holder or status.st_size or (slot := self._unused.take(size, connection, in_use)) is None:
                return []
            holder.replace(status.st_ino, slot)
        return [slot]

    def _reserve(self, buffers: RankBuffers, size: int) -> Reply:
        self._unused.free()
        with self._lock:
            buffers.reserved = size
            held = sum(each.size for each in self._all_held())
            growth = sum(
                max(0, each.reserved - each.size - sum(copy.size for copy in self._copies_of(connection)))
                for connection, each in self._connected.items()
            )
            reply = Reply(growth=growth, ranks=len(self._connected))
        if held + growth > self._limits.memory:
            reply.warning = (
                f"this node's snapshots need {(held + growth) >> 20} MiB, "
                f"and the site's keeper.memory_percent allows {int(self._limits.memory) >> 20} MiB"
            )
        return reply

    def _living(self) -> dict[socket.socket, RankBuffers]:
        """Asks the kernel, since their own threads may not have woken yet."""
        with self._lock:
            poll = select.poll()
            for connection in self._connected:
                poll.register(connection, select.POLLHUP)
            closed = dict(poll.poll(0))
            return {each: buffers for each, buffers in self._connected.items() if each.fileno() not in closed}

    def _of_dead_ranks(self) -> list[RankBuffers]:
        known, living = list(self._buffers), self._living().values()
        return [buffers for buffers in known if buffers not in living]

    def _settle(self, free: bool, reuse: bool) -> Reply:
        dead = [buffers for buffers in self._of_dead_ranks() if buffers.size]
        copies = self._copies_of_dead_ranks()
        in_parallel(RankBuffers.flush, dead, self._limits.threads)
        self._secure(copies, 0)  # a later run asks, so every node that lives has long begun
        if free:
            _free_the_written([*dead, *copies], self._unused if reuse else None)
            if self._unused.size:
                _call_later(_HOLD_SECONDS, self._unused.free)
        problem = _first_problem([*dead, *copies])
        warning = problem and f"an earlier run's last snapshots could not be written ({problem})"
        return Reply(warning=warning, allows_reuse=reuse)

    def _poison(self, since: float) -> str:
        with self._lock:
            self._poisoned_since = min(self._poisoned_since, since)
            marked = list(self._buffers)
            for buffers in marked:  # all are marked before any can wait for the disk
                buffers.poisoned_since = min(buffers.poisoned_since, since)
        problem = ""
        for buffers in marked:
            try:
                buffers.revoke()
            except OSError as error:
                problem = f"a suspect checkpoint could not be revoked ({error.strerror})"
        return problem

    def _finish(self, poisoned_since: float | None) -> Reply:
        problem = "" if poisoned_since is None else self._poison(poisoned_since)
        began, copies = time.monotonic(), list(self._copies)
        in_parallel(RankBuffers.flush, list(self._buffers), self._limits.threads)
        self._secure(copies, began + QUIET_SECONDS - time.monotonic())
        latest = {buffers.owner.identity.rank: buffers for buffers in self._buffers}.values()
        common = set.intersection(*(buffers.steps for buffers in latest)) if latest else set()
        return Reply(max(common, default=None), problem or _first_problem([*latest, *copies]))


def _why_refused(connection: socket.socket, descriptors: Sequence[int]) -> str:
    """For a folder and its slots."""
    if not all(map(is_slot, descriptors[1:])):
        return "the keeper accepts only slots that are sealed against shrinking"
    if dies_with(descriptors[0], protocol.peer_pid(connection)):
        return "it exists only inside this container, and would be lost with it"
    return ""


def _first_problem(held: Sequence[_Held]) -> str:
    return next((each.problem for each in held if each.problem), "")


def _free_the_written(held: Sequence[_Held], unused: UnusedSlots | None = None) -> None:
    for each in held:
        if not each.problem:
            each.free_memory(unused)


def _call_later(seconds: float, work: Callable[[], None]) -> None:
    later = threading.Timer(seconds, work)
    later.daemon = True
    later.start()
