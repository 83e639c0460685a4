"""One task of a job in the soak. Its result is right only if every step counted once, in order, on a sound GPU."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
from jobs import SNAPSHOT_EVERY, next_value

import slurmrecover

STEP_SECONDS, SECONDS_TO_LEAVE, NCCL_TIMEOUT = 0.25, 60, 600
STARTING_STEPS = 3  # in which a hang cannot be told from a compilation, and has a timeout of 30 minutes
how, job, steps, began = sys.argv[1], sys.argv[2], int(sys.argv[3]), time.time()
rank = int(os.environ.get("RANK", os.environ["SLURM_PROCID"]))
name = f"{job}.{os.environ.get('SLURM_ARRAY_TASK_ID', 0)}"
print(
    time.strftime("%T"),
    "rank",
    rank,
    "on",
    os.environ["SLURMD_NODENAME"],
    "GPU",
    os.environ["SLURM_STEP_GPUS"],
    flush=True,
)
state = {"value": np.zeros(4096, np.int64)}


def note(path, text):
    with open(path, "a") as file:
        file.write(f"{text}\n")


def work(step, add_up=lambda value: value):
    time.sleep(STEP_SECONDS)
    state["value"][:] = next_value(add_up(state["value"]), step, rank)
    if rank == 0:
        note(f"steps/{name}", f"{time.time():.2f} {step}")
    if has_been("hung", SECONDS_TO_LEAVE) and not job.startswith("no-requeue"):
        note("findings", f"{job} was left on a hung GPU of {os.environ['SLURMD_NODENAME']}")


def has_been(what, seconds=0):
    """Of its GPU, since this task began."""
    flags = [Path(f"/run/{what}-gpu{gpu}") for gpu in os.environ["SLURM_STEP_GPUS"].split(",")]
    return any(flag.exists() and began < flag.stat().st_mtime <= time.time() - seconds for flag in flags)


def is_told_to(what):
    try:
        os.unlink(f"orders/{what}-{job}.{rank}")
    except FileNotFoundError:
        return False
    return True


def with_a_checkpointer(**how_to_work):
    options = {"snapshot_every": SNAPSHOT_EVERY, "on_hang": "restart", "stragglers": False}
    with slurmrecover.Checkpointer(f"ckpt/{name}", state, **options) as ckpt:
        for done, step in enumerate(ckpt.steps(steps)):
            work(step, **how_to_work)
            state["value"] += has_been("poisoned")
            if is_told_to("crash"):
                raise RuntimeError("NCCL error: remote process exited or there was a network error")
            if done >= STARTING_STEPS and is_told_to("hang"):
                time.sleep(NCCL_TIMEOUT)
    if has_been("poisoned"):  # its next CUDA call would fail
        time.sleep(NCCL_TIMEOUT)


def under_gloo():
    import torch
    import torch.distributed as dist

    def add_up(value):
        try:
            dist.all_reduce(total := torch.tensor(value))
        except RuntimeError:  # NCCL does not notice that a peer has gone
            time.sleep(NCCL_TIMEOUT)
            raise
        return total.numpy()

    dist.init_process_group("gloo", rank=rank, world_size=int(os.environ["SLURM_STEP_NUM_TASKS"]))
    with_a_checkpointer(add_up=add_up)


def by_itself():
    path, signals = Path(f"ckpt/{name}"), []
    signal.signal(signal.SIGUSR1, lambda *_: signals.append(1))
    first, state["value"][:] = map(int, path.read_text().split()) if path.exists() else (0, 0)
    for step in range(first, steps):
        work(step)
        is_told = signals or (how == "notice" and slurmrecover.stop_notice())
        if is_told or step % 20 == 0:
            (draft := Path(f"{path}.{os.getpid()}")).write_text(f"{step + 1} {state['value'][0]}")
            draft.replace(path)
        if is_told:
            slurmrecover.acknowledge()
            time.sleep(1000)


{"checkpointer": with_a_checkpointer, "gloo": under_gloo}.get(how, by_itself)()
note("results", f"{name}.{rank} {state['value'].min()} {state['value'].max()}")
