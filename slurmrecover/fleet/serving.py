"""Runs the collector on a port."""

import asyncio
import contextlib
import gc
import resource
import socket
import ssl
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.fleet.access import Access
from slurmrecover.fleet.admission import Admission
from slurmrecover.fleet.server import Duties, application
from slurmrecover.fleet.store.database import Database
from slurmrecover.system import munge
from slurmrecover.system.http import is_loopback

_BACKLOG = 4096
_SWITCH_SECONDS = 0.0002  # the database's thread waits that long for the interpreter after each of its many calls


class Endpoint(NamedTuple):
    address: str
    port: int
    certificate: tuple[Path, Path | None] | None = None  # with its key
    allows_http: bool = False


def _refuse_leaks(endpoint: Endpoint, access: Access) -> None:
    if is_loopback(address := endpoint.address):
        return
    if access.is_local:
        raise SlurmRecoverError(
            f"Anyone could read and write on {address}; give --credentials or --munge, or stay on loopback."
        )
    if not (endpoint.certificate or endpoint.allows_http):
        raise SlurmRecoverError(
            f"Tokens would reach {address} in the clear; give --tls-name with this host's name, or --tls-cert, or "
            "on a network that you trust, --allow-http."
        )


def serve(location: str, endpoint: Endpoint, access: Access, duties: Duties, say: Callable[[str], None]) -> None:
    _refuse_leaks(endpoint, access)
    if access.has_munge:  # now, and not at each node's report
        munge.decode(munge.encode(b"", access.munge_socket), access.munge_socket)
    address, port, certificate, _ = endpoint
    chain, key = certificate or (None, None)
    config = uvicorn.Config(
        application(database := Database(location), access, duties),
        ssl_certfile=chain,
        ssl_keyfile=key,
        log_level="error",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=5,
        ws="none",
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise SlurmRecoverError(f"{chain} and its key cannot be used ({error.strerror}); give both as PEM.") from None
    if config.ssl:
        config.ssl.num_tickets = 0  # a node resumes no session
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise SlurmRecoverError(f"Cannot listen on {address}:{port} ({cause}); choose another.") from None
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    host = f"[{address}]" if ":" in address else address
    say(f"Serving {database.name} on http{'s' * bool(certificate)}://{host}:{listener.getsockname()[1]}/")
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    with contextlib.suppress(KeyboardInterrupt):
        _Server(config).run([listener])


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        [listener] = sockets or []
        self._door = asyncio.create_task(Admission(listener, self.config.ssl, self._make_protocol).run())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._door.cancel()
        await asyncio.wait([self._door])
        await super().shutdown(sockets)

    def _make_protocol(self) -> asyncio.Protocol:
        kind: Any = self.config.http_protocol_class
        protocol: asyncio.Protocol = kind(self.config, self.server_state, self.lifespan.state)
        return protocol
