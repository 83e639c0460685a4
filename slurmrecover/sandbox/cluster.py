"""A sandbox as seen from outside: start it, run commands in it, fault it, stop it."""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec

from slurmrecover.config import schema
from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import client
from slurmrecover.protocol import daemon as wire
from slurmrecover.rules.book import Rulebook
from slurmrecover.sandbox.enter import run_inside
from slurmrecover.sandbox.layout import lay_out
from slurmrecover.sandbox.plan import HOLDERS, PLAN_FILE, Plan
from slurmrecover.sandbox.programs import find_programs
from slurmrecover.sandbox.simulated.faults import Fault
from slurmrecover.sandbox.simulated.gpu import Cure, SimulatedGpu
from slurmrecover.sandbox.simulated.servers import SERVERS
from slurmrecover.slurm.hostlist import compress

_START_TIMEOUT = 60.0
_INIT = "slurmrecover.sandbox.init"
_OUR_FOLDERS = ("bin", "lib", "dev", "log", "state", "nodes")
_OUR_FILES = (
    *("plugins", "munge.key", "slurm.conf", "cgroup.conf", "gres.conf", "plugstack.conf", "hosts"),
    *("golden.yaml", "golden.yaml.old", "topology.conf", "slurmdbd.conf", "mariadb"),
    *("init.pid", "control.sock", PLAN_FILE),
)
_MAINTENANCE = ("Nodes=ALL", "Users=root", "Flags=MAINT,IGNORE_JOBS")
_Reply = TypeVar("_Reply")


