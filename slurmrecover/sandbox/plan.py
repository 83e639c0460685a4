"""What a sandbox is to consist of."""

from pathlib import Path
from typing import Any

import msgspec

from slurmrecover.sandbox.simulated.gpu import Generation, SimulatedGpu, make_gpus
from slurmrecover.sandbox.simulated.servers import PERSISTENCED, SERVERS, Server

# Inside, the sandbox's folder is mounted here: a short path, free of spaces, as sockets and slurm.conf need.
INSIDE = Path("/run/sandbox")
MUNGE = Path("/run/munge")
PLAN_FILE = "sandbox.json"
HOLDERS = (PERSISTENCED, "persistence-mode", "nvidia_drm", "fabric")
CONTROLLER = "controller"


class Plan(msgspec.Struct, frozen=True):
    """What a sandbox is to have. It is kept in the sandbox's folder, for the commands that come later."""

    nodes: int = 4
    gpus: int = 4
    reset_seconds: float = 2.0
    slurm_conf: tuple[str, ...] = ()
    settings: dict[str, Any] = {}
    clock_skew: int = 0  # seconds by which each node's monotonic clock is ahead of the one before
    mig: int = 0  # instances of each GPU
    shards: int = 0  # of each GPU, or of each instance
    amd: bool = False
    generation: Generation = "hopper"
    holders: tuple[str, ...] = ()  # those of HOLDERS that are active at each boot
    max_tasks: int = 16384  # processes and threads together: half of what Linux allows a small machine
    slurm_release: str = ""  # this machine's
    listed_nodes: int = 0  # on the controller's books, and drained
    partitions: int = 1
    accounting: bool = False
    block_size: int = 0
    preemption: bool = False
    stepmgr: bool = False
    maintenance_in: int = 0  # minutes
    controller_stall: float = 0.0  # seconds for which it does not answer, again and again
    stateless: bool = False  # each boot loses the journal
    server: str = ""  # one of SERVERS, or bare GPUs

    @property
    def kind(self) -> Server | None:
        return SERVERS.get(self.server)

    @property
    def units(self) -> tuple[str, ...]:
        """Those that a node has, and starts at its boot."""
        return self.kind.units if self.kind else (PERSISTENCED,) * (PERSISTENCED in self.holders)

    @property
    def gres_count(self) -> int:
        return self.gpus * (self.mig or 1)

    def gpus_of(self, node: str) -> list[SimulatedGpu]:
        return make_gpus(node, self.gpus, self.mig, self.kind.generation if self.kind else self.generation)

    def clock_lead(self, node: str) -> int:
        return self.clock_skew * (1 + self.node_names.index(node))

    @property
    def node_names(self) -> list[str]:
        return [f"n{number}" for number in range(1, self.nodes + 1)]

    @property
    def listed_names(self) -> list[str]:
        return [f"listed-gpu-node-{number:05}" for number in range(1, self.listed_nodes + 1)]
