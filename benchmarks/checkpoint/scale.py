"""Time and memory as the state grows from one copy of the model to five."""

import re
import shutil
import statistics
from pathlib import Path

from kills import children
from methods import Ours
from speed import measure
from states import cut_up, tensors_of, trained_model, with_adam

_ROUNDS = 3


def run(folder: Path) -> None:
    model = trained_model()
    print("| GB | Stall, s/GB | Durable, s/GB | Load, s/GB | First snapshot, s/GB | Memory beyond the state |")
    print("|---|---|---|---|---|---|")
    for copies in (1, 2, 3, 5):
        _row(with_adam(cut_up(model, 1, copies)), folder / "ckpt")
        shutil.rmtree(folder / "ckpt")


def _row(state: dict, folder: Path) -> None:
    size = sum(tensor.nbytes for tensor in tensors_of(state).values())
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, others = status_bytes("self", "VmRSS"), children()
    method = Ours(state, folder)
    first, *rounds = (measure(method) for _ in range(1 + _ROUNDS))
    peak = status_bytes("self", "VmHWM") - before + sum(status_bytes(keeper, "VmHWM") for keeper in children() - others)
    method.close()
    times = [*map(statistics.median, zip(*rounds, strict=True)), first[0]]
    cells = " | ".join(f"{seconds / size * 1e9:.3f}" for seconds in times)
    print(f"| {size / 1e9:.2f} | {cells} | {peak / size:.2f} times the state |", flush=True)


def status_bytes(process: object, field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) << 10
