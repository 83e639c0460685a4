"""Serves a job's ranks and its daemon: a thread for each connection, and one for each request that writes."""

import contextlib
import os
import select
import socket
import threading
import time

import msgspec

from slurmrecover.keeper.keeper import Keeper, Limits
from slurmrecover.keeper.rank_deaths import RankDeaths
from slurmrecover.protocol import keeper as protocol
from slurmrecover.protocol.keeper import Reply
from slurmrecover.system.text import warn

# The epilog normally ends a node's keeper. This is for a job that ended while the daemon was down.
_IDLE_SECONDS = 3600.0
_SLOW_REQUESTS = (
    *(protocol.Settle, protocol.Write, protocol.Publish, protocol.Withdraw),
    *(protocol.Flush, protocol.Evacuate, protocol.Finish),
)
_SLOW_REQUESTS_A_CONNECTION = 8


class Server:
    """Admits connections from the job's user and from the daemon, and hands their packets to a `Keeper`."""

    def __init__(self, limits: Limits, inside_job: bool) -> None:
        self._keeper = Keeper(limits, inside_job)
        self._max_connections = limits.connections
        self._inside_job = inside_job
        self._connections: set[socket.socket] = set()
        self._deaths: RankDeaths | None = None
        self._ended, self._tell_ended = os.pipe()

    def run(self, listener: socket.socket) -> None:
        """Returns when nobody is connected: inside a job at once, otherwise after a long wait."""
        self._deaths = None if self._inside_job else RankDeaths(os.fsdecode(listener.getsockname()))
        while True:
            ready, _, _ = select.select([listener.fileno(), self._ended], [], [], _IDLE_SECONDS)
            if self._ended in ready:
                os.read(self._ended, 4096)
            if listener.fileno() in ready:
                self._admit(listener.accept()[0])
            if not self._connections and (self._inside_job or not ready):
                return

    def _admit(self, connection: socket.socket) -> None:
        uid = protocol.peer_uid(connection)
        from_daemon = uid == 0 != os.getuid()
        if from_daemon or (uid == os.getuid() and len(self._connections) < self._max_connections):
            self._connections.add(connection)
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            return
        with connection, contextlib.suppress(OSError):
            connection.settimeout(1)
            connection.recv(protocol.PACKET_SIZE)  # left unread, it would make the close discard our reply
            problem = f"its keeper accepts only {self._max_connections} connections, all from one user"
            connection.send(msgspec.json.encode(Reply(problem=problem)))

    def _serve(self, connection: socket.socket) -> None:
        turns = threading.Semaphore(_SLOW_REQUESTS_A_CONNECTION)
        try:
            with contextlib.suppress(ConnectionError):
                while self._take_request(connection, turns):
                    pass
            if self._deaths:
                self._deaths.on_disconnect(connection)
            if (problem := self._keeper.disconnect(connection)) and self._inside_job:
                warn(f"the last snapshots could not be written: {problem}")
            for _ in range(_SLOW_REQUESTS_A_CONNECTION):  # no reply may go to a descriptor that is reused
                turns.acquire()
        finally:
            connection.close()
            self._connections.discard(connection)
            os.write(self._tell_ended, b".")

    def _take_request(self, connection: socket.socket, turns: threading.Semaphore) -> bool:
        packet, descriptors, _, _ = socket.recv_fds(connection, protocol.PACKET_SIZE, 3)
        if not packet:
            return False
        try:
            request = msgspec.json.decode(packet, type=protocol.Request)
        except (msgspec.DecodeError, UnicodeDecodeError):
            _close(descriptors)
            problem = "this node's slurmrecover is older than the job's; ask an admin to upgrade it"
            connection.send(msgspec.json.encode(Reply(problem=problem)))
            return True
        if self._deaths:
            self._deaths.on_request(connection, request)
        turns.acquire()
        if isinstance(request, _SLOW_REQUESTS):
            threading.Thread(target=self._reply, args=(connection, request, descriptors, turns), daemon=True).start()
        else:
            self._reply(connection, request, descriptors, turns)
        return True

    def _reply(
        self, connection: socket.socket, request: protocol.Request, descriptors: list[int], turns: threading.Semaphore
    ) -> None:
        began = time.monotonic()
        try:
            reply, lent = self._keeper.answer(connection, request, descriptors)
        except Exception as error:  # whatever it is, somebody is waiting to hear of it
            reply, lent = Reply(problem=getattr(error, "strerror", None) or repr(error)), []
        reply.id, reply.seconds = request.id, time.monotonic() - began
        with contextlib.suppress(OSError):
            socket.send_fds(connection, [msgspec.json.encode(reply)], lent)
        if isinstance(request, protocol.Finish | protocol.Quit):
            os._exit(0)
        _close([*descriptors, *lent])
        turns.release()


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
