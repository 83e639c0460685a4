"""How the living ranks of a job agree."""

import os
import sys
from collections.abc import Sequence
from typing import Protocol

from slurmrecover.errors import CheckpointError

_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Ranks(Protocol):
    rank: int
    size: int

    def minimum(self, values: Sequence[int]) -> list[int]:
        """Each value's minimum over all ranks. Returns only once every rank has called it."""


class SingleRank:
    rank, size = 0, 1

    def minimum(self, values: Sequence[int]) -> list[int]:
        return list(values)


class TorchRanks:
    def __init__(self) -> None:
        import torch.distributed

        self.rank, self.size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        # A group of our own on the CPU: it needs no working GPU, and cannot mix with the job's collectives.
        self._group = torch.distributed.new_group(backend="gloo")

    def minimum(self, values: Sequence[int]) -> list[int]:
        import torch.distributed

        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MIN, self._group)
        return tensor.tolist()


def find_ranks() -> Ranks:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return TorchRanks()
    name = next((name for name in _COUNTS if name in os.environ), None)
    if name and os.environ[name] != "1":
        raise CheckpointError(
            f"This job has {os.environ[name]} ranks ({name}) and no way for them to agree on a step; call "
            "torch.distributed.init_process_group() first, or pass independent=True and give each its own folder."
        )
    return SingleRank()
