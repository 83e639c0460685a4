"""The sandbox's processes: the services that it starts, and which others belong to a node, a job or a GPU."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.sandbox.layout import environment_inside
from slurmrecover.sandbox.plan import INSIDE

# These start or serve the real work, and would hold no CUDA context.
_PLUMBING = {"bash", "dash", "sh", "zsh", "slurm_script", "srun", "scontrol", "squeue", "nvidia-smi"}
_PYTHON_TOOLS = {
    b"torchrun",
    b"torch.distributed.run",
    b"slurmrecover",
    b"slurmrecover.keeper",
    b"slurmrecover.monitor.watcher",
}


class Children:
    """Starts, signals and reaps the sandbox's services. Each one's output goes to a file under log/."""

    def __init__(self) -> None:
        self._environment = environment_inside(dict(os.environ))
        # Kept, because a dropped Popen would reap its child behind our back.
        self._running: dict[int, tuple[subprocess.Popen[bytes], Callable[[int], None] | None]] = {}

    def __contains__(self, pid: int | None) -> bool:
        return pid in self._running

    def start(
        self,
        *command: str,
        log: str | None = None,
        enter: Callable[[], None] | None = None,
        on_end: Callable[[int], None] | None = None,
        streams: Sequence[int] = (),
    ) -> int:
        with (INSIDE / f"log/{log or command[0]}.out").open("ab") as output:
            stdin, stdout, stderr = streams or (subprocess.DEVNULL, output.fileno(), output.fileno())
            child = subprocess.Popen(
                command, env=self._environment, stdin=stdin, stdout=stdout, stderr=stderr, preexec_fn=enter
            )
        self._running[child.pid] = child, on_end
        return child.pid

    def send(self, pid: int | None, number: int) -> None:
        if pid in self._running:
            os.kill(pid, number)

    async def stop(self, pid: int | None, how: int = signal.SIGTERM) -> None:
        self.send(pid, how)
        while pid in self:
            await asyncio.sleep(0.01)

    async def wait_until(self, is_up: Callable[[], bool], pid: int, program: str) -> None:
        while not is_up():
            if pid not in self:
                raise SlurmRecoverError(f"The sandbox's {program} did not start:\n{self.last_words(program)}")
            await asyncio.sleep(0.01)

    def last_words(self, program: str) -> str:
        return "\n".join((INSIDE / f"log/{program}.out").read_text(errors="replace").strip().splitlines()[-4:])

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid in self:
                    child, on_end = self._running.pop(pid)
                    child.returncode = status
                    if on_end:
                        on_end(status)

    def has_orphans(self) -> bool:
        """A cheap look at who has been left to us. Slurm's step daemons are, as a matter of course."""
        try:
            adopted = set(map(int, Path("/proc/1/task/1/children").read_text().split())) - set(self._running)
            return any(Path(f"/proc/{pid}/comm").read_bytes() != b"slurmstepd\n" for pid in adopted)
        except OSError:
            return True


@dataclass(frozen=True)
class JobProcess:
    """A process of a job's step, as its environment describes it."""

    pid: int
    job: str
    step: str
    task: str  # the pid that Slurm started
    gpus: frozenset[int]  # that it was given
    working_gpus: frozenset[int]  # of several tasks that see the same GPUs, each takes the one of its local rank


def job_processes(node: str | None = None) -> Iterator[JobProcess]:
    """On that node, or on all."""
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            pairs = (entry / "environ").read_bytes().decode(errors="replace").split("\0")
            environment = dict(pair.partition("=")[::2] for pair in pairs)
            # Hooks have the job's variables too, but no task.
            if node in (None, environment.get("SLURMD_NODENAME")) and "SLURM_TASK_PID" in environment:
                gpus = _gpus(environment) if _does_real_work(entry) else frozenset()
                job, step = environment.get("SLURM_JOB_ID", ""), environment.get("SLURM_STEP_ID", "batch")
                yield JobProcess(
                    int(entry.name), job, step, environment["SLURM_TASK_PID"], gpus, _own(gpus, environment)
                )
        except OSError:
            continue


def _does_real_work(entry: Path) -> bool:
    words = (entry / "cmdline").read_bytes().split(b"\0")
    is_tool = any(os.path.basename(word) in _PYTHON_TOOLS for word in words[:4])
    return (entry / "comm").read_text(errors="replace").strip() not in _PLUMBING and not is_tool


def _gpus(environment: dict[str, str]) -> frozenset[int]:
    is_step = environment.get("SLURM_STEP_ID", "").isdigit()  # from 26.05 a batch script has a negative one
    listed = environment.get("SLURM_STEP_GPUS" if is_step else "SLURM_JOB_GPUS", "")
    return frozenset(int(index) for index in listed.split(",") if index.isdigit())


def _own(gpus: frozenset[int], environment: dict[str, str]) -> frozenset[int]:
    has_neighbours = "," in environment.get("SLURM_GTIDS", "") and environment.get("SLURM_STEP_ID", "").isdigit()
    rank = environment.get("LOCAL_RANK" if "TORCHELASTIC_RUN_ID" in environment else "SLURM_LOCALID", "")
    if gpus and rank.isdigit() and (has_neighbours or "TORCHELASTIC_RUN_ID" in environment):
        return frozenset([sorted(gpus)[int(rank) % len(gpus)]])
    return gpus


def leftovers(node: str) -> list[JobProcess]:
    """Processes of steps whose tasks on this node have all ended. A real cluster's cgroups kill them."""
    found = list(job_processes(node))
    alive = {(each.job, each.step) for each in found if Path("/proc", each.task).exists()}
    return [each for each in found if (each.job, each.step) not in alive]


def holding(file: Path) -> set[int]:
    """Every node has its files at the same paths, so the name that /proc shows would not tell them apart."""
    found = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for link in (entry / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if link.readlink().name == file.name and link.samefile(file):
                        found.add(int(entry.name))
    return found


def on_host(hostname_namespace: int) -> list[int]:
    """Parents first. Commands that were entered from outside are left out: they are the observer's."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.path.samestat((entry / "ns/uts").stat(), os.fstat(hostname_namespace)):
                line = _ancestry(int(entry.name))
                found += [line] if line[-1] == 1 else []
    return [line[0] for line in sorted(found, key=len)]


def _ancestry(pid: int) -> list[int]:
    parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return [pid, *(_ancestry(parent) if parent else [])]


def kill_at_once(pids: list[int]) -> bool:
    """All are stopped first, so that none acts on another's death. Returns whether there were any."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        send(pids, number)
    return bool(pids)


def kill(processes: Iterable[JobProcess], number: int = signal.SIGKILL) -> None:
    send([process.pid for process in processes], number)


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
