"""Two-rank DDP with 101 MB of state, which notes the time of each step. Usage: train.py none|ours|ours:N|N

With `ours:N`, a Checkpointer snapshots every N steps. With N, `dcp.async_save` does, tuned as in benchmarks/checkpoint.
"""

import datetime
import os
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=5)  # as soon as slurmrecover declares a hang
how, rank = sys.argv[1], int(os.environ.get("RANK", os.environ["SLURM_PROCID"]))


def note(text):
    if rank == 0:
        with open("steps", "a") as log:
            log.write(f"{time.time()} {text}\n")


torch.set_num_threads(1)
dist.init_process_group("gloo", rank=rank, world_size=2)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2048, 2048), nn.Tanh(), nn.Linear(2048, 2048))
optim = torch.optim.AdamW(model.parameters())
dist.barrier()
group = dist.new_group(timeout=COLLECTIVE_TIMEOUT) if how.isdigit() else None
parallel = nn.parallel.DistributedDataParallel(model, process_group=group)
gpu = os.environ["SLURM_STEP_GPUS"].split(",")[0]
Path(f"place-{rank}").write_text(f"{os.environ['SLURMD_NODENAME']} {gpu}")
born = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
note(f"ready {time.clock_gettime(time.CLOCK_BOOTTIME) - born}")


def train(step):
    inputs = torch.randn(64, 2048, generator=torch.Generator().manual_seed(2 * step + rank))
    optim.zero_grad()
    (parallel(inputs) - inputs).square().mean().backward()
    optim.step()
    note(f"step {step}")


def with_slurmrecover(**options):
    from slurmrecover import Checkpointer

    with Checkpointer("ckpt", {"model": model, "optim": optim}, **options) as ckpt:
        for step in ckpt.steps(10**9):
            train(step)


def with_dcp(every):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state():
        return dict(zip(("model", "optim"), get_state_dict(model, optim), strict=True))

    def whole():
        return sorted(int(each.parent.name) for each in Path("dcp").glob("*/.metadata"))

    first, pending, savers = 0, None, dist.new_group(timeout=COLLECTIVE_TIMEOUT)
    for last in whole()[-1:]:
        dcp.load(saved := state(), checkpoint_id=f"dcp/{last}")
        set_state_dict(model, optim, model_state_dict=saved["model"], optim_state_dict=saved["optim"])
        first = last + 1
    stager = DefaultStager(StagingOptions(False, False, False, False))
    tuned = {
        "process_group": savers,
        "async_stager": stager,
        "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
    }
    for step in range(first, 10**9):
        train(step)
        if (step + 1) % every == 0:
            if pending:
                pending.result()
            for old in whole()[:-2] if rank == 0 else ():
                shutil.rmtree(f"dcp/{old}")
            pending = dcp.async_save(state(), storage_writer=dcp.FileSystemWriter(f"dcp/{step}"), **tuned)


if how == "ours":
    with_slurmrecover()
elif how.startswith("ours:"):
    with_slurmrecover(snapshot_every=int(how.removeprefix("ours:")))
elif how.isdigit():
    with_dcp(int(how))
else:
    for step in range(10**9):
        train(step)
