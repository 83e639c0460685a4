"""The messages on a keeper's socket: one JSON packet each, descriptors attached.

Containers pin old libraries, so a keeper must serve every earlier version of this.
"""

import socket

import msgspec
from msgspec import Struct

VERSION = 1
PACKET_SIZE = 16384


class Message(Struct, tag_field="op", kw_only=True):
    version: int = VERSION


class Settle(Message, tag="settle"):
    """Answered once the snapshots of dead ranks are written, so that a restore can see them."""


class Attach(Message, tag="attach"):
    """Carries three descriptors: the attempt's folder and the two slots."""

    rank: int
    ranks: int


class Write(Message, tag="write"):
    slot: int


class Flush(Message, tag="flush"):
    """The rank is stopping: write whatever its slots hold."""


class Poison(Message, tag="poison"):
    since: float


class Finish(Message, tag="finish"):
    """The job is over: write everything, and exit."""

    poisoned_since: float | None = None


Request = Settle | Attach | Write | Flush | Poison | Finish


class Reply(Struct):
    step: int | None = None  # the newest that is durable, for every rank concerned
    problem: str = ""


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def decode_reply(packet: bytes) -> Reply:
    try:
        return msgspec.json.decode(packet, type=Reply)
    except msgspec.DecodeError:
        return Reply(problem="the keeper process has ended")
