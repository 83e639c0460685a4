"""How the living ranks of a job agree: over a gloo group of our own, over MPI, over sockets, or alone."""

import contextlib
import datetime
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from slurmrecover.checkpoint.runtime.jax_service import JaxStore, jax_coordination, skip_barrier_after_error
from slurmrecover.checkpoint.runtime.rendezvous import FIRST_CONTACT, FIX, NEVER, Rendezvous
from slurmrecover.checkpoint.runtime.slow_hint import SlowHint
from slurmrecover.checkpoint.runtime.sockets import Sockets
from slurmrecover.checkpoint.state.arrays import Bytes
from slurmrecover.errors import CheckpointError
from slurmrecover.protocol.ranks import RankId

ALONE = RankId(0, 1)
_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_MAX_BROADCAST = 1 << 30
_PASSED_AT_ONCE = 16 << 20
_MAX_TEXT = 1 << 36
_STEPS_WITHOUT_THREADS = 16
_SECONDS_TO_PART = 1.0
_SECONDS_BETWEEN_TESTS = 0.0005
_UNUSED_TAG = 1  # the collectives have 0
FIRST_FREE_TAG = 2
_RANK_ENDED = "Another rank has ended, or does not make the same Checkpointer calls; its output says why."
_NO_CONTACT = f"The ranks could not connect to each other; unless one of them has ended, {FIX}."
_Value = TypeVar("_Value")
_abandoned: list[Any] = []  # requests, which keep alive the memory that MPI may still use
# `if rank == 0: save()` is a habit from torch.save, and here it would hang without a word.
_slow_ranks = SlowHint(120.0, "waited {:g} s for the other ranks; every rank must make each Checkpointer call")


