"""All that a simulation takes for granted. Each field is an option of the command, and a line of its report."""

import math
from typing import Annotated, Any

from msgspec import Meta, Struct

HOUR, DAY = 3600.0, 86400.0
# Llama 3's training met 419 interruptions in 54 days on 16,384 GPUs.
LLAMA_3 = {"gpu": 148, "hbm": 72, "software": 54, "network": 35, "host": 32, "sram": 19, "gsp": 17, "other": 42}
_FAULTS = sum(LLAMA_3.values())
# The lowest figure for imports from Lustre in ECMWF's profile of Anemoi. docs/simulate.md has the source.
_IMPORT_SECONDS, _SECONDS_TO_FIRST_STEP = 44, 150


def _about(unit: str, description: str) -> Any:
    return Meta(description=description, extra={"unit": unit})


class Assumptions(Struct, frozen=True, kw_only=True):
    gpus: Annotated[int, _about("count", "The job's GPUs.")]
    gpus_per_node: Annotated[int, _about("count", "GPUs per node. A fault takes out the whole node.")] = 8
    spares: Annotated[int | None, _about("amount", "Spare nodes. By default, as many as are needed.")] = None
    gpu_mtbf: Annotated[float, _about("long", "Mean time between faults per GPU. By default, Llama 3's.")] = (
        round(54 * DAY * 16_384 / _FAULTS / HOUR) * HOUR
    )
    hangs: Annotated[float, _about("share", "Fraction of faults that are software hangs on a healthy node.")] = round(
        LLAMA_3["software"] / _FAULTS, 3
    )
    lost_nodes: Annotated[float, _about("share", "Fraction of faults that kill a node and its snapshots.")] = round(
        (LLAMA_3["host"] + LLAMA_3["other"]) / _FAULTS, 3
    )
    incurable: Annotated[float, _about("share", "Fraction of GPU faults that no reset or reboot fixes.")] = 0.25
    start_up: Annotated[float, _about("time", "Time from task launch until the restore can begin.")] = 120.0
    imports: Annotated[float, _about("share", "Fraction of startup that a warm standby saves. 0 without one.")] = round(
        _IMPORT_SECONDS / _SECONDS_TO_FIRST_STEP, 2
    )
    warming: Annotated[float | None, _about("time", "Time to warm up a standby. By default, the import time.")] = None
    load: Annotated[float, _about("time", "Time to load a checkpoint.")] = 20.0
    stall: Annotated[float, _about("span", "Training pause per snapshot.")] = 0.3
    write: Annotated[float, _about("span", "Time to write a checkpoint to disk.")] = 20.0
    peers: Annotated[int, _about("amount", "Other nodes that get a copy of each snapshot.")] = 1
    transfer: Annotated[float, _about("time", "Time to send a snapshot to a peer.")] = 5.0
    stock_stall: Annotated[
        float | None, _about("span", "Pause per checkpoint on stock Slurm. By default, --write.")
    ] = None
    snapshot_every: Annotated[
        float | None, _about("span", "Snapshot interval. By default, as Checkpointer(mtbf=) chooses.")
    ] = None
    persist_every: Annotated[
        float | None, _about("span", "Interval between checkpoints on disk. By default, automatic.")
    ] = None
    in_place: Annotated[float, _about("time", "Time from a fault to a restart in place.")] = 0.4
    requeue: Annotated[float, _about("time", "Time to restart by slurmrecover's requeue, without the flush.")] = 3.8
    dead_node_requeue: Annotated[float, _about("time", "The same after a dead node, once the hang is detected.")] = 17.0
    stock_requeue: Annotated[float, _about("time", "Time to restart by Slurm's own requeue.")] = 147.0
    hang_notice: Annotated[float, _about("time", "Time until Checkpointer detects a hang.")] = 30.0
    stock_hang_notice: Annotated[float, _about("time", "Collective (NCCL) timeout on stock Slurm.")] = 600.0
    slurmd_timeout: Annotated[float, _about("time", "Time until stock Slurm marks a dead node down.")] = 300.0
    reset: Annotated[float, _about("time", "Time to reset a GPU or reload its driver.")] = 60.0
    reboot: Annotated[float, _about("time", "Time to reboot a node.")] = 900.0
    repair: Annotated[float, _about("long", "Mean time for a manual repair.")] = 133 * HOUR

    @property
    def nodes(self) -> int:
        return math.ceil(self.gpus / self.gpus_per_node)

    @property
    def copies(self) -> int:
        return min(self.peers, self.nodes - 1)

    @property
    def mtbf(self) -> float:
        return self.gpu_mtbf / self.gpus
