"""Stall, time to durable and load, with all methods interleaved."""

import gc
import os
import random
import shutil
import statistics
import sys
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch.distributed as dist
from methods import METHODS, Method
from states import cut_up, tensors_of, trained_model, with_adam

_PIECES = 15


def run(folder: Path, rounds: int, only: list[str]) -> None:
    warnings.simplefilter("ignore")
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # for async_save's process
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = trained_model()
    for many in (False, True):
        state = with_adam(cut_up(model, _PIECES) if many else model)
        tensors = tensors_of(state).values()
        print(f"\n{sum(each.nbytes for each in tensors) / 1e6:.0f} MB in {len(tensors)} tensors, {rounds} rounds")
        methods = {
            name: make(state, folder / f"{many}-{number}")
            for number, (name, make) in enumerate(METHODS.items())
            if name in only or not (only or (many and getattr(make, "compression", None)))
        }
        medians = _interleave(methods, rounds)
        if not only:
            _print_ratios(medians)
    dist.destroy_process_group()


def _interleave(methods: dict[str, Method], rounds: int) -> dict[str, list[float]]:
    times, order = defaultdict(list), random.Random(0)
    for round_number in range(-1, rounds):  # one to warm up
        for name in order.sample(list(methods), len(methods)):
            measured = measure(methods[name])
            print(f"round {round_number}, {name}: {' '.join(f'{each:.3f}' for each in measured)}", file=sys.stderr)
            if round_number >= 0:
                times[name].append(measured)
    print("| Method | Stall | Durable | Load | MB |\n|---|---|---|---|---|")
    for name, method in methods.items():
        cells = [
            f"{statistics.median(each):.3f} ({min(each):.3f}-{max(each):.3f})"
            for each in zip(*times[name], strict=True)
        ]
        newest = max(method.folder.glob("*/step-*"), default=method.folder)
        print(f"| {name} | {' | '.join(cells)} | {sum(each.stat().st_size for each in newest.iterdir()) / 1e6:.0f} |")
        method.close()
        shutil.rmtree(method.folder)
    return {name: [statistics.median(each) for each in zip(*times[name], strict=True)] for name in methods}


def measure(method: Method) -> tuple[float, float, float]:
    method.clear()
    quieten(method.folder)
    began = time.perf_counter()
    method.save()
    stalled = time.perf_counter()
    method.finish()
    durable = time.perf_counter()
    quieten(method.folder)
    load_began = time.perf_counter()
    method.load()
    loaded = time.perf_counter()
    # The limit for writing is the raw writes alone, without the copy before them.
    written_from = stalled if isinstance(method, METHODS["limits"]) else began
    return stalled - began, durable - written_from, loaded - load_began


def quieten(folder: Path) -> None:
    """Lets deletions end, and empties the page cache of these files."""
    gc.collect()
    time.sleep(0.1)
    while any(folder.parent.glob("*/.old-*")):
        time.sleep(0.05)
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    time.sleep(0.3)


def _print_ratios(medians: dict[str, list[float]]) -> None:
    ours, limits, default = medians["slurmrecover"], medians["limits"], medians["async_save"]
    tuned, best = (
        [min(each) for each in zip(*(times for name, times in medians.items() if words in name), strict=True)]
        for words in ("tuned", "async_save")
    )
    print(
        f"Stall: {ours[0] / limits[0]:.2f}x a bare copy, {default[0] / ours[0]:.1f}x better than async_save, ", end=""
    )
    print(f"{tuned[0] / ours[0]:.1f}x better than tuned")
    print(f"Durable: {ours[1] / limits[1]:.2f}x raw writes, {best[1] / ours[1]:.1f}x better than the best async_save")
    print(f"Load: {best[2] / ours[2]:.1f}x faster than the best dcp.load")
