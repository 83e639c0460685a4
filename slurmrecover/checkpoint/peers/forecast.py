"""Whether the copies will fit the job's memory, for its first line. The first snapshot decides, by the real sizes."""

import math
from typing import Any

from slurmrecover.checkpoint.context import JobContext
from slurmrecover.checkpoint.sharding.placement import Placements
from slurmrecover.checkpoint.state import arrays, jax_arrays
from slurmrecover.checkpoint.state.fingerprint import walk
from slurmrecover.checkpoint.state.stateful import is_module, is_optimizer, own_tensors
from slurmrecover.system import memory


def why_no_copies(job: JobContext) -> str | None:
    """Empty if there will be copies, and None for a job that has no peers or wants none. All ranks call it."""
    ranks, topology = job.ranks, job.network.topology
    if not topology.has_peers:
        return None
    if not job.network.allows_threads:
        return "copies on a peer need an MPI with MPI_THREAD_MULTIPLE"
    sizes = [size for [size] in ranks.gather([ranks.together(_estimate_shard, job)])]
    here = topology.on_node_of(ranks.rank)
    needed = 2 * sum(sizes[each] for rank in here for each in (rank, *topology.origins_of(rank)))

    def why_not() -> str:
        if (held := job.keeper.held) is None:
            return "a node's slurmrecover is too old for copies on a peer; ask an admin to upgrade it"
        # What the keeper holds of the last run counts as used, and is freed before the first snapshot.
        return memory.why_no_room(needed - held, memory.find_limits(len(here)), "snapshots with copies on a peer")

    return str((ranks.first(ranks.together(why_not)) or (0, ""))[1])


def _estimate_shard(job: JobContext) -> int:
    """Without any `state_dict()`, which may start workers. It counts what an optimizer makes at its first step."""
    placements, found = Placements(job.ranks, job.settings.replicated), list(walk(job.state))
    placements.look((value for _, value in found if is_module(value)), ())

    def share_of(array: Any, key: object) -> int:
        is_frozen = arrays.is_parameter(array) and not array.requires_grad
        if is_frozen or arrays.is_lazy(array) or not arrays.is_array(array):
            return 0
        placement = placements.of(array, key)
        return arrays.meta_of(arrays.local_part(array)).size // (placement.sharding.replicas if placement else 1)

    shares: dict[object, int] = {}
    for keys, value in found[1:]:
        if is_optimizer(value):
            for group in value.param_groups:
                moments = 2 if "betas" in group else bool(group.get("momentum"))
                trained = (each for each in group["params"] if each.requires_grad)
                shares[id(group)] = moments * sum(share_of(each, keys[0]) for each in trained)
        elif declared := jax_arrays.declared(value):
            sizes = ((arrays.meta_of(part.local).size, part.replicas) for part in declared.parts)
            shares[id(value)] = sum(size // (math.prod(replicas.shape) if replicas else 1) for size, replicas in sizes)
        else:
            tensors = own_tensors(value).values() if is_module(value) else [value]
            shares |= {id(each): share_of(each, keys[0]) for each in tensors}
    return sum(shares.values())
