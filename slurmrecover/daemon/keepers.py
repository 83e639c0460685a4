"""Starts a job's keeper as the job's user, and talks to it. A keeper is found again by its socket."""

import asyncio
import contextlib
import os
import pwd
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.keeper import protocol
from slurmrecover.text import printable

_FOLDER = "keepers"


class Keepers:
    def __init__(self, run_folder: Path, flush_timeout: float) -> None:
        self._run_folder = run_folder
        self._timeout = flush_timeout
        self._children: list[subprocess.Popen[bytes]] = []
        self._starting = asyncio.Lock()
        (run_folder / _FOLDER).mkdir(exist_ok=True)
        (run_folder / _FOLDER).chmod(0o711)

    def _path(self, job: int) -> Path:
        return self._run_folder / _FOLDER / f"{job}.sock"

    async def ensure(self, job: int, uid: int) -> str:
        """Returns the keeper's socket, relative to the daemon's."""
        path = self._path(job)
        async with self._starting:
            if not _listens(path):
                try:
                    # In a thread, because looking a user up can wait for LDAP.
                    self._children.append(await asyncio.to_thread(_spawn, path, job, uid))
                except (OSError, KeyError) as error:
                    raise SlurmRecoverError(f"The daemon could not start a keeper: {error}") from None
        return str(path.relative_to(self._run_folder))

    async def poison(self, job: int, since: float) -> protocol.Reply:
        return await self._ask(job, protocol.Poison(since))

    async def finish(self, job: int, poisoned_since: float | None) -> protocol.Reply:
        reply = await self._ask(job, protocol.Finish(poisoned_since))
        self._path(job).unlink(missing_ok=True)
        asyncio.get_running_loop().call_later(1, self._reap)
        return reply

    def _reap(self) -> None:
        self._children[:] = [child for child in self._children if child.poll() is None]

    async def _ask(self, job: int, request: protocol.Request) -> protocol.Reply:
        loop = asyncio.get_running_loop()
        try:
            with protocol.new_socket() as keeper:
                keeper.setblocking(False)
                keeper.connect(str(self._path(job)))
                keeper.send(msgspec.json.encode(request))
                packet = await asyncio.wait_for(loop.sock_recv(keeper, protocol.PACKET_SIZE), self._timeout)
        except FileNotFoundError:
            return protocol.Reply()
        except asyncio.TimeoutError:
            return protocol.Reply(problem=f"writing took longer than {self._timeout:g} s.")
        except OSError:
            packet = b""
        reply = protocol.decode_reply(packet)
        # It runs as the user, so its words are the user's.
        return protocol.Reply(reply.step, printable(reply.problem, 200))


def _listens(path: Path) -> bool:
    with protocol.new_socket() as probe, contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
        probe.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            probe.connect(str(path))
        return True
    return False


def _spawn(path: Path, job: int, uid: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-I", "-m", "slurmrecover.keeper"]
    if uid != os.getuid():
        command = [
            "setpriv",
            f"--reuid={uid}",
            f"--regid={pwd.getpwuid(uid).pw_gid}",
            "--init-groups",
            *command,
        ]
    if "INVOCATION_ID" in os.environ and Path("/run/systemd/system").is_dir():
        # A unit of its own, or systemd would kill it with the daemon.
        command = [
            "systemd-run",
            "--scope",
            "--quiet",
            f"--unit=slurmrecover-keeper-{job}-{time.time_ns()}",
            *command,
        ]
    path.unlink(missing_ok=True)
    with protocol.new_socket() as listener:
        listener.bind(str(path))
        path.chmod(0o600)
        os.chown(path, uid, -1)
        listener.listen(128)
        environment = {"PATH": os.environ.get("PATH", os.defpath)}
        return subprocess.Popen(
            command,
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            env=environment,
            cwd="/",
            start_new_session=True,
        )
