"""Requests to a keeper, and its replies. A wait lasts as long as the keeper's writing moves."""

import contextlib
import itertools
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
import xxhash

from slurmrecover.checkpoint.runtime.io_watchdog import IOWatchdog, StuckError, WatchedFolder
from slurmrecover.errors import CheckpointError
from slurmrecover.protocol import keeper as protocol
from slurmrecover.protocol.keeper import Reply
from slurmrecover.system.children import close_in_children, start_module

_MAX_DESCRIPTORS = 8
_SECONDS_TO_ANSWER = 10.0  # at least, since a keeper that has just been started has yet to load
_STARTS = 50


class KeeperGoneError(CheckpointError):
    """The keeper has ended, has refused us, or does not answer."""

    def __init__(self, cause: str = "the keeper process has exited") -> None:
        super().__init__(
            f"Snapshots cannot be saved, since {cause}; run the job again to resume from its last checkpoint."
        )
        self.cause = cause


class KeeperConnection:
    """A socket to one keeper, on which several requests can be under way."""

    def __init__(self, connection: socket.socket, folder: WatchedFolder) -> None:
        self.stuck = False
        self._connection = connection
        self._folder, self._watchdog = folder, IOWatchdog(folder)
        self._ids = itertools.count(1)
        self._awaited: dict[int, Callable[[Reply, list[int]], object]] = {}
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        close_in_children(connection)  # the keeper learns of a rank's death when this closes

    def start(
        self, request: protocol.Request, then: Callable[[Reply, list[int]], object], descriptors: Sequence[int] = ()
    ) -> None:
        if not self._awaited and not isinstance(request, protocol.Progress):
            self._watchdog.restart(0)
            self.start(protocol.Progress(), lambda reply, _: self._watchdog.restart(reply.moved))
        request.id = next(self._ids)
        self._awaited[request.id] = then
        with contextlib.suppress(ConnectionError):  # the reply that does not come reports it
            socket.send_fds(self._connection, [msgspec.json.encode(request)], descriptors)

    def ask(self, request: protocol.Request, descriptors: Sequence[int] = ()) -> tuple[Reply, list[int]]:
        answers: list[tuple[Reply, list[int]]] = []
        self.start(request, lambda *answer: answers.append(answer), descriptors)
        self.wait_until(lambda: bool(answers))
        return answers[0]

    def progress(self) -> Reply:
        """The keeper answers this at once, unless it is stopped."""
        answers: list[Reply] = []
        self.start(protocol.Progress(), lambda reply, _: answers.append(reply))
        seconds = max(_SECONDS_TO_ANSWER, self._folder.timeout / 2)
        # Two waits, so that one spent suspended together with the keeper does not count.
        for _ in range(2):
            while not answers and self._receive(seconds / 2):
                pass
        if not answers:
            self.stuck = True
            raise KeeperGoneError(f"the keeper process has not answered for {seconds:g} s")
        return answers[0]

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Takes what replies there are, even if the condition holds already."""
        while self._receive(0):
            pass
        while True:
            if self._awaited and not self._watchdog.seconds_left:
                self._check_progress()
            if condition():
                return
            self._receive(self._watchdog.seconds_left)

    def close(self) -> None:
        self._connection.close()

    def _check_progress(self) -> None:
        moved = self.progress().moved
        try:
            if self._awaited:
                self._watchdog.check(moved)
        except StuckError:
            self.stuck = True
            raise

    def _receive(self, seconds: float) -> bool:
        if not self._poll.poll(min(seconds, 3600) * 1000):
            return False
        try:
            packet, descriptors, _, _ = socket.recv_fds(self._connection, protocol.PACKET_SIZE, _MAX_DESCRIPTORS)
        except ConnectionError:
            packet, descriptors = b"", []
        reply = protocol.decode_reply(packet)
        if reply.id not in self._awaited:
            raise KeeperGoneError(reply.problem)
        self._awaited.pop(reply.id)(reply, descriptors)
        return True


def connect(address: str, folder: WatchedFolder) -> KeeperConnection:
    with protocol.new_socket() as connection:
        connection.connect(address)
        # Anybody can listen on an abstract name.
        if address.startswith("\0") and protocol.peer_uid(connection) != os.getuid():
            raise PermissionError
        keeper = KeeperConnection(connection.dup(), folder)
    try:
        keeper.progress()
    except KeeperGoneError:
        keeper.close()
        raise
    return keeper


def find_own_keeper(folder: WatchedFolder) -> KeeperConnection | None:
    """One that is still writing what the last run left, or that another rank has started."""
    try:
        return connect(own_address(folder.path), folder)
    except (OSError, KeeperGoneError):
        return None


def start_own_keeper(folder: WatchedFolder) -> KeeperConnection:
    """The ranks of a host share one. The first to take the name starts it."""
    address = own_address(folder.path)
    for _ in range(_STARTS):
        process = _spawn(address)
        try:
            return connect(address, folder)
        except PermissionError:
            address += "+"
        except (OSError, KeeperGoneError):
            if process and _has_failed(process):
                break
            time.sleep(0.02)  # it was just ending, or not yet listening
    raise CheckpointError(f"The keeper process does not start; check that `{sys.executable} -m slurmrecover` runs.")


def _spawn(address: str) -> subprocess.Popen[bytes] | None:
    """None if another process has the name."""
    with protocol.new_socket() as listener:
        try:
            listener.bind(address)
        except OSError:
            return None
        listener.listen(1024)
        try:
            process = start_module("keeper", stdin=listener.fileno(), start_new_session=True)
        except OSError as error:
            raise CheckpointError(f"The keeper process cannot be started ({error}); raise the job's limits.") from None
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
    return process


def _has_failed(process: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
    return process.returncode != 0


def own_address(folder: Path, environment: Mapping[str, str] = os.environ) -> str:
    """A keeper ends with the step or container that started it, so others must not come to rely on it."""
    mounts = os.path.realpath("/proc/self/ns/mnt").rpartition("/")[2]
    place = [
        os.getuid(),
        mounts,
        *map(environment.get, ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURMD_NODENAME")),
        str(folder),
    ]
    return f"\0slurmrecover-{xxhash.xxh3_128_hexdigest(ascii(place).encode())}"
