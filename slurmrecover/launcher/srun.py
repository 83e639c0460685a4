"""Reads the user's srun command, and writes the one that starts its ranks on the nodes that we choose."""

import asyncio
import os
import re
import shlex
import shutil
import subprocess
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.launcher.standbys import Standbys
from slurmrecover.launcher.state import State
from slurmrecover.launcher.step_process import StepProcess
from slurmrecover.slurm.programs import SHARES_MEMORY
from slurmrecover.standby import bundle
from slurmrecover.standby.process import CODE, STANDBY, changes
from slurmrecover.system import subprocesses

_LONG_NAMES = {"N": "nodes", "n": "ntasks", "m": "distribution", "w": "nodelist", "x": "exclude", "r": "relative"}
_LONG_NAMES |= {"F": "nodefile", "J": "job-name", "G": "gpus", "tasks-per-node": "ntasks-per-node"}
_CHOOSE_NODES = ("nodelist", "exclude", "relative", "nodefile")
_NOT_WRAPPED = ("multi-prog", "bcast", "pty", "het-group", "jobid")
_REPLACED = ("nodes", "ntasks", "distribution", "ntasks-per-gpu")
_WITH_OPTIONAL_VALUE = "IKk"
_NEEDS_A_VALUE = re.compile(r"option (?:'--([\w-]+)' )?requires an argument")
# Slurm counts the last step's resources as taken until its every node has answered, which a dead one does not.
_FOR_A_RESTART = ("--overlap", "--open-mode=append")
_MEMORY_FOR_EACH = ("--mem-per-cpu=", "--mem-per-gpu=")
_EXCLUSIVE = re.compile(r"--exclu(s|si|siv|sive)(=.*)?")
_NO_KILL_ON_BAD_EXIT = re.compile(r"(-K|--ki[\w-]*=)0")
# Of the user's options, the standbys' step has all but these.
_OF_THE_LAUNCH: tuple[str, ...] = (
    *"oeilutIKkWvQ",
    "output",
    "error",
    "input",
    "label",
    "unbuffered",
    "time",
    "immediate",
    "signal",
)
_OF_THE_LAUNCH += ("job-name", "task-prolog", "task-epilog", "gpus")
_FOR_STANDBYS = (
    *("--job-name=slurmrecover-standby", "--overlap", "--mpi=none", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
    *("--input=all", "--output=all", "--error=all", "--prolog=none", "--epilog=none", "--quiet"),
)
# Otherwise srun ends the whole step, with the warm ranks in it, when its connection to any dead node breaks.
_OUTLASTS_DEAD_NODES = {"SLURM_PTY_PORT": "0"}
_PYTHON = re.compile(r"python[0-9.]*|torchrun|.*\.py")
_TRIAL_SECONDS = 30.0
_TASKS_A_GPU = ("SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES")
_FIRST_PORT, _PORTS = 20000, 10000
_FIRST_JAX_PORT, _JAX_PORTS = 30000, 2000  # apart from those, since a program may use both libraries
_FIXED_RENDEZVOUS = re.compile(
    r"--(rdzv[-_]endpoint|master[-_]addr|main[-_]process[-_]ip)\b(?![= ][\"']?\$\{?MASTER_ADDR\b)"
)


@dataclass(frozen=True)
class Step:
    """The user's srun command, without the options that we set ourselves."""

    srun: str
    options: tuple[str, ...]
    program: tuple[str, ...]
    tasks: tuple[int, ...]  # on each of its nodes
    distribution: str
    standby_options: tuple[str, ...] = ()
    gpus: str = ""  # for all of its nodes

    @property
    def why_imports_are_unknown(self) -> str:
        """For as long as they are. Empty if it does not look like Python at all."""
        if _PYTHON.fullmatch(name := os.path.basename(self.program[0])):
            return "no rank has reported what it imports"
        words = map(os.path.basename, " ".join(self.program).split())
        return (
            f"a standby cannot be used for Python that is started by {name}"
            if any(map(_PYTHON.fullmatch, words))
            else ""
        )

    @property
    def fixes_its_rendezvous(self) -> bool:
        return any(map(_FIXED_RENDEZVOUS.search, self.program))

    def outlasts_bad_exits(self, job: Mapping[str, str]) -> bool:
        return job.get("SLURM_KILL_BAD_EXIT") == "0" or any(map(_NO_KILL_ON_BAD_EXIT.fullmatch, self.options))

    def host_file(self, nodes: Sequence[str]) -> str:
        return "".join(f"{node}\n" * count for node, count in zip(nodes, self.tasks, strict=True))

    def command(self, variables: Mapping[str, str], is_restart: bool, has_standby: bool = False) -> list[str]:
        """A shell gives each task what srun cannot, also under --export=NONE, and is then replaced by the program."""
        most, fuller = self.tasks[0], self.tasks.count(self.tasks[0])
        place = f"SLURM_PROCID < {most * fuller} ? SLURM_PROCID / {most} : (SLURM_PROCID - {fuller}) / {self.tasks[-1]}"
        script = (
            f"export {' '.join(f'{name}={shlex.quote(value)}' for name, value in variables.items())} "
            f"RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE={sum(self.tasks)} NODE_RANK=$(({place})); "
            f"export LOCAL_WORLD_SIZE=$((NODE_RANK < {fuller} ? {most} : {self.tasks[-1]})) "
            "PET_NODE_RANK=$NODE_RANK; unset SLURM_HOSTFILE; "
        )
        if has_standby:  # only rank 0 needs the hook while no standby waits
            script += (
                f'if [ "${STANDBY}" ] || [ $RANK = 0 ]; then {bundle.START_IF_PYTHON}; fi; unset {CODE} {STANDBY}; '
            )
        ours = [f"--job-name={os.path.basename(self.program[0])}", *(_FOR_A_RESTART if is_restart else ())]
        return self._command([*ours, *self.options], is_restart, script)

    def beside(self, nodes: int, tasks: int) -> "Step":
        """Another step, whose tasks get what those of this one do."""
        gpus = [f"--gpus={_scaled(self.gpus, nodes, len(self.tasks))}"] if self.gpus else []
        options = (*self.standby_options, *gpus, *_FOR_STANDBYS)
        return replace(self, options=options, program=(), tasks=(tasks,) * nodes)

    def plain_command(self) -> list[str]:
        return self._command(self.options, True, "unset SLURM_HOSTFILE; ")

    def _command(self, options: Sequence[str], overlaps: bool, script: str) -> list[str]:
        # The host file gives the nodes. Slurm 24.11 refuses --nodes beside it.
        layout = [f"--ntasks={sum(self.tasks)}", f"--distribution={self.distribution}"]
        # For a step, --exclusive means --exact, and forbids --overlap.
        options = ["--exact" if overlaps and _EXCLUSIVE.fullmatch(each) else each for each in options]
        if overlaps and not any(each.startswith("--mem=") for each in options):
            options = [SHARES_MEMORY, *(each for each in options if not each.startswith(_MEMORY_FOR_EACH))]
        return [self.srun, *options, *layout, "/bin/sh", "-c", f'{script}exec "$@"', "sh", *self.program]

    def environment(self, job: Mapping[str, str], allocated: int, host_file: Path) -> dict[str, str]:
        environment = {name: value for name, value in job.items() if name not in _TASKS_A_GPU}
        environment["SLURM_HOSTFILE"] = str(host_file)
        if "SLURM_GPUS" in job:  # sbatch --gpus counts the spares' too
            environment["SLURM_GPUS"] = _scaled(job["SLURM_GPUS"], len(self.tasks), allocated)
        return environment


def _scaled(gpus: str, nodes: int, of_nodes: int) -> str:
    return re.sub(r"(^|(?<=:))[0-9]+$", lambda count: str(int(count[0]) * nodes // of_nodes), gpus)


class SrunStarter:
    """Starts each launch as a step of its own."""

    def __init__(self, job: int, step: Step, allocated: int, folder: Path, has_standby: bool) -> None:
        self.standbys = Standbys(self._beside, step.why_imports_are_unknown) if has_standby else None
        self._allocated = allocated
        self._job, self._step, self._host_file = job, step, folder / "hosts"
        self._first_port = zlib.crc32(f"{job}-{os.environ.get('SLURM_RESTART_COUNT')}".encode())
        self._environment = step.environment(os.environ, allocated, self._host_file)

    async def start(self, state: State) -> StepProcess:
        step, launch, address = self._step, state.command.launch, state.agents[state.layout[0]].host
        variables = {
            "SLURMRECOVER_LAUNCH": str(launch),
            "SLURMRECOVER_RESTART_COUNT": str(state.launches - 1),
            "SLURMRECOVER_RETRIES": str(state.retries),
            **({"SLURMRECOVER_INTERRUPTION": msgspec.json.encode(state.hit).decode()} if state.hit else {}),
            **rendezvous(address, self._first_port + launch, os.environ),
            **({"SLURM_NTASKS_PER_NODE": str(step.tasks[0])} if len(set(step.tasks)) == 1 else {}),  # for Lightning
            "PET_NNODES": str(len(state.layout)),
        }
        self._host_file.write_text(step.host_file(state.layout))
        command = step.command(variables, state.launches > 1, bool(self.standbys))
        process = await StepProcess.start(
            command, self._environment | (self.standbys.take(state) if self.standbys else {})
        )
        if self.standbys:
            self.standbys.on_lost_tasks = process.mark_lost
        return process

    def _beside(self, nodes: Sequence[str], tasks: int) -> list[str]:
        """The front of a command that runs so many tasks on each of these nodes, beside the launch."""
        step = self._step.beside(len(nodes), tasks)
        host_file = self._host_file.with_name(f"hosts-{zlib.crc32(step.host_file(nodes).encode()):x}")
        if not host_file.exists():
            host_file.write_text(step.host_file(nodes))
        environment = step.environment(os.environ, self._allocated, host_file) | _OUTLASTS_DEAD_NODES
        changed = changes(dict(os.environ), environment)
        unset = [f"-u{name}" for name, value in changed.items() if value is None]
        return ["env", *unset, *(f"{name}={value}" for name, value in changed.items() if value), *step.plain_command()]

    async def can_start(self) -> bool | None:
        """A controller that has forgotten a step refuses. srun's status does not tell that from the program's."""
        command = replace(self._step, program=("true",)).command({}, is_restart=True)
        try:
            return (await subprocesses.run(command, _TRIAL_SECONDS, self._environment)).status == 0
        except (OSError, asyncio.TimeoutError):
            return None


def rendezvous(host: str, turn: int, job: Mapping[str, str]) -> dict[str, str]:
    """Where rank 0 is. Each turn has new ports, since a process that is stuck in the driver keeps the old ones."""
    port = job.get("MASTER_PORT") or str(_FIRST_PORT + turn % _PORTS)
    jax_port = job.get("JAX_COORDINATOR_PORT") or _FIRST_JAX_PORT + turn % _JAX_PORTS
    return {
        **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), host),  # also for Accelerate and DeepSpeed
        **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), port),
        "PET_RDZV_ENDPOINT": f"{host}:{port}",
        # By itself JAX dials the first name in the step's node list, which is sorted.
        "JAX_COORDINATOR_ADDRESS": f"{host}:{jax_port}",
    }


