"""Reads from DataLoader workers under a Checkpointer. Once told to stop, it reads on, saves and acknowledges."""

import os
import signal
import sys
import time

import torch
from torch.utils.data import DataLoader

import slurmrecover

os.dup2(1, 2)  # srun keeps no order between the two streams
signalled = []
if by_signal := sys.argv[1] == "signal":
    signal.signal(signal.SIGUSR1, lambda *_: signalled.append(True))  # before the workers, which inherit it
told_to_stop = (lambda: signalled) if by_signal else slurmrecover.stop_notice
state = {"seen": torch.zeros(1)}

with slurmrecover.Checkpointer("ckpt", state) as ckpt:
    if ckpt.restore() is not None:
        print(f"restored {state['seen'].item():.0f} batches")
        raise SystemExit
    batches = iter(DataLoader(range(1000), num_workers=2, multiprocessing_context="fork"))
    for step in range(20):  # far more than the workers fetch ahead
        next(batches)
        state["seen"] += 1
        if step == 2:
            ckpt.snapshot(step)
            assert not told_to_stop()
            print("waiting")
            while not told_to_stop():
                time.sleep(0.01)
    ckpt.save(step)
    ckpt.wait()
    slurmrecover.acknowledge()
    time.sleep(1000)
