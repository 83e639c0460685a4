"""The agents on all of an allocation's nodes, reached through one srun's input and output.

srun frees a piece of its input only when every node has taken it, and has 1,024 pieces. So commands carry only what
has changed, and the step is started again without a silent node long before that could block the others.
"""

import asyncio
import binascii
import contextlib
import itertools
import json
import os
import secrets
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from slurmrecover.core.model.suspicion import lookouts
from slurmrecover.launcher.machine import SILENT_SECONDS, Reported
from slurmrecover.launcher.state import AgentStatus, Command
from slurmrecover.protocol import daemon as wire
from slurmrecover.slurm.hostlist import compress
from slurmrecover.slurm.programs import SHARES_MEMORY
from slurmrecover.system import event_loop, json_codec, subprocesses
from slurmrecover.system.text import printable, warn

_AGENT = Path(__file__).with_name("agent.py")
_TICK_SECONDS = 0.25
_BEATS_A_SECOND = 500
_LEAVING_SECONDS = 5.0
_LATE_SECONDS = 0.75  # after the last of the others, and of most
_JOINING_SECONDS, _FIRST_JOINING_SECONDS = 120.0, 1800.0  # a site's prolog runs first
_REGISTRATION_SECONDS = 3.0  # for which a controller that has just started refuses steps
_PIECE, _MAX_UNTAKEN = 1024, 256
_MAX_RETURNS, _LASTING_SECONDS = 5, 60.0  # in a row, of steps that did not last
_STEP = (
    *("--job-name=slurmrecover", "--overlap", "--gres=none", "--ntasks-per-node=1", "--cpus-per-task=1", "--mpi=none"),
    *("--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--input=all", "--export=ALL", "--cpu-bind=none", "--quiet"),
    SHARES_MEMORY,
)
_KEPT_VARIABLES = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_WORKING_CLUSTER")
_RECOVER_OPTION = "_OPTION_slurmrecover_recover"  # for the prologs that this step sets off


@dataclass
class _Link:
    """What has been heard from one node."""

    status: AgentStatus
    unheard: float = 0.0  # seconds, of those in which we were running
    has_joined: bool = False
    confirmed: int = -1  # the serial of the last command that it has read
    unconfirmed: float = 0.0  # seconds
    pieces: bytes = b""
    imports: bytes = b""


