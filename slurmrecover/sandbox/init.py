"""A sandbox's first process: builds the nodes, runs them and the controller, and answers the commands outside.

When it ends, the kernel ends every other process of the sandbox.
"""

import asyncio
import contextlib
import os
import signal
import socket
import stat
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.sandbox import accounting, confinement, namespaces, processes
from slurmrecover.sandbox.node import Node
from slurmrecover.sandbox.plan import CONTROLLER, INSIDE, MUNGE, PLAN_FILE, Plan
from slurmrecover.sandbox.simulated.faults import Fault
from slurmrecover.sandbox.simulated.hardware import HARDWARE

_SWEEP_SECONDS = 0.2
_ANSWERING_SECONDS = 0.1


class Cluster:
    """Runs munge, the controller and the nodes, and carries out what `Sandbox` asks for."""

    def __init__(self, plan: Plan) -> None:
        self._max_processes = plan.max_tasks // 2
        self._children = processes.Children()
        self._nodes = {name: Node(name, plan, self._children) for name in plan.node_names}
        self._controller: int | None = None
        self._has_accounting = plan.accounting
        self._stalling: asyncio.Task[None] | None = None

    async def run(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._children.reap)
        if stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode):  # whoever holds its other end owns the sandbox
            asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 0)
        # One for each node, or Slurm 25.11 takes a step's credential on its second node for a replay.
        await asyncio.gather(
            *map(self._start_munge, (MUNGE, *(INSIDE / "nodes" / name / "munge" for name in self._nodes)))
        )
        if self._has_accounting:
            await accounting.start(self._children)
        self._controller = self._children.start("slurmctld", "-D", "-c")
        for node in self._nodes.values():
            await node.listen()
            await node.boot()
        # A slurmd that misses the controller waits seconds before it tries again.
        await self._children.wait_until((INSIDE / "state/clustername").exists, self._controller, "slurmctld")
        for node in self._nodes.values():
            node.start_slurmd("-c")
        server = await asyncio.start_unix_server(self._serve, INSIDE / "control.sock", limit=1 << 28)
        (INSIDE / "control.sock").chmod(0o600)
        async with server:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                # Before Linux 6.14, nothing else limits root: RLIMIT_NPROC does not apply to it.
                if sum(map(str.isdigit, os.listdir("/proc"))) > self._max_processes:
                    raise SlurmRecoverError(
                        f"The sandbox was stopped, because it had over {self._max_processes} processes."
                    )
                if self._children.has_orphans():
                    for name in self._nodes:
                        processes.kill(processes.leftovers(name))

    async def _start_munge(self, folder: Path) -> None:
        munged = self._children.start(
            *("munged", "--foreground", "--force", f"--socket={folder}/socket", f"--pid-file={folder}/pid"),
            *(f"--key-file={INSIDE}/munge.key", f"--seed-file={folder}/seed"),
        )
        await self._children.wait_until((folder / "socket").exists, munged, "munged")
        (folder / "munge.socket.2").unlink(missing_ok=True)
        (folder / "munge.socket.2").symlink_to("socket")  # where MUNGE's library looks by default

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A request is one line of JSON: a verb, a node, and the verb's arguments."""
        with contextlib.closing(writer):
            verb, node, *arguments = msgspec.json.decode(await reader.readline())
            writer.write(msgspec.json.encode(await self._answer(verb, self._nodes[node], arguments)))
            await writer.drain()

    async def _answer(self, verb: str, node: Node, arguments: list[Any]) -> object:
        handlers: dict[str, Callable[..., object]] = {
            "inject": lambda fault: node.driver.inject(Fault(*fault)),
            "afflict": node.driver.afflict,
            "gpus": lambda: node.driver.gpus,
            "swap-gpu": node.driver.swap,
            "offlined-pages": node.memory.offlined_pages,
            "signal-daemon": node.signal_daemon,
            "start-daemon": node.start_daemon,
            "reboot": node.reboot,
            "power-off": node.power_off,
            "freeze": node.freeze,
            "thaw": node.thaw,
            "reboots": lambda: node.reboots,
            "stop-controller": lambda how: self._children.stop(self._controller, how),
            "start-controller": self._start_controller,
            "stall-controller": self._start_stalling,
            "place": lambda: node.place,
        }
        answer = handlers[verb](*arguments)
        return await answer if asyncio.iscoroutine(answer) else answer

    def _start_stalling(self, seconds: float) -> None:
        """As a busy controller, which answers only between the passes in which its scheduler holds the locks."""

        async def stall() -> None:
            while True:
                for number, pause in ((signal.SIGSTOP, seconds), (signal.SIGCONT, _ANSWERING_SECONDS)):
                    self._children.send(self._controller, number)
                    await asyncio.sleep(pause)

        self._stalling = asyncio.create_task(stall())

    def _start_controller(self) -> None:
        if self._controller not in self._children:
            self._controller = self._children.start("slurmctld", "-D")


def _mount_cluster(folder: Path, plan: Plan) -> None:
    namespaces.mount_proc()
    # A /run of our own also hides the machine's real munge, Slurm, slurmrecover and systemd.
    namespaces.mount_scratch("/run", "64m")
    for mount_point in (INSIDE, HARDWARE, wire.DEFAULT_SOCKET.parent, MUNGE):
        mount_point.mkdir()
    namespaces.bind(folder, INSIDE)
    if Path("/etc/hosts").exists():
        namespaces.bind(INSIDE / "hosts", "/etc/hosts")
    else:
        _overlay_hosts()
    socket.sethostname(CONTROLLER)
    confinement.confine(folder, plan.max_tasks)
    if (INSIDE / "plugins").exists():
        _register_libraries()


def _register_libraries() -> None:
    """For a private Slurm: on 24.11, slurmd runs itself again without LD_LIBRARY_PATH."""
    if Path("/var/cache/ldconfig").is_dir():  # so that ldconfig leaves the machine's own cache alone
        namespaces.mount_scratch("/var/cache/ldconfig", "16m")
    subprocess.run(["/sbin/ldconfig", "-X", "-C", "/run/ld.so.cache", *sorted((INSIDE / "lib").iterdir())], check=True)
    namespaces.bind("/run/ld.so.cache", "/etc/ld.so.cache")


def _overlay_hosts() -> None:
    Path("/run/etc").mkdir()
    Path("/run/etc/hosts").symlink_to(INSIDE / "hosts")
    namespaces.mount("overlay", "/etc", "overlay", options="lowerdir=/run/etc:/etc")


def main(folder: Path) -> None:
    plan = msgspec.json.decode((folder / PLAN_FILE).read_bytes(), type=Plan)
    namespaces.isolate()
    if pid := os.fork():
        (folder / "init.pid").write_text(str(pid))
        return
    os.umask(0o022)
    _mount_cluster(folder, plan)
    asyncio.run(Cluster(plan).run())


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except SlurmRecoverError as error:
        sys.exit(str(error))