class Sandbox:
    """The handle on the sandbox in a folder. It holds no state, so any process may make one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    @cached_property
    def plan(self) -> Plan:
        try:
            return msgspec.json.decode((self.folder / PLAN_FILE).read_bytes(), type=Plan)
        except (OSError, msgspec.DecodeError):
            raise self._not_running() from None

    def up(self, plan: Plan, lifeline: int = subprocess.DEVNULL) -> None:
        """If `lifeline` reads from a pipe, the sandbox ends when that is closed."""
        Rulebook(msgspec.convert(plan.settings, schema.Config).rules)
        if unknown := [name for name in plan.holders if name not in HOLDERS]:
            raise SlurmRecoverError(f"The sandbox has no holder {unknown[0]}; choose from {', '.join(HOLDERS)}.")
        if plan.server and not plan.kind:
            raise SlurmRecoverError(f"The sandbox has no server {plan.server}; choose from {', '.join(SERVERS)}.")
        self.plan = plan
        try:
            self._clear_folder()
            with _files_readable_by_all():
                lay_out(self.folder, plan, find_programs(plan.slurm_release, plan.accounting))
        except OSError as error:
            raise SlurmRecoverError(
                f"Cannot create a sandbox ({error.filename or self.folder}: {error.strerror}); choose a local "
                "folder that you can write."
            ) from None
        with (self.folder / "log/init.out").open("wb") as log:
            command = [sys.executable, "-m", _INIT, str(self.folder)]
            subprocess.run(command, stdin=lifeline, stdout=log, stderr=log, cwd="/", start_new_session=True)
        try:
            self._wait_for("The sandbox", self._not_ready)
            self._set_the_scene()
        except BaseException:
            self.down()
            raise

    def _set_the_scene(self) -> None:
        plan = self.plan
        if plan.listed_nodes:
            self.output("scontrol", "update", f"NodeName={compress(plan.listed_names)}", "State=DRAIN", "Reason=listed")
        if plan.maintenance_in:
            when = (f"StartTime=now+{plan.maintenance_in}minutes", "Duration=10:00:00")
            self.output("scontrol", "create", "Reservation=maintenance", *when, *_MAINTENANCE)
        if plan.controller_stall:
            self._tell("stall-controller", "n1", plan.controller_stall)

    def down(self) -> None:
        """Returns once every process of the sandbox is gone. The logs stay."""
        _ = self.plan
        if (pid := self._init_pid()) is None:
            return
        with contextlib.suppress(ProcessLookupError):
            handle = os.pidfd_open(pid)
            try:
                signal.pidfd_send_signal(handle, signal.SIGKILL)
                if not select.select([handle], [], [], 30)[0]:
                    raise SlurmRecoverError(f"A child process of {pid} does not exit; check for a hung file system.")
            finally:
                os.close(handle)

    @contextlib.contextmanager
    def running(self, plan: Plan) -> Iterator["Sandbox"]:
        """The sandbox also ends if this process is killed."""
        theirs, ours = os.pipe()
        with open(theirs, "rb"), open(ours, "wb"):
            self.up(plan, theirs)
            try:
                yield self
            finally:
                self.down()

    def enter(self, node: str, command: list[str]) -> int:
        """Moves this process into the sandbox for good. To come back, use `run`."""
        place = self._ask("place", node, reply=list[int])
        if (pid := self._init_pid()) is None:
            raise self._not_running()
        return run_inside(pid, place, self.plan.max_tasks, command)

    def run(self, *command: str | Path, node: str = "n1", cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        entering = [sys.executable, "-m", "slurmrecover", "sandbox", "exec", str(self.folder), "--node", node, "--"]
        return subprocess.run(
            [*entering, *command],
            cwd=cwd or self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
        )

    def output(self, *command: str | Path, node: str = "n1", cwd: Path | None = None) -> str:
        result = self.run(*command, node=node, cwd=cwd)
        if result.returncode != 0:
            raise SlurmRecoverError(f"{command[0]} failed in the sandbox: {result.stderr.strip()}")
        return result.stdout.strip()

    def fault(
        self,
        node: str,
        gpu: int,
        messages: list[str],
        linger: float = 0.0,
        logged: bool = True,
        announced: bool = True,
        cure: Cure = "reset",
        hangs: bool = False,
    ) -> float:
        """Returns the time of the first kernel line. `cure` is the weakest remedy that helps."""
        self._check_gpu(gpu)
        if any(message.startswith("NVRM:" if self.plan.amd else "amdgpu") for message in messages):
            fix = "without" if self.plan.amd else "with"
            raise SlurmRecoverError(f"That fault is for the other vendor's GPUs; start the sandbox {fix} --amd.")
        return self._ask("inject", node, Fault(gpu, messages, linger, logged, announced, cure, hangs), reply=float)

    def afflict(self, node: str, gpu: int, ailment: str) -> None:
        self._check_gpu(gpu)
        if self.plan.amd and ailment not in ("narrow-pcie", "lost-rail", "mended"):
            raise SlurmRecoverError("Only NVML reports that fault; start the sandbox without --amd.")
        if ailment in ("stuck-fabric", "corrupt-inforom"):
            self._require_server()
        self._tell("afflict", node, gpu, ailment)

    def gpus(self, node: str) -> list[SimulatedGpu]:
        return self._ask("gpus", node, reply=list[SimulatedGpu])

    def swap_gpu(self, node: str, gpu: int) -> None:
        """The driver's pages under /proc show the new GPU from the next boot on."""
        self._check_gpu(gpu)
        self._tell("swap-gpu", node, gpu)

    def offlined_pages(self, node: str) -> list[int]:
        """The page frame numbers, in this boot."""
        return self._ask("offlined-pages", node, reply=list[int])

    def reboot(self, node: str) -> None:
        """Slurm is not told. Returns once slurmd is started and the daemon answers."""
        self._tell("reboot", node)
        self._wait_for("The node", lambda: None if self._status(node) else f"the daemon on {node} does not answer")

    def reboots(self, node: str) -> int:
        return self._ask("reboots", node, reply=int)

    def power_off(self, node: str) -> None:
        """Until `reboot`."""
        self._tell("power-off", node)

    def freeze(self, node: str) -> None:
        """Until `thaw` or `reboot`. Its connections stay open and silent, as a dead host's do."""
        self._tell("freeze", node)

    def thaw(self, node: str) -> None:
        """Its processes go on where they were, as on a host that was only cut off."""
        self._tell("thaw", node)

    def stop_controller(self, kills: bool = False) -> None:
        """One that is killed forgets up to 5 s of what it has done."""
        self._tell("stop-controller", "n1", signal.SIGKILL if kills else signal.SIGTERM)

    def start_controller(self) -> None:
        """From its saved state. Returns once it answers."""
        self._tell("start-controller", "n1")
        self._wait_for("Slurm's controller", lambda: "it does not answer" if self.run("sinfo").returncode else None)

    def signal_daemon(self, node: str, number: int) -> None:
        """A daemon that ends of SIGTERM stays down. One that is killed is started again."""
        self._tell("signal-daemon", node, number)

    def start_daemon(self, node: str) -> None:
        self._tell("start-daemon", node)

    def ask_daemon(self, node: str, request: wire.Request, reply: type[_Reply]) -> _Reply:
        with self._short_path(f"nodes/{self._node(node)}/run/{wire.DEFAULT_SOCKET.name}") as path:
            return client.ask(request, reply, path=path)

    def _node(self, given: str) -> str:
        name = f"n{given}" if given.isdigit() else given
        if name not in self.plan.node_names:
            raise SlurmRecoverError(f"There is no node {given}; this sandbox has n1 to n{self.plan.nodes}.")
        return name

    def _check_gpu(self, gpu: int) -> None:
        if not 0 <= gpu < self.plan.gres_count:
            raise SlurmRecoverError(f"There is no GPU {gpu}; this sandbox has 0 to {self.plan.gres_count - 1}.")

    def _require_server(self) -> None:
        if not self.plan.server:
            raise SlurmRecoverError("That fault needs a simulated server; start the sandbox with --server hgx-h100.")

    def _not_running(self) -> SlurmRecoverError:
        return SlurmRecoverError(
            f"No sandbox of yours is running in {self.folder}; start one with: slurmrecover sandbox up {self.folder}"
        )

    def _init_pid(self) -> int | None:
        try:
            pid = int((self.folder / "init.pid").read_text())
            command = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        except (OSError, ValueError):
            return None
        # The number may have gone to another process since.
        return pid if command[-3:-1] == [_INIT.encode(), bytes(self.folder)] else None

    def _clear_folder(self) -> None:
        if self._init_pid() is not None:
            raise SlurmRecoverError(
                f"A sandbox is already running there; stop it with: slurmrecover sandbox down {self.folder}"
            )
        if self.folder.is_relative_to("/run"):
            raise SlurmRecoverError("A sandbox has its own /run, so choose a folder outside /run.")
        self.folder.mkdir(parents=True, exist_ok=True)
        found = [name for name in (*_OUR_FOLDERS, *_OUR_FILES) if os.path.lexists(self.folder / name)]
        if found and PLAN_FILE not in found:
            raise SlurmRecoverError(
                f"{self.folder / found[0]} already exists, and the sandbox needs that name; choose an empty folder."
            )
        for name in found:
            (shutil.rmtree if name in _OUR_FOLDERS else os.unlink)(self.folder / name)

    def _wait_for(self, what: str, lack: Callable[[], str | None]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while (missing := lack()) is not None:
            if self._init_pid() is None:
                raise SlurmRecoverError((self.folder / "log/init.out").read_text().strip())
            if time.monotonic() > deadline:
                raise SlurmRecoverError(f"{what} did not start ({missing}); see the logs in {self.folder}/log.")
            time.sleep(0.05)

    def _not_ready(self) -> str | None:
        if not (self.folder / "control.sock").exists():
            return "munge and Slurm's controller are not up"
        for node in self.plan.node_names:
            if not (status := self._status(node)):
                return f"the daemon on {node} does not answer"
            if blind := [source for source in status.sources if not source.watching]:
                return f"{node}: {blind[0].detail}"
        which = ("--partition=gpu", f"--nodes={compress(self.plan.node_names)}")
        states = self.run("sinfo", "--noheader", *which, "--format=%D %T").stdout.split()
        return None if states == [str(self.plan.nodes), "idle"] else "Slurm's nodes are not idle"

    def _status(self, node: str) -> wire.Status | None:
        try:
            return self.ask_daemon(node, wire.AskStatus(), wire.Status)
        except SlurmRecoverError:
            return None

    @contextlib.contextmanager
    def _short_path(self, relative: str) -> Iterator[Path]:
        """A socket's path may have 107 bytes, which the sandbox's folder alone can exceed."""
        folder = os.open(self.folder, os.O_PATH)
        try:
            yield Path(f"/proc/self/fd/{folder}", relative)
        finally:
            os.close(folder)

    def _tell(self, verb: str, node: str, *arguments: object) -> None:
        self._ask(verb, node, *arguments, reply=type(None))

    def _ask(self, verb: str, node: str, *arguments: object, reply: type[_Reply]) -> _Reply:
        request = [verb, self._node(node), *arguments]
        try:
            with self._short_path("control.sock") as path, socket.socket(socket.AF_UNIX) as init:
                init.settimeout(30)
                init.connect(str(path))
                init.sendall(msgspec.json.encode(request) + b"\n")
                return msgspec.json.decode(init.makefile("rb").read(), type=reply)
        except OSError:
            raise self._not_running() from None


@contextlib.contextmanager
def _files_readable_by_all() -> Iterator[None]:
    """Jobs of other users read slurm.conf and run the programs."""
    before = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(before)
