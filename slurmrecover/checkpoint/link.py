"""A rank's connection to its keeper: the node's if there is a daemon, else one of its own."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import msgspec

import slurmrecover
from slurmrecover import client, wire
from slurmrecover.core.state import Poller
from slurmrecover.errors import CheckpointError, SlurmRecoverError
from slurmrecover.keeper import protocol

_DAEMON_SECONDS = 0.25  # the most that a busy or stopped daemon may add to a step
_channels: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_in_child() -> None:
    """The keeper learns of a rank's death when its socket closes, so forked workers must not hold it open."""
    for channel in _channels:
        channel.close()


os.register_at_fork(after_in_child=_close_in_child)


class KeeperLink:
    def __init__(self, folder: Path) -> None:
        self.writing: deque[int] = deque()  # slots, in the order asked
        self.poison_margin = 0.0
        self.why_alone = ""  # why the node's keeper is not used
        self._folder = folder
        self._job = client.current_job()
        self._own_keeper: subprocess.Popen[bytes] | None = None
        try:
            self._channel = self._connect_to_node()
        except (SlurmRecoverError, OSError) as error:
            self.why_alone = "no daemon answers" if isinstance(error, client.NoDaemonError) else str(error).rstrip(".")
            self._channel = self._start_own()
        _channels.add(self._channel)

    def _connect_to_node(self) -> socket.socket:
        if self._job is None:
            raise SlurmRecoverError("this is not a Slurm job")
        address = client.ask(wire.AskKeeper(self._job), wire.KeeperAddress)
        with protocol.new_socket() as channel:
            channel.connect(str(wire.socket_path().parent / address.name))
            channel.send(msgspec.json.encode(protocol.Settle()))
            if problem := protocol.decode_reply(channel.recv(protocol.PACKET_SIZE)).problem:
                raise SlurmRecoverError(problem)
            self.poison_margin = address.poison_margin
            return channel.dup()

    def _start_own(self) -> socket.socket:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._own_keeper = subprocess.Popen(
                [sys.executable, "-m", "slurmrecover.keeper"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd=Path(slurmrecover.__file__).parents[1],  # finds us even if only sys.path did
                start_new_session=True,
            )
        return ours

    def attach(self, rank: int, ranks: int, descriptors: Sequence[int]) -> None:
        self._send(protocol.Attach(rank, ranks), descriptors)
        self._receive()

    def start_write(self, slot: int) -> None:
        self._send(protocol.Write(slot))
        self.writing.append(slot)

    def collect(self, wait: bool = False) -> bool:
        """Takes the keeper's replies. Returns False if it withheld a step as poisoned."""
        poll, whole = select.poll(), True
        poll.register(self._channel, select.POLLIN)
        while poll.poll(None if wait and self.writing else 0):
            if self.writing:
                self.writing.popleft()
            whole &= self._receive().step is not None
        return whole

    def flush(self) -> None:
        self.collect(wait=True)
        self._send(protocol.Flush())
        self._receive()

    def is_poisoned(self) -> bool:
        """The daemon reads the kernel log to its end before it answers, so no fault from before now is missed."""
        if self._job is not None and not self.why_alone:
            with contextlib.suppress(SlurmRecoverError):
                return client.ask(wire.Poll(self._job, Poller.CHECKPOINTER), wire.PollReply, _DAEMON_SECONDS).poisoned
        return False

    def report_resumed(self, step: int) -> None:
        if self._job is not None and os.environ.get("SLURM_RESTART_COUNT"):
            with contextlib.suppress(SlurmRecoverError):
                client.ask(wire.Report(self._job, resumed_step=step), wire.Done, _DAEMON_SECONDS)

    def close(self) -> None:
        self._channel.close()
        if self._own_keeper:
            self._own_keeper.wait()

    def _send(self, request: protocol.Request, descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # the reply that does not come reports it
            socket.send_fds(self._channel, [msgspec.json.encode(request)], descriptors)

    def _receive(self) -> protocol.Reply:
        try:
            reply = protocol.decode_reply(self._channel.recv(protocol.PACKET_SIZE))
        except ConnectionError:
            reply = protocol.decode_reply(b"")
        if reply.problem:
            raise CheckpointError(
                f"Cannot write a checkpoint to {self._folder}: {reply.problem}. The earlier ones are untouched."
            )
        return reply
