"""DDP that snapshots each step and saves each fifth. It waits before step N while a file `pause-N` exists."""

import hashlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn

from slurmrecover import Checkpointer

os.environ.setdefault("RANK", os.environ["SLURM_PROCID"])
os.environ.setdefault("WORLD_SIZE", os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo")
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 1))
parallel = nn.parallel.DistributedDataParallel(model)
optim = torch.optim.AdamW(model.parameters())


def report(step):
    weights = hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values())).hexdigest()
    if dist.get_rank() == 0:
        os.write(1, f"run {os.environ.get('SLURM_RESTART_COUNT', 0)} begins step {step} with {weights}\n".encode())


with Checkpointer("ckpt", {"model": model, "optim": optim}) as ckpt:
    last = ckpt.restore()
    for step in range(0 if last is None else last + 1, 13):
        if os.path.exists(f"pause-{step}"):
            time.sleep(0.3)  # a snapshot from the instant before a fault is not trusted
        dist.barrier()
        report(step)
        while os.path.exists(f"pause-{step}"):
            time.sleep(0.05)
        optim.zero_grad()
        parallel(torch.randn(16, 8)).square().mean().backward()
        optim.step()
        if step % 5 == 4:
            ckpt.save(step)
            ckpt.wait()
        else:
            ckpt.snapshot(step)
dist.destroy_process_group()
