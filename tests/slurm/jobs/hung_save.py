"""Two-rank DDP whose signal handler only sets a flag, and whose own save never ends."""

import itertools
import os
import signal
import time

if "SLURM_RESTART_COUNT" in os.environ:
    raise SystemExit

import torch
import torch.distributed as dist

signalled = []
signal.signal(signal.SIGUSR1, lambda *_: signalled.append(True))
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))


def await_the_signal(_):
    os.write(1, f"rank {rank} is in mid-backward\n".encode())
    while not signalled:
        time.sleep(0.01)


for step in itertools.count():
    loss = model(torch.randn(4, 8)).sum()
    if step == 3:
        loss.register_hook(await_the_signal)
    loss.backward()
    dist.all_reduce(stop := torch.tensor(len(signalled)))
    if stop:
        break

os.write(1, f"rank {rank} saves step {step}\n".encode())
time.sleep(1000)
