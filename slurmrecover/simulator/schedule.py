"""The faults of one simulation. Every way of restarting meets the same ones."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from slurmrecover.errors import SlurmRecoverError
from slurmrecover.rules.fault_trace import Trace
from slurmrecover.simulator.assumptions import DAY, LLAMA_3, Assumptions

HANG, LOST_NODE, LOST_PORT = "hang", "lost node", "lost port"
XIDS = {"gpu": 79, "hbm": 48, "sram": 95, "gsp": 119}
_DEVICE_FAULTS = {kind: LLAMA_3[kind] for kind in XIDS} | {LOST_PORT: LLAMA_3["network"]}


class PlannedFault(NamedTuple):
    """One fault of the schedule."""

    at: float
    place: int  # of the node, in the job
    gpu: int
    kind: str
    is_curable: bool  # without a person
    repair: float  # how long one would take


def drawn(given: Assumptions, seconds: float, is_even: bool, chance: random.Random) -> Iterator[PlannedFault]:
    at = 0.0
    while (at := at + (given.mtbf if is_even else chance.expovariate(1 / given.mtbf))) < seconds:
        kind, is_curable = _kind(given, chance), chance.random() >= given.incurable
        gpu, repair = chance.randrange(given.gpus_per_node), chance.expovariate(1 / given.repair)
        yield PlannedFault(at, chance.randrange(given.nodes), gpu, kind, is_curable, repair)


def traced(
    given: Assumptions, seconds: float, trace: Trace, fleet: int, chance: random.Random
) -> Iterator[PlannedFault]:
    """A larger job gets several copies of the fleet, each shifted in time. A node is out for as long as it was."""
    names, length = sorted({each.node for each in trace.outages}), trace.days * DAY
    if len(names) > fleet:
        raise SlurmRecoverError(
            f"The trace names {len(names):,} nodes; set --trace-nodes to the number of nodes that it covers."
        )
    for first in range(0, given.nodes, fleet):
        places, shift = (
            dict(zip(names, chance.sample(range(fleet), len(names)), strict=True)),
            chance.uniform(0, length),
        )
        for node, _, began, ended in trace.outages:
            at, place = (began * DAY + shift) % length, first + places[node]
            if at < seconds and place < given.nodes:
                repair = given.repair if ended is None else (ended - began) * DAY
                yield PlannedFault(
                    at, place, chance.randrange(given.gpus_per_node), _kind(given, chance), False, repair
                )


def _kind(given: Assumptions, chance: random.Random) -> str:
    if (draw := chance.random()) < given.hangs + given.lost_nodes:
        return HANG if draw < given.hangs else LOST_NODE
    return chance.choices(list(_DEVICE_FAULTS), list(_DEVICE_FAULTS.values()))[0]
