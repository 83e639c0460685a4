"""The commands, each as a whole process, against another program that reads or writes as much."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from inputs import STATES
from library import Cost, apart, median
from safetensors.torch import save_file
from scan import syslog_text
from speed import quieten

from slurmrecover import Checkpointer

_OURS = [sys.executable, "-m", "slurmrecover"]
# A child's peak begins at its parent's size, so a small process starts each command.
_TIMER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=open("printed", "w"), stderr=open("errors", "w"), check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
"""


class Command(NamedTuple):
    title: str
    words: list[str]
    before: list[str] | None = None  # a command that is not timed


Cases = Iterator[tuple[Command, Command]]  # ours and its peer, in a folder that holds their input


def _ours(line: str, of: str = "") -> Command:
    name = " ".join(word for word in line.split() if word not in ("ckpt", "out", "input", "--db", "1"))
    return Command(f"`{name}`{of and ', '}{of}", [*_OURS, *line.split()])


def _python(title: str, code: str) -> Command:
    return Command(title, [sys.executable, "-c", code])


_NUMPY, _CLICK = (_python(f"`import {name}`", f"import {name}") for name in ("numpy", "click"))


def _start_up(folder: Path) -> Cases:
    yield _python("`import slurmrecover`", "import slurmrecover"), _python("Python alone", "pass")
    yield _python("Importing `Checkpointer`", "from slurmrecover import Checkpointer"), _NUMPY
    yield _ours("xid 79"), _CLICK
    for count in (2, 2000):
        rules = "".join(f"    {1000 + at}: {{action: none}}\n" for at in range(count))
        (folder / "input").write_text(f"rules:\n  xids:\n{rules}")
        peer = _python("PyYAML's C loader", "import yaml; yaml.load(open('input'), yaml.CSafeLoader)")
        yield _ours("config check input", f"{count:,} rules"), peer


def _write_step(folder: Path, name: str, size: int) -> None:
    value = STATES[name].make(size)
    with Checkpointer(folder / "ckpt", {"model": value}) as ckpt:
        ckpt.save(0)
    save_file({"model": value} if isinstance(value, torch.Tensor) else value, folder / "input")


def _export(folder: Path) -> Cases:
    load = "import os, safetensors.{0} as s; state = s.load_file('input'); {1}; os.sync()"
    to_dcp = "import torch.distributed.checkpoint as dcp; dcp.save(state, checkpoint_id='out')"
    for name, size in (("array", 10), ("array", 1000), ("tensors", 10_000)):
        apart(_write_step, folder, name, size)
        what = f"{size:,} {STATES[name].unit}"
        yield _ours("checkpoint verify ckpt", what), Command("`cksum`", ["cksum", "input"])
        peer = _python("safetensors' load and save", load.format("numpy", "s.save_file(state, 'out')"))
        yield _ours("checkpoint export ckpt out", what), peer
        yield (
            _ours("checkpoint export ckpt out --format dcp", what),
            _python("`dcp.save`", load.format("torch", to_dcp)),
        )
        shutil.rmtree(folder / "ckpt")


def _write_adapter(folder: Path, rank: int) -> None:
    import peft

    base = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(24)))
    model = peft.get_peft_model(base, peft.LoraConfig(r=rank, target_modules=r"\d+"))
    with Checkpointer(folder / "ckpt", {"model": model}) as ckpt:
        ckpt.save(0)
    save_file(peft.get_peft_model_state_dict(model), folder / "input")


def _adapter(folder: Path) -> Cases:
    code = "import os, safetensors.numpy as s; s.save_file(s.load_file('input'), 'out'); os.sync()"
    for rank in (8, 1024):
        apart(_write_adapter, folder, rank)
        yield (
            _ours("checkpoint export ckpt out --format peft", f"rank {rank}"),
            _python("safetensors' load and save", code),
        )
        shutil.rmtree(folder / "ckpt")


def _write_steps(folder: Path, count: int) -> None:
    with Checkpointer(folder / "ckpt", {"model": torch.ones(4)}, keep=count) as ckpt:
        for step in range(count):
            ckpt.save(step)


def _steps(folder: Path) -> Cases:
    for count in (2, 300):
        apart(_write_steps, folder, count)
        lines = ("list ckpt", "pin ckpt 1", "unpin ckpt 1", "rollback ckpt 1")
        listing, pin, unpin, rollback = (_ours(f"checkpoint {line}", f"{count} steps") for line in lines)
        yield from ((each, _NUMPY) for each in (listing, pin, unpin._replace(before=pin.words), rollback))
        shutil.rmtree(folder / "ckpt")


def _logs(folder: Path) -> Cases:
    for size in (1, 200):
        syslog_text.write(folder / "input", size * 10**6, fault_factor=1)
        grep = Command("`grep -E`", ["grep", "-E", "Xid|EDAC|AER|oom-killer|not responding", "input"])
        yield _ours("scan input", f"{size} MB"), grep
        yield _ours("fleet import input --db out", f"{size} MB of syslog"), grep
    for count in (100, 100_000):
        rows = (
            f"gpu{at % 997},2025-{1 + at % 12:02}-{1 + at % 28:02} {at % 23}:{at % 59:02},79\n" for at in range(count)
        )
        (folder / "input").write_text("node,start,xid\n" + "".join(rows))
        code = "db = sqlite3.connect('out'); db.execute('create table t (a, b, c)'); rows = csv.reader(open('input'))"
        code = f"import csv, sqlite3; {code}; db.executemany('insert into t values (?, ?, ?)', rows); db.commit()"
        yield _ours("fleet import input --db out", f"{count:,} rows of CSV"), _python("`csv` into `sqlite3`", code)


def _simulate(folder: Path) -> Cases:
    for options in ("--gpus 1024", "--gpus 131072", "--gpus 64 --fault-every 1h"):
        yield _ours(f"simulate {options}"), _python("A million SimPy timeouts", _TIMEOUTS)


_TIMEOUTS = "import simpy; e = simpy.Environment(); e.process(e.timeout(1) for _ in range(10**6)); e.run()"
GROUPS = {
    "start-up": _start_up,
    "export": _export,
    "adapter": _adapter,
    "steps": _steps,
    "logs": _logs,
    "simulate": _simulate,
}


def run(folder: Path, names: list[str], rounds: int) -> None:
    print("\n| Command | Seconds | MB | Peer | Its MB | Ratio of times |\n|---|---|---|---|---|---|")
    for name in names:
        for pair in GROUPS[name](folder):
            turns = [[_cost(folder, each) for each in pair] for _ in range(rounds)]
            ours, peer = map(median, zip(*turns, strict=True))
            print(f"| {pair[0].title} | {ours.seconds:.2f} | {ours.megabytes:.0f} | {pair[1].title} ", end="")
            print(f"| {peer.megabytes:.0f} | {ours.seconds / peer.seconds:.1f} |")


def _cost(folder: Path, command: Command) -> Cost:
    if command.before:
        subprocess.run(command.before, cwd=folder, capture_output=True, check=True)
    quieten(folder)
    timer = [sys.executable, "-c", _TIMER, *command.words]
    result = subprocess.run(timer, cwd=folder, env=os.environ | {"LC_ALL": "C"}, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command.title} failed: {(folder / 'errors').read_text()}")
    for made in folder.glob("out*"):
        shutil.rmtree(made) if made.is_dir() else made.unlink()
    return Cost(*map(float, result.stdout.split()))
