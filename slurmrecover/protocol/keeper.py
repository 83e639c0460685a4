"""The messages on a keeper's socket: one JSON packet each, descriptors attached.

Containers pin old libraries, so a keeper must serve every earlier version of this.
"""

import contextlib
import errno
import os
import socket
import struct
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

VERSION = 1
_SO_PEERGROUPS = 59
PACKET_SIZE = 16384
ASSUMED_BANDWIDTH = 100e6  # bytes a second, until some have been written
_Count = Annotated[int, Meta(ge=0, lt=2**62)]
_ERROR_CODES = {os.strerror(code): code for code in errno.errorcode}


class Message(Struct, tag_field="op", kw_only=True):
    """What every request has."""

    version: int = VERSION
    id: int = 0  # repeated in the reply, since a quick answer overtakes a slow one


class Progress(Message, tag="progress"):
    """Answered at once, whatever the disk is doing."""


class Recall(Message, tag="recall"):
    """Carries an attempt's folder. The reply carries the clean slots that this rank left there when it died."""

    rank: int
    ranks: int


class ListCopies(Message, tag="list-copies"):
    """Carries an attempt's folder. The reply names the copies of other nodes' snapshots that dead ranks left here."""

    ranks: int


class RecallCopy(Message, tag="recall-copy"):
    """Carries an attempt's folder. The reply carries the slot with that copy."""

    rank: int
    ranks: int
    step: int


class HoldCopy(Message, tag="hold-copy"):
    """Carries an attempt's folder, and a slot for copies of that rank's snapshots."""

    rank: int
    ranks: int
    attempt: int
    is_restored: bool = False  # the attempt has ended, so the slot will not be filled again


class Settle(Message, tag="settle"):
    """Answered once the snapshots of dead ranks are written, and their memory freed if that is asked for."""

    free: bool = False
    reuse: bool = False  # the memory is freed only at the next Reserve, but for what a Reuse has taken


class Reuse(Message, tag="reuse"):
    """Carries an empty slot of this rank's. If the reply carries another, of up to about that size, it replaces it."""

    size: int


class Attach(Message, tag="attach"):
    """Carries three descriptors: the attempt's folder and the two slots."""

    rank: int
    ranks: int
    compression: str | None = None
    clock_offset: float = 0.0
    attempt: int = 0  # the folder's number


class Reserve(Message, tag="reserve"):
    """The rank means to grow each of its slots to this size."""

    size: int
    copies: int = 0  # bytes, for all the copies that it holds


class Write(Message, tag="write"):
    """Write this slot's snapshot to disk, and publish its receipt."""

    slot: int


class Publish(Message, tag="publish"):
    """The rank wrote a shard itself. Its receipt goes through the keeper, which may have to revoke it."""

    step: int


class Flush(Message, tag="flush"):
    """The rank is stopping: write whatever its slots hold. After a failure, hold on to them for a restart."""

    hold: bool = False


class Detach(Message, tag="detach"):
    """The node's keeper has taken the slots. Only a job's own keeper gets this, and is of the job's version."""


class Poison(Message, tag="poison"):
    """A GPU fault has tainted the snapshots from this time on: withhold them, and revoke their receipts."""

    since: float


class ClearPoison(Message, tag="absolve"):
    """The job has restarted in place, so ranks that attach from now on are not poisoned."""


class Withdraw(Message, tag="withdraw"):
    """The rank has found this step's snapshot to be damaged."""

    step: int


class Evacuate(Message, tag="evacuate"):
    """The step is over: write everything, also of ranks that cannot die."""

    poisoned_since: float | None = None


class Finish(Message, tag="finish"):
    """The job is over: write everything, and exit."""

    poisoned_since: float | None = None


class Quit(Message, tag="quit"):
    """The time for writing has run out."""


_FromRanks = Recall | Settle | Reuse | Attach | Reserve | Write | Publish | Withdraw | Flush | Detach
_ForCopies = ListCopies | RecallCopy | HoldCopy
Request = Progress | _FromRanks | _ForCopies | Poison | ClearPoison | Evacuate | Finish | Quit


class Reply(Struct, omit_defaults=True):
    """The answer to any request."""

    step: _Count | None = None  # the newest that is durable, for every rank concerned
    problem: str = ""
    id: int = 0
    warning: str = ""
    seconds: float = 0.0  # that the request took
    # For Progress: bytes written since the start, bytes in slots that are not yet durable, bytes a second.
    moved: _Count = 0
    unwritten: _Count = 0
    bandwidth: float = 0.0
    held: int | None = None  # bytes in all slots. None from a keeper that is too old to hold copies.
    # For Reserve: what this node's ranks have yet to allocate, and how many they are.
    growth: int = 0
    ranks: int = 0
    allows_reuse: bool = False  # for Settle. An older keeper does not know Reuse.
    copies: tuple[tuple[int, int], ...] = ()  # for ListCopies: each one's rank and step

    @property
    def error_code(self) -> int | None:
        """The errno of a problem that the system caused, which is sent under the C library's name for it."""
        return _ERROR_CODES.get(self.problem)


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def peer_uid(connection: socket.socket) -> int:
    return _peer(connection)[1]


def peer_groups(connection: socket.socket) -> tuple[int, ...]:
    """The main one is first. Python asks for 1,024 bytes at most, so of a user in over 256 it is the only one."""
    with contextlib.suppress(OSError):
        others = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)
        return (_peer(connection)[2], *memoryview(others).cast("I"))
    return (_peer(connection)[2],)


def peer_pid(connection: socket.socket) -> int:
    return _peer(connection)[0]


def _peer(connection: socket.socket) -> tuple[int, ...]:
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def decode_reply(packet: bytes) -> Reply:
    try:
        return msgspec.json.decode(packet, type=Reply)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Reply(problem="the keeper process has exited")