def read_step(words: Sequence[str], allocated: int, spares: int, job: Mapping[str, str]) -> Step:
    if os.path.basename(words[0]) != "srun":
        raise SlurmRecoverError(f"The command begins with {words[0]}; write: slurmrecover run -- srun PROGRAM ...")
    if not (srun := shutil.which(words[0])):
        raise SlurmRecoverError(f"{words[0]} is not found; put Slurm's commands on PATH.")
    if "SLURM_HET_SIZE" in job or ":" in words:
        raise SlurmRecoverError(
            "A heterogeneous job or step cannot restart in place; run srun alone, and use --requeue."
        )
    rest = list(words[1:])
    options = list(_take_options(rest, partial(_name_with_value, srun)))
    given = {name: value for name, value, _ in options}
    if not rest:
        raise SlurmRecoverError("srun has no program to run; name one after its options.")
    if name := next((name for name in _CHOOSE_NODES if name in given), None):
        raise SlurmRecoverError(f"slurmrecover run chooses the nodes itself; give --{name} to sbatch, not to srun.")
    if name := next((name for name in _NOT_WRAPPED if name in given), None):
        raise SlurmRecoverError(f"A step with --{name} cannot restart in place; leave that out, or run srun alone.")
    across, colon, within = given.get("distribution", job.get("SLURM_DISTRIBUTION", "block")).partition(":")
    if across.partition(",")[0] not in ("block", "*"):
        raise SlurmRecoverError(f"Ranks are laid out in blocks, so leave out --distribution={across}.")
    if "/" not in rest[0] and not shutil.which(rest[0]) and os.path.exists(rest[0]):
        rest[0] = f"./{rest[0]}"  # where srun would find it
    kept = tuple(word for name, _, spelt in options if name not in _REPLACED for word in spelt)
    added: tuple[str, ...] = ()
    if "container-image" in given and "container-name" not in given:  # or Pyxis imports it again at each restart
        added += (f"--container-name=slurmrecover-{job.get('SLURM_JOB_ID')}-{zlib.crc32(os.fsencode(str(kept))):x}",)
    if a_gpu := _count(given, "ntasks-per-gpu") or _count(job, _TASKS_A_GPU[0]):
        # srun would count the tasks by the GPUs of all nodes, the spares' too.
        if total := _gpu_count(given.get("gpus", "")):
            given = {"ntasks": str(a_gpu * total)} | given
        else:
            given = {"ntasks-per-node": str(a_gpu * _gpus_a_node(srun, given, allocated, job))} | given
        added += () if "gpu-bind" in given else (f"--gpu-bind=single:{a_gpu}",)
    shared = tuple(word for name, _, spelt in options if name not in _REPLACED + _OF_THE_LAUNCH for word in spelt)
    tasks, distribution = _lay_out(given, allocated, spares, job), f"arbitrary{colon}{within}"
    return Step(srun, kept + added, tuple(rest), tasks, distribution, shared + added, given.get("gpus", ""))


