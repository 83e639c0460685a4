"""A job's word that one of its nodes may have died, and which of its nodes look into that."""

from collections.abc import Sequence
from enum import Enum
from typing import Annotated

from msgspec import Meta, Struct

MAX_SECONDS_AGO, MAX_NODES = 3600.0, 128  # which fit into a request, and into a job's comment
_LOOKOUT_SECONDS = 1.5


class Sign(Enum):
    """What the job has noticed."""

    HANG = "hang"
    RANK_DIED = "rank-died"  # without closing its Checkpointer
    RUN_ENDED = "run-ended"  # after that, so Slurm may have requeued it for a node that rebooted at once
    FAILED = "failed"  # as any job does that is started on a dead node
    LAUNCHER_LATE = "launcher-late"  # it is silent, but the job may be at work
    LAUNCHER_SILENT = "launcher-silent"
    STEP_KILLED = "step-killed"  # its launcher does not know by whom
    REPLACED = "replaced"  # its launcher has restarted it without these nodes
    LAUNCHER_LEAVES = "launcher-leaves"  # it wants a requeue, whether or not a node is dead


class Suspicion(Struct, frozen=True, omit_defaults=True):
    sign: Sign
    nodes: tuple[str, ...] = ()  # without them, any of the job's
    launch: Annotated[int, Meta(ge=0, lt=2**62)] = 0  # that was replaced
    seconds_ago: Annotated[float, Meta(ge=0, le=MAX_SECONDS_AGO)] = 0.0
    text: str = ""  # the launcher's reason


def lookouts(nodes: Sequence[str]) -> dict[str, float]:
    """Those that act on what all of a job's nodes notice, and how long each leaves it to those before it.

    They are few, and spread so that no rack has them all.
    """
    places = [0, *(2**power for power in range((len(nodes) - 1).bit_length())), len(nodes) - 1]
    chosen = dict.fromkeys(nodes[place] for place in places if nodes)
    return {node: turn * _LOOKOUT_SECONDS for turn, node in enumerate(chosen)}
