"""A sandbox's first process: builds the nodes, runs their services, and is their GPU driver.

When it ends, the kernel ends every other process of the sandbox.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import msgspec

from slurmrecover import wire
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.sandbox import namespaces, processes, requests
from slurmrecover.sandbox.driver import Driver
from slurmrecover.sandbox.layout import CONTROLLER, HARDWARE, INSIDE, PLAN_FILE, Plan, environment_inside

_RESTART_DELAY = 1.0
_SWEEP_SECONDS = 0.2


class Cluster:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._environment = environment_inside(dict(os.environ))
        self._places = {node: _make_node(node) for node in plan.node_names}
        self._drivers = {node: Driver(node, plan) for node in plan.node_names}
        self._daemons: dict[str, int] = {}
        # Kept, because a dropped Popen would reap its child behind our back.
        self._children: dict[int, subprocess.Popen[bytes]] = {}

    async def run(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        for driver in self._drivers.values():
            await driver.listen()
        munged = self._start(
            *("munged", "--foreground", "--force", "--socket=/run/munge/socket", "--pid-file=/run/munge/pid"),
            *(f"--key-file={INSIDE}/munge.key", "--seed-file=/run/munge/seed"),
        )
        await self._appearance(Path("/run/munge/socket"), munged, "munged")
        controller = self._start("slurmctld", "-D", "-c")
        for node in self._plan.node_names:
            self._start_daemon(node)
        # A slurmd that misses the controller waits seconds before it tries again.
        await self._appearance(INSIDE / "state/clustername", controller, "slurmctld")
        for node in self._plan.node_names:
            self._start("slurmd", "-D", "-c", "-N", node, "-d", f"{INSIDE}/bin/slurmstepd", node=node)
        server = await asyncio.start_unix_server(self._serve, INSIDE / "control.sock", limit=1 << 28)
        (INSIDE / "control.sock").chmod(0o600)
        async with server:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                if self._has_orphans():
                    for node in self._plan.node_names:
                        processes.kill(processes.leftovers(node))

    def _has_orphans(self) -> bool:
        """A cheap look at who has been left to us. Slurm's step daemons are, as a matter of course."""
        try:
            adopted = set(map(int, Path("/proc/1/task/1/children").read_text().split())) - set(self._children)
            return any(Path(f"/proc/{pid}/comm").read_text() != "slurmstepd\n" for pid in adopted)
        except OSError:
            return True

    async def _appearance(self, path: Path, pid: int, program: str) -> None:
        while not path.exists():
            if pid not in self._children:
                said = (INSIDE / f"log/{program}.out").read_text(errors="replace").strip().splitlines()
                raise SlurmRecoverError("\n".join([f"The sandbox's {program} did not start:", *said[-4:]]))
            await asyncio.sleep(0.01)

    def _start(self, *command: str, node: str | None = None) -> int:
        enter = partial(self._enter, node) if node else None
        name = f"{command[0]}-{node}" if node else command[0]
        with (INSIDE / f"log/{name}.out").open("ab") as log:
            child = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log, preexec_fn=enter)
        self._children[child.pid] = child
        return child.pid

    def _enter(self, node: str) -> None:
        namespaces.go_to(self._places[node])
        if lead := self._plan.clock_lead(node):
            namespaces.set_clock_ahead(lead)

    def _start_daemon(self, node: str) -> None:
        if node not in self._daemons:
            self._drivers[node].kernel_log.rewind()
            config = f"{INSIDE}/nodes/{node}/config.yaml"
            self._daemons[node] = self._start("slurmrecover", "daemon", "--config", config, node=node)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if child := self._children.pop(pid, None):
                    child.returncode = status
                for node in [node for node, daemon in self._daemons.items() if daemon == pid]:
                    del self._daemons[node]
                    if status != 0:  # as the unit's Restart=on-failure does
                        asyncio.get_running_loop().call_later(_RESTART_DELAY, self._start_daemon, node)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            request = msgspec.json.decode(await reader.readline(), type=requests.Request)
            writer.write(msgspec.json.encode(self._answer(request)))
            await writer.drain()

    def _answer(self, request: requests.Request) -> object:
        match request:
            case requests.Inject(node):
                return self._drivers[node].inject(request)
            case requests.ListGpus(node):
                return self._drivers[node].gpus
            case requests.SignalDaemon(node, number) if node in self._daemons:
                os.kill(self._daemons[node], number)
            case requests.StartDaemon(node):
                self._start_daemon(node)
            case requests.AskPlaces():
                return self._places
        return None


def _make_node(name: str) -> list[int]:
    """A node has its own host name, daemon socket and hardware, at the paths that a real one has them."""
    cluster = namespaces.current_place()
    namespaces.unshare(namespaces.MOUNT | namespaces.HOSTNAME)
    socket.sethostname(name)
    namespaces.bind(INSIDE / "nodes" / name / "run", wire.DEFAULT_SOCKET.parent)
    namespaces.bind(INSIDE / "nodes" / name / "hardware", HARDWARE)
    node = namespaces.current_place()
    namespaces.go_to(cluster)
    for descriptor in cluster:
        os.close(descriptor)
    return node


def _mount_cluster(folder: Path) -> None:
    namespaces.mount("proc", "/proc", "proc")
    # A /run of our own also hides the machine's real munge, Slurm, slurmrecover and systemd.
    namespaces.mount("tmpfs", "/run", "tmpfs", options="mode=755")
    for mount_point in (INSIDE, HARDWARE, wire.DEFAULT_SOCKET.parent, Path("/run/munge")):
        mount_point.mkdir()
    namespaces.bind(folder, INSIDE)
    if Path("/etc/hosts").exists():
        namespaces.bind(INSIDE / "hosts", "/etc/hosts")
    else:
        _overlay_hosts()
    socket.sethostname(CONTROLLER)
    if (INSIDE / "plugins").exists():
        _register_libraries()


def _register_libraries() -> None:
    """For a private Slurm: on 24.11, slurmd runs itself again without LD_LIBRARY_PATH."""
    if Path("/var/cache/ldconfig").is_dir():  # so that ldconfig leaves the machine's own cache alone
        namespaces.mount("tmpfs", "/var/cache/ldconfig", "tmpfs")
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
    _mount_cluster(folder)
    asyncio.run(Cluster(plan).run())


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except SlurmRecoverError as error:
        sys.exit(str(error))
