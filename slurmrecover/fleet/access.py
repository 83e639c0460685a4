"""Who is calling: by a token, by a MUNGE credential, or where neither is set up, by their user on this machine."""

import base64
import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request

from slurmrecover.fleet import local_peer
from slurmrecover.fleet.credentials import Credentials
from slurmrecover.protocol import fleet as fleet_wire
from slurmrecover.system import munge
from slurmrecover.system.http import is_loopback

Role = Literal["admin", "node", "viewer", "user"]
_ASKING = {"WWW-Authenticate": 'Basic realm="slurmrecover"'}


class Caller(NamedTuple):
    """An admin may do all. A user's name is their uid."""

    role: Role
    name: str


@dataclass(frozen=True)
class Access:
    credentials: Credentials | None = None
    has_munge: bool = False
    munge_socket: str | None = None

    @property
    def is_local(self) -> bool:
        return not (self.credentials or self.has_munge)

    async def admit(self, request: Request, read_body: Callable[[], Awaitable[bytes]], *roles: Role) -> Caller:
        """A stranger's body is never read."""
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if self.is_local:
            caller = await _local_caller(request)
        elif scheme.lower() == fleet_wire.MUNGE.lower():
            caller = await self._munge_caller(request, secret.strip(), read_body)
        else:
            caller = self._token_caller(scheme, secret)
        if caller.role in ("admin", *roles):
            return caller
        if caller.role != "user":
            raise HTTPException(403, f"That is a {caller.role}'s token, but this request needs a {roles[0]}'s.")
        others = (
            "root and the collector's own user, unless it has --credentials" if self.is_local else "root or a token"
        )
        raise HTTPException(403, f"User {caller.name} may read only their own jobs. This request needs {others}.")

    def _token_caller(self, scheme: str, token: str) -> Caller:
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                token = base64.b64decode(token).decode().partition(":")[2]
        if identity := self.credentials and self.credentials.identify(token.strip()):
            return Caller(*identity)
        ways = ["a token from slurmrecover fleet token, as Bearer or as the password"] * bool(self.credentials)
        ways += ["a MUNGE credential, as fleet.munge in the config does"] * self.has_munge
        raise HTTPException(401, f"Give {', or '.join(ways)}.", _ASKING)

    async def _munge_caller(self, request: Request, credential: str, read: Callable[[], Awaitable[bytes]]) -> Caller:
        if not self.has_munge:
            raise HTTPException(401, "This collector accepts only tokens; start it with --munge.", _ASKING)
        try:
            uid, payload = await anyio.to_thread.run_sync(munge.decode, credential, self.munge_socket)
        except munge.MungeUnavailableError as error:
            raise HTTPException(503, f"On the collector's host, {error}") from None
        except munge.MungeError as error:
            raise HTTPException(401, f"{error} Both hosts need the same key, and clocks within 5 minutes.") from None
        target = request.url.path + f"?{request.url.query}" * bool(request.url.query)
        if payload != fleet_wire.munge_payload(target, await read()):
            raise HTTPException(401, "That MUNGE credential was made for another request.")
        # The collector's own uid is no admin here: on another host, that number may be anyone.
        return Caller("user" if uid else "admin", str(uid))


async def _local_caller(request: Request) -> Caller:
    if not is_loopback(request.url.hostname or ""):  # a web page can point a name of its own at loopback
        raise HTTPException(403, "Without --credentials or --munge, the collector answers only to localhost.")
    uid = await anyio.to_thread.run_sync(local_peer.uid_of, request.scope["client"], request.scope["server"])
    if uid is None:
        raise HTTPException(
            403, "The kernel does not report which user is calling; start the collector with --credentials."
        )
    return Caller("admin" if uid in (0, os.getuid()) else "user", str(uid))
