"""The standby: it does the imports, waits, forks each task of each launch, and stands between it and its proxy."""

import contextlib
import ctypes
import gc
import json
import marshal
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from . import process, warm_start
from .imports import side_effects
from .imports.preload import Preloader
from .imports.preloaded import Imports, NoStandbyError
from .proxy import FORWARDED, TAKEN
from .warm_start import WarmStart

_REQUEST_SECONDS = 5.0
# Slurm sends a job's signal to each of its steps, so a task may get it both directly and through its proxy.
_DIRECT_BEFORE_SECONDS, _DIRECT_AFTER_SECONDS = 5.0, 0.25
_OOM_SCORE = Path("/proc/self/oom_score_adj")
_TITLE = process.read("/proc/self/cmdline")
_MAX_FILES, _SIGNAL_INFO, _PR_SET_CHILD_SUBREAPER = 253, 128, 36


@dataclass
class _Task:
    pid: int
    direct: dict[int, float] = field(default_factory=dict)  # when each signal last came so
    due: list[tuple[float, int]] = field(default_factory=list)  # those from its proxy


def main() -> WarmStart:
    supervisor, *listeners = (socket.socket(fileno=int(each)) for each in os.environ[process.ROLE].split())

    def tell(**news: object) -> None:
        supervisor.sendall(json.dumps(news).encode() + b"\n")

    def give_up() -> NoReturn:
        tell(late=sorted(preloader.late), causes=preloader.causes)
        preloader.effects.remove_folders()
        os._exit(0)

    try:
        warm_start.die_with_parent()
        process.overwrite(process.ARGUMENTS, process.TITLE)
        with supervisor.makefile("rb") as stream:
            plan = json.loads(stream.readline())
        surroundings, score = process.surroundings(), _OOM_SCORE.read_text()
        _OOM_SCORE.write_text("1000")  # when memory runs out, the kernel is to end this, and no rank
        del os.environ[warm_start.PADDING]
        process.change_environment(process.changes(dict(os.environ), process.without_hook(dict(os.environ))))
        preloader = Preloader(plan, tell, give_up)
        imports = preloader.run()
        if preloader.is_spoilt:
            give_up()
        imports.hide()
        gc.collect()
        gc.freeze()  # or each rank's first collection would copy all these pages
        server = _Server(supervisor, listeners, imports, surroundings, score, tell)
    except (NoStandbyError, Exception) as error:
        tell(cold=str(error) if isinstance(error, NoStandbyError) else f"the standby has failed with {error!r}")
        raise
    if warm := server.run():
        return warm
    preloader.effects.remove_folders()
    os._exit(0)