class Agents:
    """`changed` is set at each report, and four times a second."""

    def __init__(self, srun: str, nodes: Sequence[str], learn: Callable[[int, list[str]], None] | None = None) -> None:
        """`learn` is given a launch's number and the records of its first rank's imports."""
        self.changed, self._learn = asyncio.Event(), learn
        self._links = {node: _Link(AgentStatus()) for node in nodes}
        self._command = Command()
        self._sent: dict[str, object] = {}
        self._in_step = set(nodes)
        self._untaken = 0  # pieces, since a node of the step fell silent
        self._since_confirmation = 0.0
        self._is_lost, self._last_words = False, ""
        self._srun, self._name = srun, secrets.token_hex(8)
        self._beat_seconds = max(1.0, len(nodes) / _BEATS_A_SECOND)
        self._process: asyncio.subprocess.Process | None = None
        self._tasks: list[asyncio.Task[object]] = [
            asyncio.create_task(self._keep_running()),
            asyncio.create_task(self._keep_time()),
        ]

    def reports(self) -> Reported:
        links, serial = self._links.items(), self._command.serial
        is_overdue = self._since_confirmation >= _LATE_SECONDS
        is_overdue = is_overdue and 2 * sum(link.confirmed == serial for _, link in links) >= len(links)
        agents = {
            node: replace(link.status, is_silent=self._is_silent(link), is_late=is_overdue and link.confirmed != serial)
            for node, link in links
        }
        return Reported(agents, self._last_words if self._is_lost else None)

    def _is_silent(self, link: _Link) -> bool:
        if not link.has_joined:
            return link.unheard > _JOINING_SECONDS
        return max(link.unheard, link.unconfirmed) > SILENT_SECONDS * self._beat_seconds

    async def dismiss(self) -> None:
        await event_loop.end(self._tasks)
        if (process := self._process) and process.stdin and process.stdout and process.returncode is None:
            if not process.stdin.is_closing():
                process.stdin.write(b'{"dismissed":true}\n')
            process.stdin.close()
            self._tasks = [asyncio.create_task(process.stdout.read())]  # or many agents' last words would block srun
            # srun would wait for a dead node's agent.
            seconds = 1.0 if any(map(self._is_silent, self._links.values())) else _LEAVING_SECONDS
            await subprocesses.let_end(process, seconds)
            await process.wait()

    def send(self, command: Command) -> None:
        self._command = replace(command, signal=None, preload=())  # those are for once
        working = set(command.nodes)
        idle = [node for node in self._links if node not in working] if working else None
        whole = msgspec.to_builtins(replace(command, nodes=())) | {
            "idle": idle,
            "first": next(iter(command.nodes), None),
        }
        changes = {key: value for key, value in whole.items() if self._sent.get(key, ...) != value}
        self._sent, self._since_confirmation = whole, 0.0
        self._write(json_codec.encode(changes), may_restart=command.signal in (None, 0))  # a signal is not sent again

    def _write(self, line: bytes, may_restart: bool) -> None:
        if not (self._process and self._process.stdin) or self._process.stdin.is_closing():
            return
        self._process.stdin.write(line + b"\n")
        is_stuck = any(self._is_silent(self._links[node]) for node in self._in_step)
        self._untaken = (self._untaken + 1 + len(line) // _PIECE) * is_stuck
        if self._untaken > _MAX_UNTAKEN and may_restart:
            self._untaken = 0
            with contextlib.suppress(ProcessLookupError):
                self._process.terminate()  # srun then kills the agents, but would wait for the silent one
                asyncio.get_running_loop().call_later(1, _kill, self._process)

    async def _keep_running(self) -> None:
        """srun ends a step whose connection to a dead node breaks, so the others are started again."""
        returns, has_failed_to_start, clock = 0, False, asyncio.get_running_loop().time
        while nodes := [node for node, link in self._links.items() if not self._is_silent(link)]:
            began = clock()
            await self._run_agents(nodes)
            if not all(self._links[node].has_joined for node in nodes):
                if has_failed_to_start:
                    break
                has_failed_to_start = True
                await asyncio.sleep(_REGISTRATION_SECONDS)
            if (returns := 1 + returns * (clock() - began < _LASTING_SECONDS)) == _MAX_RETURNS:
                warn("the launcher's helper job step keeps exiting, so the job will be requeued at a fault")
                break
            await asyncio.sleep(1)
        self._is_lost = True
        self.changed.set()

    async def _run_agents(self, nodes: list[str]) -> None:
        # The job's own settings for srun, such as its tasks' GPUs, are not meant for these.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _KEPT_VARIABLES
            or name.endswith(_RECOVER_OPTION)
            or not name.startswith(("SLURM_", "SRUN_", "_SLURM_SPANK"))
        }
        where = (f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={compress(nodes)}")
        host = os.environ.get("SLURMD_NODENAME", "")  # which salloc's shell lacks
        agent = [sys.executable, "-IS", str(_AGENT), str(wire.socket_path()), self._name, str(self._beat_seconds)]
        agent += [host, ",".join(lookouts([node for node in nodes if node != host]))]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *(self._srun, *_STEP, *where, *agent),
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )
        self._process, self._sent, self._in_step = process, {}, set(nodes)
        self.send(self._command)
        assert process.stdout
        async for line in process.stdout:
            self._take(line.rstrip(b"\n"))
        await process.wait()
        self._process = None

    def _take(self, line: bytes) -> None:
        node, _, piece = line.partition(b" ")
        if (link := self._links.get(node.decode(errors="replace"))) is None:
            words = printable(line.decode(errors="replace"), 300)
            self._last_words = max(self._last_words, words, key=_weight)
            return
        link.unheard, link.has_joined = 0.0, True
        if piece.startswith(b"@") and piece[1:].isdigit():
            link.confirmed, link.unconfirmed, self._since_confirmation = int(piece[1:]), 0.0, 0.0
            return
        if piece.startswith(b">"):
            self._take_imports(link, piece[1:])
            return
        link.pieces += piece[1:]
        if piece.startswith(b"="):
            with contextlib.suppress(msgspec.DecodeError):
                link.status = msgspec.json.decode(link.pieces, type=AgentStatus)
            link.pieces = b""
            self.changed.set()

    def _take_imports(self, link: _Link, piece: bytes) -> None:
        """An empty piece ends them."""
        whole, link.imports = link.imports, link.imports + piece if piece else b""
        if not piece and self._learn:
            with contextlib.suppress(binascii.Error, zlib.error):  # the agents were started again in between
                self._learn(*json.loads(zlib.decompress(binascii.a2b_base64(whole))))

    async def _keep_time(self) -> None:
        """By ticks, so that the time of a suspension counts as one."""
        for tick in itertools.count():
            await asyncio.sleep(_TICK_SECONDS)
            has_begun = any(link.has_joined for link in self._links.values())
            if self._process and not has_begun and tick * _TICK_SECONDS > _FIRST_JOINING_SECONDS:
                self._last_words = self._last_words or "its job step did not start"
                with contextlib.suppress(ProcessLookupError):
                    self._process.terminate()
            for link in self._links.values() if self._process and has_begun else ():
                link.unheard += _TICK_SECONDS
                link.unconfirmed += _TICK_SECONDS * (link.has_joined and link.confirmed != self._command.serial)
            if has_begun and tick % round(self._beat_seconds / _TICK_SECONDS) == 0:
                self._write(b"", may_restart=self._since_confirmation >= SILENT_SECONDS)
            self._since_confirmation += _TICK_SECONDS * bool(self._process)
            self.changed.set()


def _kill(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()


def _weight(words: str) -> tuple[bool, bool]:
    """srun's remarks can come before the message that says why its step has failed."""
    return bool(words), not words.startswith("srun: ") or words.startswith("srun: error: ")
