"""Has a slow `dcp.async_save` of its own under way, which it can finish only after its signal."""

import os
import signal
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import slurmrecover

signalled = []
signal.signal(signal.SIGUSR1, lambda *_: signalled.append(True))
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", rank=rank, world_size=2)
state = {"weights": torch.zeros(1000)}

if os.path.exists("own/.metadata"):
    dcp.load(state, checkpoint_id="own")
    print(f"rank {rank} loaded {state['weights'].sum().item():.0f} after {slurmrecover.last_interruption().codes}")
    dist.destroy_process_group()
    raise SystemExit


class SlowWriter(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        print(f"rank {rank} is writing")
        while not signalled:
            time.sleep(0.01)
        time.sleep(2)
        return super().write_data(plan, planner)


state["weights"] += 7
saving = dcp.async_save(state, storage_writer=SlowWriter("own"))
while not saving.done():
    time.sleep(0.01)
saving.result()
if rank == 0:
    slurmrecover.acknowledge()
time.sleep(1000)
