"""A rank's side of the watch for hangs: a page that counts its steps, and a thread that says what it is doing."""

import atexit
import contextlib
import faulthandler
import functools
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from slurmrecover.monitor import last_step
from slurmrecover.storage.slot import new_slot
from slurmrecover.system.children import close_in_children, start_module
from slurmrecover.system.text import warn

STEP, FIRST_STEP, NEXT_VOTE, MARKS, ALLOWANCE, TELLS_DEATH, STALLED = range(7)  # a launcher's agent reads the last
DUMP_SIGNAL = signal.SIGRTMAX - 3
_MAX_FRAMES = 100
_SECONDS_BETWEEN_CHECKS = 2.0
_SECONDS_UNWATCHED = 1.0  # a loop that is over sooner is spared a process


class Heartbeat:
    """The rank's counters, in `cells`. It starts the watcher that reads them, and answers its questions."""

    def __init__(self, config: dict[str, Any], describe: Callable[[], dict[str, Any]], first: int) -> None:
        """`config` is for the watcher. `describe` is called on another thread."""
        self._page = new_slot(b"slurmrecover-heartbeat")
        os.ftruncate(self._page, mmap.PAGESIZE)
        self.cells = memoryview(mmap.mmap(self._page, mmap.PAGESIZE)).cast("q")
        self.cells[STEP] = self.cells[FIRST_STEP] = first
        self._config, self._describe = config, describe
        self._ended, self._pid = threading.Event(), os.getpid()
        self._connection, self._far_end = socket.socketpair()
        close_in_children(self._connection)
        if _is_retried():
            self.cells[TELLS_DEATH] = 1
            atexit.register(self._tell_at_exit)
        threading.Thread(target=self._serve, name="slurmrecover-heartbeat", daemon=True).start()

    def _tell_at_exit(self) -> None:
        """Of a rank that is killed, the watcher tells."""
        if os.getpid() == self._pid:
            self.cells[TELLS_DEATH] = 0
            last_step.tell(self._config["identity"], self.cells[STEP], getattr(sys, "last_value", None))

    @contextlib.contextmanager
    def slow(self, seconds: float) -> Iterator[None]:
        cells, outer = self.cells, self.cells[ALLOWANCE]
        cells[ALLOWANCE] = max(outer, round(seconds * 1000))
        cells[MARKS] += 1
        try:
            yield
        finally:
            cells[MARKS] += 1
            cells[ALLOWANCE] = outer

    def close(self) -> None:
        self.cells[TELLS_DEATH] = 0
        if sys.exc_info()[0] is None:  # a generator that is left early sees GeneratorExit
            atexit.unregister(self._tell_at_exit)
        self._ended.set()
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        """A watcher that has died is replaced, or the others would take its silence for a dead node's."""
        self._connection.settimeout(_SECONDS_BETWEEN_CHECKS)
        try:
            pause = 0.0 if self.cells[TELLS_DEATH] else _SECONDS_UNWATCHED
            while not self._ended.wait(pause):
                pause = _SECONDS_UNWATCHED
                if self._answer(self._start_watcher()) >= 0:
                    break
                self.cells[FIRST_STEP] = self.cells[STEP]  # the next has learned nothing
        except OSError as error:
            warn(f"hangs will not be detected, since no process can be started ({error.strerror})")
        finally:
            self._connection.close()
            self._far_end.close()
            os.close(self._page)

    def _answer(self, watcher: subprocess.Popen[bytes]) -> int:
        """Returns the watcher's status."""
        with contextlib.suppress(OSError):
            while watcher.poll() is None:
                with contextlib.suppress(TimeoutError):
                    if not self._connection.recv(4096):
                        break
                    self._connection.sendall(json.dumps(self._describe()).encode() + b"\n")
        return watcher.wait()

    def _start_watcher(self) -> subprocess.Popen[bytes]:
        """A process, so that it goes on while the rank is stopped, or stuck with the GIL."""
        descriptors = {"page": self._page, "dump": _dump_file()}
        config = json.dumps(self._config | descriptors | {"pid": os.getpid(), "proc": os.path.realpath("/proc/self")})
        return start_module("monitor.watcher", config, stdin=self._far_end.fileno(), pass_fds=[*descriptors.values()])


def _is_retried() -> bool:
    from slurmrecover.monitor.report import is_retried  # which would double an idle watcher's memory

    return is_retried()


@functools.cache
def _dump_file() -> int:
    """The handler stays for good: without one, a watcher's late signal would kill the rank."""
    faulthandler.register(DUMP_SIGNAL, descriptor := new_slot(b"slurmrecover-stacks"))
    return descriptor


def describe(loop_thread: int, storage: Iterable[Any], votes: Iterable[Any], own_group: object) -> dict[str, Any]:
    """What a rank's threads are doing. `storage` and `votes` are where it waits for its folder, and for other ranks."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = {ident: _outwards(frame) for ident, frame in sys._current_frames().items()}
    del stacks[threading.get_ident()]
    loop = stacks.pop(loop_thread, [])
    return {
        "stack": _lines(loop),
        "threads": {f"{names.get(ident, ident)}": _lines(frames) for ident, frames in stacks.items()},
        "in_storage": any(frame.f_code is each.__code__ for each in storage for frame in loop),
        "in_vote": any(frame.f_code is each.__code__ for each in votes for frame in loop),
        "collectives": _collectives_entered(own_group),
        "allocations": _allocations(),
    }


def _outwards(frame: FrameType | None) -> list[FrameType]:
    frames: list[FrameType] = []
    while frame and len(frames) < _MAX_FRAMES:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _lines(frames: list[FrameType]) -> list[str]:
    return [f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" for frame in frames]


def _collectives_entered(own_group: object) -> dict[str, int]:
    counts: dict[str, int] = {}
    with contextlib.suppress(KeyError, AttributeError):
        for group, name in list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_names.items()):
            with contextlib.suppress(RuntimeError):
                counts |= {} if group is own_group else {name: group._get_sequence_number_for_group()}
    return counts


def _allocations() -> int:
    """A loop that mostly waits for its GPU is always found on the same line, but it makes tensors."""
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            return sum(cuda.memory_stats(gpu).get("allocation.all.allocated", 0) for gpu in range(cuda.device_count()))
    return 0
