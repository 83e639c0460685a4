"""Reaches nodes' daemons: this node's by its socket, and any other through `ssh NODE slurmrecover relay`."""

import asyncio
import contextlib
import re
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from slurmrecover.config.schema import Config
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.system import event_loop, json_codec
from slurmrecover.system.text import printable

_SSH = "ssh -T -oBatchMode=yes -oConnectTimeout=10 -oServerAliveInterval=15"
# A login shell may be csh, and root's PATH there is short.
_PROGRAM = """sh -c 'PATH=$PATH:/opt/slurmrecover/bin; exec slurmrecover "$0"'"""
_LOGIN_SECONDS = 60.0
_MAX_REPLY = 1 << 26
_ADVICE = {
    "denied|key verification": "ssh must log in without a password; set a key or user with ssh.command in the config.",
    "resolve hostname": "Check the name against sinfo.",
    "connect to host": "Is the node up?",
    "not found": "Install slurmrecover there, or give its path as ssh.program in the config.",
    "No such command": "Upgrade slurmrecover there.",
}
_Reply = TypeVar("_Reply")
_Result = TypeVar("_Result")


class Daemon:
    """This node's."""

    def __init__(self, node: str) -> None:
        self.node = node

    async def ask(self, request: wire.Request, reply: type[_Reply], timeout: float = 30.0) -> _Reply:
        return await event_loop.on_own_thread(lambda: client.ask(request, reply, timeout))


class _Remote(Daemon):
    def __init__(self, node: str, ssh: asyncio.subprocess.Process) -> None:
        super().__init__(node)
        self._ssh = ssh
        self._complaints = asyncio.create_task(_stream(ssh.stderr).read())

    async def log_in(self) -> None:
        while not (await self._line(_LOGIN_SECONDS)).endswith(wire.RELAY_GREETING):
            pass

    async def ask(self, request: wire.Request, reply: type[_Reply], timeout: float = 30.0) -> _Reply:
        _stream(self._ssh.stdin).write(json_codec.encode_readable(request) + b"\n")
        return client.decode(await self._line(timeout), reply)

    async def _line(self, timeout: float) -> bytes:
        try:
            if (line := await asyncio.wait_for(_stream(self._ssh.stdout).readline(), timeout)).endswith(b"\n"):
                return line
            status, said = await asyncio.wait_for(asyncio.gather(self._ssh.wait(), self._complaints), timeout)
        except asyncio.TimeoutError:
            raise SlurmRecoverError(f"No answer over ssh within {timeout:g} s.") from None
        last = printable(said.decode(errors="replace").strip().rpartition("\n")[2], 300).rstrip(".")
        fix = next((advice for sign, advice in _ADVICE.items() if re.search(sign, last)), "")
        raise SlurmRecoverError(f"ssh failed ({last or f'status {status}'}). {fix}".strip())


_Stream = TypeVar("_Stream")


def _stream(pipe: _Stream | None) -> _Stream:
    assert pipe is not None
    return pipe


class Daemons:
    def __init__(self, config: Config) -> None:
        self.here = config.slurm.node_name
        self._settings = config.ssh
        self._turn = asyncio.Semaphore(config.ssh.fanout)

    @contextlib.asynccontextmanager
    async def connect(self, node: str) -> AsyncIterator[Daemon]:
        if node == self.here:
            yield Daemon(node)
            return
        command = [*shlex.split(self._settings.command or _SSH), node, f"{self._settings.program or _PROGRAM} relay"]
        pipe = asyncio.subprocess.PIPE
        try:
            ssh = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe, limit=_MAX_REPLY)
        except OSError as error:
            raise SlurmRecoverError(
                f"{command[0]} cannot be run ({error.strerror}); install it, or set ssh.command in the config."
            ) from None
        try:
            await (daemon := _Remote(node, ssh)).log_in()
            yield daemon
        finally:
            _stream(ssh.stdin).close()
            with contextlib.suppress(ProcessLookupError):
                ssh.terminate()
            await ssh.wait()

    async def on(self, node: str, work: Callable[[Daemon], Awaitable[_Result]]) -> _Result | SlurmRecoverError:
        """One node's failure is its result, so that the others go on."""
        try:
            async with self._turn, self.connect(node) as daemon:
                return await work(daemon)
        except SlurmRecoverError as error:
            return error

    async def on_each(
        self, nodes: Sequence[str], work: Callable[[Daemon], Awaitable[_Result]]
    ) -> tuple[dict[str, _Result], dict[str, str]]:
        """The results and the errors, in the order of `nodes`."""
        found = dict(zip(nodes, await asyncio.gather(*(self.on(node, work) for node in nodes)), strict=True))
        errors = {node: str(each) for node, each in found.items() if isinstance(each, SlurmRecoverError)}
        return {node: each for node, each in found.items() if not isinstance(each, SlurmRecoverError)}, errors
