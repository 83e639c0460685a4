"""The daemon's sockets. They know each caller by the kernel's word, and ration what a user can take."""

import asyncio
import contextlib
import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from pathlib import Path

import msgspec

from slurmrecover.daemon.waiting import now
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.protocol.keeper import peer_groups, peer_pid, peer_uid
from slurmrecover.system import json_codec

_MAX_REQUEST = 8192
_CLIENT_SECONDS = 5.0
_CONNECTIONS_A_USER, _CONNECTIONS = 128, 512
_POINTS_A_SECOND, _BURST_SECONDS = 500.0, 4.0
# These read the journal, or call Slurm or the collector. Any other request costs one point.
_POINTS = {
    wire.Drill: 500,
    wire.Suspect: 300,
    wire.AskFleetHistory: 200,
    wire.AskEvents: 100,
    wire.AskSamples: 100,
    wire.AskHistory: 50,
    wire.AskHealth: 50,
    wire.Report: 100,
    wire.ReportAnomaly: 100,
    wire.FirstStep: 10,
    wire.AskKeeper: 5,
    wire.Attend: 5,
    wire.AskStatus: 5,
}
_decode = msgspec.json.Decoder(wire.Request).decode
Answer = Callable[
    [wire.Request, int | None, Callable[[msgspec.Struct], None], tuple[int, ...], int], Awaitable[msgspec.Struct]
]


class Listener:
    def __init__(self, folder: Path, answer: Answer) -> None:
        self._answer = answer
        self._sockets = {
            path: _listen(path, mode)
            for path, mode in ((folder / wire.ADMIN_SOCKET, 0o600), (folder / wire.DEFAULT_SOCKET.name, 0o666))
        }
        self._serving: set[asyncio.Task[None]] = set()
        self._connections: Counter[int] = Counter()
        self._paid_until: dict[int, float] = {}

    def run(self) -> list[Coroutine[None, None, None]]:
        return [self._accept(listener) for listener in self._sockets.values()]

    def close(self) -> None:
        for path in self._sockets:
            path.unlink(missing_ok=True)

    async def _accept(self, listener: socket.socket) -> None:
        """One caller for each turn of the loop, so that a crowd neither stalls it nor uses up our descriptors."""
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            uid = peer_uid(client)
            owner = None if uid in (0, os.getuid()) else uid
            if owner is None or (
                self._connections[owner] < _CONNECTIONS_A_USER and self._connections.total() < _CONNECTIONS
            ):
                self._connections.update([] if owner is None else [owner])
                task = asyncio.create_task(self._serve(client, owner))
                self._serving.add(task)
                task.add_done_callback(self._serving.discard)
            else:
                limits = f"{_CONNECTIONS_A_USER} per user, and {_CONNECTIONS} in total"
                refusal = wire.Refusal(f"Too many connections: the daemon accepts {limits}.")
                with client, contextlib.suppress(OSError):
                    client.send(msgspec.json.encode(refusal) + b"\n")
            await asyncio.sleep(0)

    async def _serve(self, client: socket.socket, owner: int | None) -> None:
        groups, pid = () if owner is None else peer_groups(client), peer_pid(client)
        reader, writer = await asyncio.open_unix_connection(sock=client, limit=_MAX_REQUEST)
        try:
            with contextlib.suppress(ConnectionError, asyncio.TimeoutError):
                try:
                    request = await _read_request(reader)
                    await self._charge(owner, _POINTS.get(type(request), 1))
                    reply = await self._answer(request, owner, partial(_send, writer), groups, pid)
                except SlurmRecoverError as error:
                    reply = wire.Refusal(str(error), error.code)
                writer.transport.set_write_buffer_limits(0)
                _send(writer, reply)
                await asyncio.wait_for(writer.drain(), _CLIENT_SECONDS)
        finally:
            writer.transport.abort()  # a close would wait for a client that never reads
            self._connections -= Counter([] if owner is None else [owner])

    async def _charge(self, owner: int | None, points: int) -> None:
        if owner is None:
            return
        paid_until = max(self._paid_until.get(owner, 0.0), now() - _BURST_SECONDS) + points / _POINTS_A_SECOND
        if paid_until > now() + _CLIENT_SECONDS:
            raise SlurmRecoverError("Too many requests of yours are waiting; try again in a few seconds.")
        self._paid_until[owner] = paid_until
        await asyncio.sleep(paid_until - now())


def _listen(path: Path, mode: int) -> socket.socket:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(mode)
    listener.listen(1024)
    listener.setblocking(False)
    return listener


async def _read_request(reader: asyncio.StreamReader) -> wire.Request:
    try:
        line = await asyncio.wait_for(reader.readline(), _CLIENT_SECONDS)
    except ValueError:
        raise SlurmRecoverError(f"A request may have {_MAX_REQUEST} bytes at most.") from None
    except asyncio.TimeoutError:
        raise SlurmRecoverError(f"A request must arrive within {_CLIENT_SECONDS:g} s.") from None
    try:
        request: wire.Request = _decode(line)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise SlurmRecoverError(
            f"The daemon does not understand that request ({error}); it may be an older version."
        ) from None
    return request


def _send(writer: asyncio.StreamWriter, reply: msgspec.Struct) -> None:
    writer.write(json_codec.encode_readable(reply) + b"\n")
