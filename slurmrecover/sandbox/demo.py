"""Trains twice in a sandbox, breaks a GPU under one of the runs, and compares their weights."""

import contextlib
import importlib.util
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.protocol import daemon as wire
from slurmrecover.sandbox import dashboard
from slurmrecover.sandbox.cluster import Sandbox
from slurmrecover.sandbox.plan import Plan
from slurmrecover.sandbox.simulated.faults import FAULTS
from slurmrecover.system.resources import bundled

_STEPS, _FAULT_AFTER = 120, 40
_GENERATED_DAYS, _GENERATED_SAMPLES = 90, 96
_PATIENCE = 120.0
_COLOURS = {"job": "cyan", "GPU": "bold red", "daemon": "green"}


def run_demo(with_torch: bool, port: int | None = None, generated: int = 0) -> None:
    """With a port, it serves the dashboard there until it is interrupted."""
    if with_torch and not importlib.util.find_spec("torch"):
        raise SlurmRecoverError(f"--torch needs PyTorch; install it with: {sys.executable} -m pip install torch")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the sandbox is stopped
    folder = Path(tempfile.mkdtemp(prefix="slurmrecover-demo-"))
    demo = _Demo(Sandbox(folder / "sandbox"), folder, with_torch)
    demo.heading("Starting a private Slurm cluster: 3 nodes with 4 simulated GPUs each")
    try:
        if port is None:
            with demo.sandbox.running(Plan(nodes=3)):
                demo.run()
        else:
            demo.run_with_dashboard(port, generated)
    except SlurmRecoverError as error:
        raise SlurmRecoverError(f"{error}\nThe demo's files are in {folder}.") from None
    shutil.rmtree(folder)


class _Demo:
    """Runs the demo's jobs in a sandbox, and prints their output and the daemon's events as they come."""

    def __init__(self, sandbox: Sandbox, folder: Path, with_torch: bool) -> None:
        self.sandbox = sandbox
        self._folder = folder
        self._script = bundled("examples/train_ddp.py" if with_torch else "examples/train_numpy.py")
        self._nodes = 2 if with_torch else 1
        self._console = Console(highlight=False, markup=False)
        self._began = time.time()
        self._lines_shown = 0
        self._last_event = 0

    def heading(self, text: str) -> None:
        self._console.print(f"\n{text}", style="bold")

    def run(self) -> None:
        self.heading(f"Training with {self._script.name}, submitted with sbatch --requeue")
        job = self._submit("faulted")
        self._follow(lambda: f"step {_FAULT_AFTER} " in self._output("faulted"))

        # Our job is the first, so it holds the first GPU of the first node.
        faulted_at = self.sandbox.fault("n1", 0, FAULTS["contained-ecc"])
        self._show(faulted_at, "GPU", "The memory of GPU 0 on n1 fails. The training process dies at once.")
        self._follow(lambda: "resumed after" in self._output("faulted"))
        resumed_after = time.time() - faulted_at
        reference = self._submit("undisturbed")
        self._follow(lambda: self._has_ended(job) and self._has_ended(reference))

        self.heading(f"What the job's owner sees: slurmrecover explain {job}")
        self._console.print(self.sandbox.output("slurmrecover", "explain", job, node="n3"))
        self.heading("Compared with the same job, run without a fault")
        self._verify(job)
        self._console.print(
            f"The final weights are bit-identical. Training resumed {resumed_after:.1f} s after the fault, and n1 "
            "is repaired and back in service.",
            style="bold green",
        )

    def run_with_dashboard(self, port: int, generated_nodes: int) -> None:
        from slurmrecover.fleet import generated
        from slurmrecover.fleet.store.database import Database

        path = self._folder / "fleet.sqlite"
        with contextlib.closing(Database(str(path))) as database:
            generated.fill(database, generated_nodes, _GENERATED_DAYS, time.time(), samples=_GENERATED_SAMPLES)
        with dashboard.shown(path, port) as url, self.sandbox.running(Plan(nodes=3, settings=dict(dashboard.SETTINGS))):
            dashboard.start_collector(self.sandbox, path)
            self.heading(f"The dashboard is at {url}")
            self.run()
            job = ("--requeue", "--job-name=sleeper", "--gres=gpu:4", "--wrap=srun sleep infinity")
            self.sandbox.output("sbatch", *job)
            self.heading(f"The sandbox stays up until Ctrl-C. Watch it at {url}?zone=sandbox, and break it again:")
            program = Path(sys.executable).with_name("slurmrecover")
            for fault in ("--node n1 contained-ecc", "--node n2 --gpu 3 remap-failure"):
                self._console.print(f"  {program} sandbox fault {self.sandbox.folder} {fault}", soft_wrap=True)
            with contextlib.suppress(KeyboardInterrupt):
                signal.pause()

    def _submit(self, name: str) -> str:
        (self._folder / name).mkdir()
        options = ("--parsable", "--requeue", "--open-mode=append", "--output=train.log", f"--nodes={self._nodes}")
        job = (bundled("examples/train.sbatch"), self._script, f"--steps={_STEPS}")
        return self.sandbox.output("env", f"PYTHON={sys.executable}", "sbatch", *options, *job, cwd=self._folder / name)

    def _output(self, name: str) -> str:
        log = self._folder / name / "train.log"
        return log.read_text(errors="replace") if log.exists() else ""

    def _has_ended(self, job: str) -> bool:
        finished = all("weights.npz" in self._output(name) for name in ("faulted", "undisturbed"))
        return finished and not self.sandbox.output("squeue", "--noheader", f"--jobs={job}")

    def _follow(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            finished = done()
            for event in self.sandbox.ask_daemon("n1", wire.AskEvents(after=self._last_event), wire.Events).events:
                self._show(event.at, "daemon", event.text)
                self._last_event = event.id
            lines = self._output("faulted").split("\n")[:-1]
            for line in lines[self._lines_shown :]:
                if re.match(r"step |training |slurmrecover: |wrote ", line):
                    self._show(time.time(), "job", line.replace(f"{self._folder}/faulted/", ""))
            self._lines_shown = len(lines)
            if finished:
                return
            if time.monotonic() > deadline:
                raise SlurmRecoverError("The job made no progress; its output is in train.log.")
            time.sleep(0.05)

    def _show(self, moment: float, who: str, text: str) -> None:
        row = Table.grid(padding=(0, 2))
        row.add_column(justify="right", width=8)
        row.add_column(width=6)
        row.add_row(Text(f"{moment - self._began:.2f} s", "dim"), Text(who, _COLOURS[who]), Text(text))
        self._console.print(row)

    def _verify(self, job: str) -> None:
        record = self.sandbox.output("squeue", "--noheader", "--states=all", f"--jobs={job}", "-OState,RestartCnt")
        if record.split() != ["COMPLETED", "1"]:
            raise SlurmRecoverError(f"The job should have completed after one restart, but Slurm says: {record}")
        if self.sandbox.output("sinfo", "--noheader", "--list-reasons"):
            raise SlurmRecoverError("The node did not return to service.")
        faulted, undisturbed = (_weights(self._folder / name / "weights.npz") for name in ("faulted", "undisturbed"))
        if not faulted or faulted != undisturbed:
            raise SlurmRecoverError("The recovered job's weights differ from those of the run without a fault.")


def _weights(path: Path) -> dict[str, bytes]:
    with np.load(path) as arrays:
        return {name: array.tobytes() for name, array in arrays.items()}