class Ranks:
    """The collectives that a Checkpointer needs. Every rank makes the same calls.

    This one is for a single rank. The others replace `reduce` and `broadcast`, and add the calls between two ranks,
    which any thread may make under a tag of its own.
    """

    def __init__(self, identity: RankId, group: Any = None, allows_threads: bool = True) -> None:
        self.identity, (self.rank, self.size), self.group = identity, identity, group
        self.allows_threads = allows_threads  # to make a call while the job's own thread is in one of its collectives

    def reduce(self, values: Sequence[int], combine: np.ufunc) -> list[int]:
        return list(values)

    def broadcast(self, memory: Bytes, root: int) -> None:
        pass

    def send(self, memory: Bytes, peer: int, tag: int) -> None:
        raise CheckpointError(_RANK_ENDED)

    def receive(self, memory: Bytes, peer: int, tag: int) -> None:
        raise CheckpointError(_RANK_ENDED)

    def connect(self, peer: int) -> None:
        """Both ranks call it, before any of their threads sends to the other."""

    def interrupt(self, peer: int) -> None:
        """Makes the calls that wait for that rank raise. No call works afterwards."""

    def is_disconnected(self, peer: int) -> bool:
        """Whether a call that still waits for that rank never returns."""
        return False

    def call_before_end(self, work: Callable[[], None]) -> None:
        """Where the script can end the library under a thread of ours."""

    def gather(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's values, by rank."""
        count = len(values)
        table = self.total([0] * (count * self.rank) + [*values] + [0] * (count * (self.size - 1 - self.rank)))
        return [table[at : at + count] for at in range(0, len(table), count)]

    def exchange(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, by rank."""
        found = []
        for rank, [size] in enumerate(self.gather([len(data)])):
            if message := bytearray(data if rank == self.rank else size):
                self.broadcast(np.frombuffer(message, np.uint8), rank)
            found.append(bytes(message))
        return found

    def broadcast_among(self, memory: Bytes, members: Sequence[int]) -> None:
        """From the first of those ranks to the others, down a tree. Only they call it."""
        place = members.index(self.rank)
        for start in range(0, len(memory), _PASSED_AT_ONCE):
            if place:
                self.receive(memory[start : start + _PASSED_AT_ONCE], members[(place - 1) // 2], 0)
            for child in members[2 * place + 1 : 2 * place + 3]:
                self.send(memory[start : start + _PASSED_AT_ONCE], child, 0)

    def minimum(self, values: Sequence[int]) -> list[int]:
        return self.reduce(values, np.minimum)

    def total(self, values: Sequence[int]) -> list[int]:
        return self.reduce(values, np.add)

    def all(self, is_true: bool) -> bool:
        return bool(self.minimum([is_true])[0])

    def first(self, value: Any) -> tuple[int, Any] | None:
        """The lowest rank whose value is not empty, and that value, which travels as JSON."""
        text = json.dumps(value).encode() if value else b""
        [lowest] = self.minimum([(self.rank if value else self.size) * _MAX_TEXT + len(text)])
        speaker, length = divmod(lowest, _MAX_TEXT)
        if speaker == self.size:
            return None
        message = bytearray(text if self.rank == speaker else bytes(length))
        self.broadcast(np.frombuffer(message, np.uint8), speaker)
        return speaker, json.loads(message)

    def raise_together(self, error: CheckpointError | None) -> None:
        """Raises on every rank, with the cause, if any has an error."""
        if first := self.first(str(error or "")):
            raise error or _error_of(*first)

    def together(self, work: Callable[..., _Value], *arguments: Any) -> _Value:
        """If one rank fails, all raise, rather than the others waiting for it."""
        try:
            value = work(*arguments)
        except CheckpointError as error:
            self.raise_together(error)
            raise
        self.raise_together(None)
        return value

    def on_rank_0(self, work: Callable[..., _Value], *arguments: Any) -> _Value | None:
        """The others wait for it, share its error, and get None."""
        return self.together(lambda: None if self.rank else work(*arguments))

    def from_rank_0(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """The same, but all get its result as JSON gives it back, or None for one that is false or empty."""
        failure = value = None
        try:
            value = None if self.rank else work(*arguments)
        except CheckpointError as error:
            failure = error
        _, (problem, result) = self.first((failure or value) and (str(failure or ""), value)) or (0, ("", None))
        if failure or problem:
            raise failure or _error_of(0, problem)
        return result


def _error_of(rank: int, text: str) -> CheckpointError:
    return CheckpointError(f"On rank {rank}: {text}")


class TreeRanks(Ranks):
    """Collectives over `send` and `receive`. A ring would connect every pair; a tree needs N links and 2 log N hops."""

    def __init__(self, identity: RankId) -> None:
        super().__init__(identity)
        self._parents = [(self.rank - 1) // 2] if self.rank else []
        self._children = [child for child in (2 * self.rank + 1, 2 * self.rank + 2) if child < self.size]
        self._neighbours = [*self._parents, *self._children]

    def broadcast(self, memory: Bytes, root: int) -> None:
        towards_root = self._neighbour_towards(root)
        if towards_root is not None:
            self.receive(memory, towards_root, 0)
        for neighbour in self._neighbours:
            if neighbour != towards_root:
                self.send(memory, neighbour, 0)

    def _neighbour_towards(self, rank: int) -> int | None:
        if rank == self.rank:
            return None
        while rank and rank not in self._children:
            rank = (rank - 1) // 2
        return rank or self._parents[0]

    def reduce(self, values: Sequence[int], combine: np.ufunc) -> list[int]:
        ours = np.array(values, np.int64)
        theirs = np.empty_like(ours)
        with _slow_ranks.watch() if self.rank == 0 and self._children else contextlib.nullcontext():
            for child in self._children:
                self.receive(theirs.view(np.uint8), child, 0)
                combine(ours, theirs, out=ours)
        for parent in self._parents:
            self.send(ours.view(np.uint8), parent, 0)
        self.broadcast(ours.view(np.uint8), 0)
        return [*map(int, ours)]


class TorchRanks(TreeRanks):
    """A gloo group of our own on the CPU: it needs no working GPU, and cannot mix with the job's collectives."""

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        super().__init__(RankId(torch.distributed.get_rank(), torch.distributed.get_world_size()))
        with _peers_alive(), _slow_ranks.watch():
            rendezvous = Rendezvous.of_torch(self.identity, self._neighbours)
        with _peers_alive(_NO_CONTACT):
            self.group = rendezvous.new_group()
        self._timeout, self._failure = FIRST_CONTACT, _NO_CONTACT
        self.minimum([0])  # connects now, since only an open connection tells of a peer's death
        self._timeout, self._failure = NEVER, _RANK_ENDED

    def _pass(self, send_or_receive: Callable[..., Any], memory: Any, peer: int, tag: int) -> None:
        with _peers_alive(self._failure):
            send_or_receive(self._torch.from_numpy(memory), peer, self.group, tag).wait(self._timeout)

    def send(self, memory: Bytes, peer: int, tag: int) -> None:
        self._pass(self._torch.distributed.isend, memory, peer, tag)

    def receive(self, memory: Bytes, peer: int, tag: int) -> None:
        self._pass(self._torch.distributed.irecv, memory, peer, tag)

    def connect(self, peer: int) -> None:
        """Gloo connects a pair at its first message, which two threads must not do at once."""
        dist = self._torch.distributed
        with _peers_alive(_NO_CONTACT):
            (dist.isend if peer < self.rank else dist.irecv)(self._torch.zeros(1), peer, self.group).wait(FIRST_CONTACT)

    def interrupt(self, peer: int) -> None:
        """Gloo has no call for that, but closes its connections when a wait times out."""
        with contextlib.suppress(RuntimeError):
            self.group.recv([self._torch.zeros(1)], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))

    def is_disconnected(self, peer: int) -> bool:
        """When a connection closes, gloo wakes every call but the one whose message has half arrived."""
        try:
            self.group.recv([self._torch.zeros(1)], peer, _UNUSED_TAG)
        except RuntimeError:
            return True
        return False


class JaxRanks(TreeRanks):
    """The processes of `jax.distributed`. Its collectives need the GPUs, so these meet in its store and use sockets."""

    def __init__(self, coordination: Any) -> None:
        super().__init__(RankId(sys.modules["jax"].process_index(), coordination.num_processes))
        skip_barrier_after_error()
        master = coordination.coordinator_address.rpartition(":")[0].strip("[]")
        with _peers_alive(), _slow_ranks.watch():
            rendezvous = Rendezvous(self.identity, self._neighbours, master, partial(JaxStore, coordination.client))
        with _peers_alive(_NO_CONTACT):
            self._sockets = Sockets(self.rank, rendezvous)
        for neighbour in self._neighbours:
            self.connect(neighbour)

    def send(self, memory: Bytes, peer: int, tag: int) -> None:
        with _peers_alive():
            self._sockets.send(memory, peer, tag)

    def receive(self, memory: Bytes, peer: int, tag: int) -> None:
        with _peers_alive():
            self._sockets.receive(memory, peer, tag)

    def connect(self, peer: int) -> None:
        with _peers_alive(_NO_CONTACT):
            self._sockets.connect(peer)

    def interrupt(self, peer: int) -> None:
        self._sockets.interrupt()


@contextlib.contextmanager
def _peers_alive(failure: str = _RANK_ENDED) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise CheckpointError(failure) from error


class MpiRanks(Ranks):
    """A copy of mpi4py's world, for a job without torch.distributed."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, group = mpi, mpi.COMM_WORLD.Dup()
        super().__init__(RankId(group.Get_rank(), group.Get_size()), group, mpi.Query_thread() == mpi.THREAD_MULTIPLE)
        self._is_interrupted = False

    def send(self, memory: Bytes, peer: int, tag: int) -> None:
        self._await(self.group.Isend(memory, peer, tag))

    def receive(self, memory: Bytes, peer: int, tag: int) -> None:
        self._await(self.group.Irecv(memory, peer, tag))

    def interrupt(self, peer: int) -> None:
        self._is_interrupted = True

    def call_before_end(self, work: Callable[[], None]) -> None:
        """MPI_Finalize begins by deleting the attributes of COMM_SELF."""
        self._mpi.COMM_SELF.Set_attr(self._mpi.Comm.Create_keyval(delete_fn=lambda *_: work()), True)

    def _await(self, request: Any) -> None:
        """MPI's own wait spins on a core, and cannot be ended."""
        while not request.Test():
            if self._is_interrupted:
                _abandoned.append(request)
                with contextlib.suppress(self._mpi.Exception):
                    request.Cancel()
                raise CheckpointError(_RANK_ENDED)
            time.sleep(_SECONDS_BETWEEN_TESTS)

    def broadcast(self, memory: Bytes, root: int) -> None:
        for start in range(0, len(memory), _MAX_BROADCAST):
            self.group.Bcast(memory[start : start + _MAX_BROADCAST], root)

    def reduce(self, values: Sequence[int], combine: np.ufunc) -> list[int]:
        result = np.array(values, np.int64)
        self.group.Allreduce(self._mpi.IN_PLACE, result, self._mpi.MIN if combine is np.minimum else self._mpi.SUM)
        return [int(value) for value in result]


def find_ranks() -> Ranks:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return TorchRanks()
    if (coordination := jax_coordination()) and coordination.num_processes > 1:
        return JaxRanks(coordination)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and mpi.COMM_WORLD.Get_size() > 1:
        return MpiRanks(mpi)
    name = next((name for name in _COUNTS if name in os.environ), None)
    if name and os.environ[name] != "1":
        raise CheckpointError(
            f"This job has {os.environ[name]} ranks ({name}) and no way for them to agree on a step; call "
            "torch.distributed.init_process_group() or jax.distributed.initialize() or import mpi4py.MPI first, "
            "or pass independent=True and give each its own folder."
        )
    return Ranks(ALONE)


class TimedRanks(Ranks):
    """Wraps a job's ranks, and calls them to a vote when their steps have become slower than they planned for.

    The ranks agree on the step of their next vote, not on its time, since none may wait for the others at a step that
    they have passed. Each time that the timer is set, they owe each other one exchange of their current steps. Its
    thread makes that when the time has run out, while the job's own thread may be inside a collective of the next
    step. If any other call comes first, the job's thread makes it then, so that nothing overtakes it.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks.identity, ranks.group, ranks.allows_threads)
        self.is_due = False  # the job must call `settle` at the end of its step
        self.vote_step: float = math.inf  # at whose end the ranks have agreed to vote
        self.untimed = ranks  # for calls between two ranks, which overtake nothing
        self._current_step: Callable[[], int] = int
        self._thread: threading.Thread | None = None
        self._cut_short = threading.Event()
        self._is_owed = self._thread_exchanges = False

    def set_timer(self, deadline: float, current_step: Callable[[], int]) -> None:
        """All ranks call it at the same step, with deadlines that they have agreed on."""
        if self._thread or self.vote_step < math.inf:
            return
        if not self.allows_threads:
            self.vote_step = current_step() + _STEPS_WITHOUT_THREADS
            return
        self._current_step, self._is_owed, self._thread_exchanges = current_step, True, False
        self._cut_short.clear()
        self._thread = threading.Thread(target=self._run, args=(deadline,), name="slurmrecover-timer", daemon=True)
        self._thread.start()

    def clear_timer(self) -> None:
        """After a vote, which has made a new plan."""
        self.settle()
        self.vote_step = math.inf

    def _run(self, deadline: float) -> None:
        if not self._cut_short.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX)):
            self.is_due = True
        elif not self._thread_exchanges:
            return
        with contextlib.suppress(CheckpointError, ValueError):  # a rank or the group has gone; the next vote says so
            self._exchange()

    def _exchange(self) -> None:
        """The next step, since the job's thread may just have passed the end of this one."""
        self._is_owed = False
        is_due, step = self.untimed.minimum([-self.is_due, -self._current_step() - 1])
        self.vote_step = -step if is_due else math.inf

    def settle(self) -> None:
        if self._thread:
            self._cut_short.set()
            self._thread.join()
            self._thread = None
            if self._is_owed:
                self._exchange()
            self.is_due = False

    def close(self, failed: bool) -> None:
        """A rank that has left the loop must not keep a slower one waiting, nor wait long for one that is dead."""
        if self._thread:
            self._thread_exchanges = not failed
            self._cut_short.set()
            self._thread.join(0 if failed else _SECONDS_TO_PART)

    def reduce(self, values: Sequence[int], combine: np.ufunc) -> list[int]:
        self.settle()
        return self.untimed.reduce(values, combine)

    def broadcast(self, memory: Bytes, root: int) -> None:
        self.settle()
        self.untimed.broadcast(memory, root)

    def broadcast_among(self, memory: Bytes, members: Sequence[int]) -> None:
        self.settle()
        self.untimed.broadcast_among(memory, members)
