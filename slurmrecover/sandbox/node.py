"""One simulated node: its power, its services, and the socket on which its stand-in programs ask.

A request is one line of tab-separated words. The reply is a status, a space and the values.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import uuid
from collections.abc import Callable
from pathlib import Path

from slurmrecover.protocol import daemon as wire
from slurmrecover.sandbox import namespaces, processes, ssh
from slurmrecover.sandbox.plan import INSIDE, MUNGE, Plan
from slurmrecover.sandbox.simulated import dcgmi, hardware
from slurmrecover.sandbox.simulated.driver import Driver
from slurmrecover.sandbox.simulated.hardware import HARDWARE
from slurmrecover.sandbox.simulated.kernel import HostMemory
from slurmrecover.sandbox.simulated.modules import Modules
from slurmrecover.sandbox.simulated.servers import DCGM
from slurmrecover.sandbox.simulated.services import Services
from slurmrecover.sandbox.simulated.smi import Smi

_RESTART_DELAY = 1.0
_SLURMD_DELAY = 1.0


class Node:
    """Boots a node, cuts its power, and keeps its daemon running as systemd would."""

    def __init__(self, name: str, plan: Plan, children: processes.Children) -> None:
        self._name, self._plan, self._children = name, plan, children
        self._folder = INSIDE / "nodes" / name
        self._hardware = self._folder / "hardware"
        self.place = _make_place(name, self._folder)
        self.reboots = 0
        self.driver = Driver(name, plan)
        self.memory = HostMemory(self._hardware)
        self._modules = Modules(self._hardware / "sys/module", self.driver)
        self._services = Services(plan.units, self.driver, children, self._start)
        self._smi = Smi(self.driver, self._modules, self._services)
        self._daemon: int | None = None
        self._is_on = self._is_frozen = False
        self._power_switch = asyncio.Lock()

    async def listen(self) -> None:
        self.memory.listen()
        self._server = await asyncio.start_unix_server(self._serve, self._hardware / "driver.sock")
        (self._hardware / "driver.sock").chmod(0o666)
        self._ssh = ssh.Server(self._folder / "ssh.sock", lambda: self._is_on and not self._is_frozen, self._log_in)

    def _log_in(self, command: str, streams: list[int], on_end: Callable[[int], None]) -> None:
        self._children.start("sh", "-c", command, log="ssh", enter=self._enter, on_end=on_end, streams=streams)

    async def boot(self) -> None:
        """Starts all but slurmd."""
        (self._hardware / hardware.BOOT_ID).write_text(f"{uuid.uuid4()}\n")
        hardware.bring_links_up(self._hardware, self.driver.gpus)
        self.memory.clear()
        self.driver.kernel_log.start_afresh()
        if not self._plan.amd:
            hardware.show_gpus(self._hardware, self.driver.gpus)
            self._modules.boot(with_drm="nvidia_drm" in self._plan.holders)
            for gpu in self.driver.gpus:
                gpu.persistence_mode = "persistence-mode" in self._plan.holders
            await self._services.start_all()
        self._is_on = True
        self.start_daemon()

    async def reboot(self) -> None:
        async with self._power_switch:
            await self._cut_power()
            for gpu in self.driver.gpus:
                gpu.undergo("reboot")
            await self.boot()
            self.reboots += 1
            await asyncio.sleep(_SLURMD_DELAY)
            # The machine's uptime goes on, so slurmd has to be told that this is a new boot.
            self.start_slurmd("-b")

    async def power_off(self) -> None:
        async with self._power_switch:
            await self._cut_power()

    def freeze(self) -> None:
        self._is_frozen = True
        processes.send(processes.on_host(self.place[0]), signal.SIGSTOP)

    def thaw(self) -> None:
        self._is_frozen = False
        processes.send(processes.on_host(self.place[0]), signal.SIGCONT)

    def start_slurmd(self, option: str) -> None:
        self._start("slurmd", "-D", option, "-N", self._name, "-d", f"{INSIDE}/bin/slurmstepd")

    def start_daemon(self) -> None:
        if self._is_on and self._daemon not in self._children:
            self.driver.kernel_log.rewind()
            command = ("slurmrecover", "daemon", "--config", f"{self._folder}/config.yaml")
            self._daemon = self._start(*command, on_end=self._daemon_ended)

    def signal_daemon(self, number: int) -> None:
        self._children.send(self._daemon, number)

    def _daemon_ended(self, status: int) -> None:
        if status != 0 and self._is_on:  # as the unit's Restart=on-failure does
            asyncio.get_running_loop().call_later(_RESTART_DELAY, self.start_daemon)

    async def _cut_power(self) -> None:
        self._is_on = self._is_frozen = False
        while processes.kill_at_once(processes.on_host(self.place[0])) or self._daemon in self._children:
            await asyncio.sleep(0.01)
        await self._services.stop_all()
        self.driver.is_wedged = False
        for entry in (self._folder / "run").iterdir():
            (shutil.rmtree if entry.is_dir() and not entry.is_symlink() else os.unlink)(entry)
        if self._plan.stateless:
            shutil.rmtree(self._folder / "state", ignore_errors=True)

    def _start(self, *command: str, on_end: Callable[[int], None] | None = None) -> int:
        return self._children.start(*command, log=f"{command[0]}-{self._name}", enter=self._enter, on_end=on_end)

    def _enter(self) -> None:
        namespaces.go_to(self.place)
        if lead := self._plan.clock_lead(self._name):
            namespaces.set_clock_ahead(lead)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            verb, *arguments = (await reader.readline()).decode().rstrip("\n").split("\t")
            if verb == "open":
                await self.driver.hold_open(arguments[0], reader, writer)
            else:
                status, values = await self._answer(verb, arguments)
                writer.write(f"{status} {values}".encode())
                await writer.drain()

    async def _answer(self, verb: str, arguments: list[str]) -> tuple[int, str]:
        match verb, arguments:
            case "smi", _:
                return await self._smi.run(arguments)
            case "modprobe", _:
                return await self._modules.modprobe(arguments)
            case "systemctl", _:
                return await self._services.systemctl(arguments)
            case "dcgmi", _:
                return dcgmi.run(arguments, self.driver, has_engine=bool(self._services.pid_of(DCGM)))
            case "reboot", _:
                await self.reboot()
            case "end-job", [job]:
                processes.kill(each for each in processes.job_processes(self._name) if each.job == job)
            case _:
                return await self.driver.answer(verb, arguments)
        return 0, ""


def _make_place(name: str, folder: Path) -> list[int]:
    """A node has its own host name, daemon socket, boot id and hardware, at the paths that a real one has them."""
    cluster = namespaces.current_place()
    namespaces.unshare(namespaces.MOUNT | namespaces.HOSTNAME)
    socket.sethostname(name)
    namespaces.bind(folder / "run", wire.DEFAULT_SOCKET.parent)
    namespaces.bind(folder / "munge", MUNGE)
    namespaces.bind(folder / "hardware", HARDWARE)
    namespaces.bind(HARDWARE / hardware.BOOT_ID, "/proc/sys/kernel/random/boot_id")
    node = namespaces.current_place()
    namespaces.go_to(cluster)
    for descriptor in cluster:
        os.close(descriptor)
    return node