class _Server:
    def __init__(
        self,
        supervisor: socket.socket,
        listeners: list[socket.socket],
        imports: Imports,
        surroundings: dict[str, object],
        oom_score: str,
        tell: Callable[..., None],
    ) -> None:
        self._supervisor, self._listeners, self._tell = supervisor, listeners, tell
        self._imports, self._surroundings, self._oom_score = imports, surroundings, oom_score
        self._tasks: dict[socket.socket, _Task] = {}
        self._library_files = set(side_effects.library_files())
        self._checked_for: str | None = None  # a launch
        self._changed_file: str | None = None
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers := [*FORWARDED, signal.SIGCHLD])
        mask = (ctypes.c_uint64 * 16)(sum(1 << (each - 1) for each in numbers))
        self._signals: int = ctypes.CDLL(None).signalfd(-1, mask, os.O_NONBLOCK)

    def run(self) -> WarmStart | None:
        """Returns in each task's fork, and with None once the standby is done."""
        self._tell(ready=True)
        self._supervisor.recv(1)
        for each in self._listeners:
            each.listen(1024)
        waiting = [self._supervisor, *self._listeners]
        while self._tasks or waiting:
            due = min((moment for task in self._tasks.values() for moment, _ in task.due), default=None)
            seconds = None if due is None else max(0.0, due - time.monotonic())
            sources: list[Any] = [self._signals, *self._tasks, *waiting]
            for source in select.select(sources, [], [], seconds)[0]:
                if source in self._tasks:
                    self._hear(source)
                elif source is self._supervisor:
                    waiting = []
                    self._stop_serving()
                elif source in waiting and (warm := self._accept(source)):
                    return warm
            self._take_signals()
        return None

    def _stop_serving(self) -> None:
        for each in self._listeners:
            each.close()
        if self._tasks:  # or the launcher learns it from the end of the job step
            with contextlib.suppress(OSError):
                self._tell(left=True)

    def _accept(self, listener: socket.socket) -> WarmStart | None:
        connection, files = listener.accept()[0], list[int]()
        try:
            connection.settimeout(_REQUEST_SECONDS)
            if not process.is_ours(connection):
                raise ConnectionError
            files = socket.recv_fds(connection, 1, _MAX_FILES)[1]
            with connection.makefile("rb") as stream:
                task = marshal.loads(stream.read(int.from_bytes(stream.read(4), "big")))
            if why := self._objection(task):
                self._tell(refused=why)
                raise ConnectionRefusedError
            _OOM_SCORE.write_text(self._oom_score)
            pid = os.fork()
        except (OSError, EOFError):
            pid = None
        if pid == 0:
            return self._start(task, files, connection)
        for file in files:
            os.close(file)
        if pid:
            self._tasks[connection] = _Task(pid)
        else:
            connection.close()
        return None

    def _objection(self, task: dict[str, Any]) -> str:
        if differing := [name for name, value in self._surroundings.items() if task["surroundings"][name] != value]:
            return f"a task's {differing[0]} differs from its standby's"
        if self._library_files.intersection(task["files"]):
            return "a task has inherited too many open files"
        if name := self._imports.changed_variable(process.without_hook(task["environment"])):
            return f"a task's {name} differs from its standby's"
        launch = task["environment"].get("SLURMRECOVER_LAUNCH")
        if not self._changed_file and not (self._tasks and launch == self._checked_for):
            self._checked_for, self._changed_file = launch, self._imports.changed_file()
        return f"{self._changed_file} has changed" if self._changed_file else ""

    def _start(self, task: dict[str, Any], files: list[int], connection: socket.socket) -> WarmStart:
        try:
            warm_start.become(task, _TITLE)
            connection.send(TAKEN)
        except OSError as error:
            self._tell(refused=f"the standby cannot become a task: {error}")
            raise
        for each in (self._supervisor, connection, *self._listeners, *self._tasks):
            each.detach()  # or it would close a file of the script's some day
        warm_start.take_files(dict(zip(task["files"], files, strict=True)), self._library_files)
        return WarmStart(self._imports, task)

    def _hear(self, connection: socket.socket) -> None:
        task = self._tasks[connection]
        with contextlib.suppress(ConnectionError):
            if numbers := connection.recv(256):
                task.due += [(time.monotonic() + _DIRECT_AFTER_SECONDS, number) for number in numbers]
                return
        _signal_all(task.pid, signal.SIGKILL)
        self._forget(connection)

    def _forget(self, connection: socket.socket) -> None:
        """What the last task leaves behind is killed, as Slurm does at the end of a job step."""
        del self._tasks[connection]
        connection.close()
        for orphan in () if self._tasks else _children(os.getpid()):
            _signal_all(orphan, signal.SIGKILL)

    def _take_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while number := os.read(self._signals, _SIGNAL_INFO)[0]:
                for task in self._tasks.values():
                    task.direct[number] = time.monotonic()
        for task in self._tasks.values():
            for moment, number in list(task.due):
                is_direct = task.direct.pop(number, -1e9) >= moment - _DIRECT_BEFORE_SECONDS
                if is_direct or time.monotonic() >= moment:
                    task.due.remove((moment, number))
                    if not is_direct:
                        _signal_all(task.pid, number)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for connection in [each for each, task in self._tasks.items() if task.pid == ended[0]]:
                    with contextlib.suppress(ConnectionError):
                        connection.send(os.waitstatus_to_exitcode(ended[1]).to_bytes(2, "big", signed=True))
                    self._forget(connection)


def _children(pid: int) -> list[int]:
    children: list[int] = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, listing.read_text().split())
    return children


def _signal_all(pid: int, number: int) -> None:
    """With its descendants, as Slurm and torchrun do."""
    children = _children(pid)
    with contextlib.suppress(OSError):
        os.kill(pid, number)
    for child in children:
        _signal_all(child, number)