def _gpus_a_node(srun: str, given: Mapping[str, str], allocated: int, job: Mapping[str, str]) -> int:
    """Those that were asked for. An exclusive job has more, and only Slurm's record has its --gres."""
    asked = (given.get("gpus-per-node", ""), given.get("gres", ""), job.get("SLURM_GPUS_PER_NODE", ""))
    if count := next(filter(None, map(_gpu_count, asked)), 0) or _gpu_count(job.get("SLURM_GPUS", "")) // allocated:
        return count
    if number := job.get("SLURM_JOB_ID"):
        squeue = [str(Path(srun).with_name("squeue")), "--noheader", f"--jobs={number}", "--Format=tres-per-node:0"]
        count = _gpu_count(os.fsdecode(_ask(squeue).stdout).strip())
    return count or _count(job, "SLURM_GPUS_ON_NODE")


def _gpu_count(asked: str) -> int:
    """From 2, h100:2, gpu:2 or gres/gpu:h100:2."""
    found = re.search(r"(?:gpu[:=](?:[^:,=]+[:=])?|^(?:[^:,]+:)?)([0-9]+)(?:$|,)", asked)
    return int(found[1]) if found else 0


def _lay_out(given: Mapping[str, str], allocated: int, spares: int, job: Mapping[str, str]) -> tuple[int, ...]:
    nodes = _count(given, "nodes") or allocated - spares
    if nodes < 1 or nodes + spares > allocated:
        raise SlurmRecoverError(
            f"The step and its spares need {max(nodes, 1) + spares} nodes, but the job has {allocated}; "
            "count the spares in the job's --nodes, and not in srun's."
        )
    a_node = _count(given, "ntasks-per-node") or _count(job, "SLURM_NTASKS_PER_NODE")
    if not (total := _count(given, "ntasks")):
        whole = _count(job, "SLURM_NTASKS") or allocated
        if not a_node and whole % allocated and nodes < allocated:
            raise SlurmRecoverError(f"{whole} tasks do not divide among {allocated} nodes; use --ntasks-per-node.")
        total = a_node * nodes if a_node else whole * nodes // allocated
    nodes = min(nodes, total)
    return tuple(total // nodes + (place < total % nodes) for place in range(nodes))


def _count(settings: Mapping[str, str], name: str) -> int:
    if name in settings and not re.fullmatch(r"(0*[1-9][0-9]{0,6})(-\1)?", settings[name]):
        raise SlurmRecoverError(f"{name}={settings[name]!r} is not a positive number; give one number.")
    return int(settings.get(name, "0").partition("-")[0])


def _name_with_value(srun: str, option: str) -> str | None:
    """Its full name, if it needs a value. srun itself is asked, since its help leaves many out."""
    found = _NEEDS_A_VALUE.search(os.fsdecode(_ask([srun, option]).stderr))
    return found and (found[1] or option[1:])


def _ask(command: list[str]) -> subprocess.CompletedProcess[bytes]:
    how: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": _TRIAL_SECONDS}
    try:
        return subprocess.run(command, env=os.environ | {"LC_ALL": "C"}, **how)
    except (OSError, subprocess.TimeoutExpired):
        raise SlurmRecoverError(f"{shlex.join(command)} does not answer; check that Slurm works here.") from None


def _take_options(words: list[str], with_value: Callable[[str], str | None]) -> Iterator[tuple[str, str, list[str]]]:
    """Takes them off the front. Each has its long name if we know it, its value, and words that mean the same."""
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            if (full_name := with_value(f"--{name}")) and not equals and words:
                equals, value = "=", words.pop(0)
            name = full_name or name
            yield _LONG_NAMES.get(name, name.replace("_", "-")), value, [f"--{name}{equals}{value}"]
            continue
        letter, value = word[1:2], word[2:]
        if with_value(f"-{letter}"):
            value = value or (words.pop(0) if words else "")
            yield _LONG_NAMES.get(letter, letter), value, [f"-{letter}", value]
        elif value and letter not in _WITH_OPTIONAL_VALUE:
            words.insert(0, f"-{value}")
            yield letter, "", [f"-{letter}"]
        else:
            yield letter, value, [word]
