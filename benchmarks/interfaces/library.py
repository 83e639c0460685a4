"""A Checkpointer's calls. Each run has a process of its own, so that none reuses memory that another has freed."""

import mmap
import multiprocessing
import os
import pickle
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from inputs import STATES
from scale import status_bytes
from speed import quieten

from slurmrecover import Checkpointer

_CALLS = ("Construction", "First snapshot", "Later snapshot", "Persist", "Restore")


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # at its peak


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def _silence() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def apart(work: Callable, *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _silence) as pool:
        return pool.submit(work, *arguments).result()


def run(folder: Path, names: list[str], rounds: int) -> None:
    print(f"\n| State | {' | '.join(_CALLS)} | Restore's MB (peer's) |\n{'|---' * (len(_CALLS) + 2)}|")
    for name in names:
        for size in (STATES[name].small, STATES[name].large):
            turns = [_round(folder / "run", name, size) for _ in range(rounds)]
            ours, peer = ([median(each) for each in zip(*side, strict=True)] for side in zip(*turns, strict=True))
            cells = [f"{a.seconds:.3f} ({a.seconds / b.seconds:.1f}x)" for a, b in zip(ours, peer, strict=True)]
            memory = f"{ours[-1].megabytes:.0f} ({peer[-1].megabytes:.0f})"
            print(f"| {size:,} {STATES[name].unit} | {' | '.join(cells)} | {memory} |")


def _round(folder: Path, name: str, size: int) -> list[list[Cost]]:
    sides = []
    for save, load in ((_save, _restore), (_save_as_peer, _load_as_peer)):
        folder.mkdir()
        time.sleep(3 * (size == STATES[name].large))  # a VM hands freed memory back, and both are to find it so
        costs = apart(_with_state, save, folder, name, size)
        quieten(folder)
        sides.append([*costs, apart(_with_state, load, folder, name, size)])
        shutil.rmtree(folder)
    return sides


def _with_state(work: Callable, folder: Path, name: str, size: int) -> object:
    return work(folder, {"value": STATES[name].make(size)})


def _cost(work: Callable[[], object]) -> Cost:
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, began = status_bytes("self", "VmRSS"), time.perf_counter()
    kept = work()  # noqa: F841, as freeing it is no part of the call
    return Cost(time.perf_counter() - began, (status_bytes("self", "VmHWM") - before) / 1e6)


def _save(folder: Path, state: dict) -> list[Cost]:
    made = []
    costs = [_cost(lambda: made.append(Checkpointer(folder, state)) or made[0].restore())]
    with made[0] as ckpt:
        for call in (*(partial(ckpt.snapshot, step) for step in range(3)), lambda: (ckpt.save(3), ckpt.wait())):
            costs.append(_cost(call))
            ckpt.wait()
            time.sleep(0.2)  # or the next would wait until this one is 100 ms old
    del costs[2]  # the other slot's first
    return costs


def _restore(folder: Path, state: dict) -> Cost:
    with Checkpointer(folder, state) as ckpt:
        return _cost(ckpt.restore)


def _tensors(state: dict) -> list[torch.Tensor]:
    values = state["value"].values() if isinstance(state["value"], dict) else [state["value"]]
    return [each for each in values if isinstance(each, torch.Tensor)]


def _save_as_peer(folder: Path, state: dict) -> list[Cost]:
    """A bare copy and torch.save for tensors, and pickle for the rest."""
    sources, slots = _tensors(state), []
    size = sum(each.nbytes for each in sources) or len(pickle.dumps(state))

    def copy() -> None:
        if not sources:
            slots[0][:] = pickle.dumps(state)
            return
        parts = torch.frombuffer(slots[0], dtype=torch.float32).split([each.numel() for each in sources])
        for part, source in zip(parts, sources, strict=True):
            part.view(source.shape).copy_(source)

    def fault_in_and_copy() -> None:
        slots.extend(mmap.mmap(-1, size, mmap.MAP_SHARED | mmap.MAP_POPULATE) for _ in range(2))
        copy()

    def write() -> None:
        with open(folder / "file", "wb") as file:
            (torch.save if sources else pickle.dump)(state, file)
            file.flush()
            os.fsync(file.fileno())

    first, later = _cost(fault_in_and_copy), _cost(copy)
    slots.clear()
    return [later, first, later, _cost(write)]  # construction reads the state once, as a copy does


def _load_as_peer(folder: Path, state: dict) -> Cost:
    load = torch.load if _tensors(state) else pickle.load
    with open(folder / "file", "rb") as file:
        return _cost(lambda: load(file))
