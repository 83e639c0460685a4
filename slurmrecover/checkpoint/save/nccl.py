"""Whether the job's NCCL collectives can be trusted.

When one is aborted, its kernel ends early and CUDA sees no error. The optimizer's step and our copy, which were queued
behind it, then run on gradients that are half added up.
"""

import sys
from typing import Any

from slurmrecover.errors import CheckpointError


class NcclGroups:
    """The job's groups as they are when a snapshot begins."""

    def __init__(self) -> None:
        self._backends: dict[Any, Any] = {}
        for group, config in _registered().items():
            if "cuda:nccl" in config:
                backend = group._get_backend(sys.modules["torch"].device("cuda"))
                self._backends[group] = getattr(backend, "wrapped_pg", backend)  # as under TORCH_DISTRIBUTED_DEBUG

    def check(self) -> None:
        """From PyTorch 2.7 on, the watchdog notes a failure before it aborts. So ask after the GPU's work has ended."""
        for backend in self._backends.values():
            if hasattr(backend, "get_error") and (kind := backend.get_error().name) != "SUCCESS":
                raise CheckpointError(
                    f"An NCCL collective has failed ({kind}), so the state may be corrupt and is not saved; "
                    "run the job again to resume from an earlier snapshot."
                )

    @property
    def has_lost_one(self) -> bool:
        """The job has aborted or destroyed it, which leaves no error behind."""
        return not self._backends.keys() <= _registered().keys()


def _registered() -> dict[Any, str]:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return dict(c10d._world.pg_backend_config) if c10d else {}
