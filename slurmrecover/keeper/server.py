"""Serves a job's ranks and its daemon, a thread for each connection."""

import contextlib
import os
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec

from slurmrecover.keeper import protocol
from slurmrecover.keeper.holding import Holding
from slurmrecover.keeper.protocol import Reply

# The epilog normally ends a keeper. This is for a job that ended while the daemon was down.
_IDLE_SECONDS = 3600.0


class Keeper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holdings: list[Holding] = []
        self._connected: dict[socket.socket, Holding] = {}
        self._latest: dict[int, Holding] = {}  # by rank: a job may run several steps in turn

    def listen(self, listener: socket.socket) -> None:
        listener.settimeout(_IDLE_SECONDS)
        while True:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                if not self._connected:
                    return
            else:
                threading.Thread(target=self.serve, args=(connection,)).start()

    def serve(self, connection: socket.socket) -> None:
        with connection:
            with contextlib.suppress(ConnectionError):
                while self._answer_next(connection):
                    pass
            if holding := self._connected.get(connection):
                holding.flush()
                if not holding.problem:  # otherwise the epilog tries again
                    holding.release_memory()
                with self._lock:
                    del self._connected[connection]

    def _answer_next(self, connection: socket.socket) -> bool:
        packet, descriptors, _, _ = socket.recv_fds(connection, protocol.PACKET_SIZE, 3)
        if not packet:
            return False
        request = None
        try:
            request = msgspec.json.decode(packet, type=protocol.Request)
            reply = self._answer(connection, request, descriptors)
        except msgspec.DecodeError:
            reply = Reply(problem="this node's slurmrecover is older than the job's; have it upgraded")
        except OSError as error:
            reply = Reply(problem=error.strerror or str(error))
        try:
            connection.send(msgspec.json.encode(reply))
        finally:
            if isinstance(request, protocol.Finish):
                os._exit(0)
        return True

    def _answer(self, connection: socket.socket, request: protocol.Request, descriptors: list[int]) -> Reply:
        holding = self._connected.get(connection)
        match request:
            case protocol.Settle():
                self._flush(self._of_dead_ranks())
            case protocol.Attach(rank, ranks) if len(descriptors) == 3 and holding is None:
                with self._lock:
                    holding = Holding(rank, ranks, descriptors[0], descriptors[1:])
                    self._connected[connection] = self._latest[rank] = holding
                    self._holdings.append(holding)
            case protocol.Write(slot) if holding and slot in (0, 1):
                return Reply(holding.write(slot))
            case protocol.Flush() if holding:
                holding.flush()
                return Reply(max(holding.steps, default=None), holding.problem)
            case protocol.Poison(since):
                self._poison(since)
            case protocol.Finish(poisoned_since):
                return self._finish(poisoned_since)
            case _:
                return Reply(problem="the keeper got a request out of turn")
        return Reply()

    def _of_dead_ranks(self) -> list[Holding]:
        """Asks the kernel, since their own threads may not have woken yet."""
        with self._lock:
            poll = select.poll()
            for connection in self._connected:
                poll.register(connection, select.POLLHUP)
            closed = dict(poll.poll(0))
            return [holding for connection, holding in self._connected.items() if connection.fileno() in closed]

    def _poison(self, since: float) -> None:
        for holding in list(self._holdings):
            holding.poison(since)

    def _flush(self, holdings: list[Holding]) -> None:
        with ThreadPoolExecutor(max(1, len(holdings))) as pool:
            list(pool.map(Holding.flush, holdings))

    def _finish(self, poisoned_since: float | None) -> Reply:
        if poisoned_since is not None:
            self._poison(poisoned_since)
        self._flush(list(self._holdings))
        latest = list(self._latest.values())
        common = set.intersection(*(holding.steps for holding in latest)) if latest else set()
        return Reply(max(common, default=None), next((each.problem for each in latest if each.problem), ""))
