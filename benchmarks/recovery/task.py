"""The benchmark's task: takes snapshots of a little state for ever, so that each recovery has some to flush."""

import os
import time

import numpy as np

from slurmrecover import Checkpointer

state = {"weights": np.zeros(1 << 20, np.float32)}
with Checkpointer(f"ckpt-{os.environ['SLURM_PROCID']}", state, independent=True, snapshot_every=1) as ckpt:
    for _ in ckpt.steps(10**9):
        state["weights"][0] += 1
        time.sleep(0.5)
