"""Checks that the ranks' declared parts make up their arrays, without any rank learning of the others' parts.

Each box gets a hash that adds up as its volume does. So the parts fit if their hashes sum to the whole array's.
"""

import json
import math
from collections import Counter

import xxhash

from slurmrecover.checkpoint.sharding.placement import Placements
from slurmrecover.checkpoint.sharding.spec import Box
from slurmrecover.checkpoint.state.flatten import FlatState
from slurmrecover.errors import CheckpointError

_PRIME = 2**31 - 1


def check_coverage(flat: FlatState, placements: Placements) -> None:
    """Every rank has to call it. The rank with an array's first value announces that array, and subtracts the whole."""
    ranks, terms, ours = placements.ranks, dict.fromkeys(flat.must_be_covered, 0), []
    for name in terms:
        meta, parts = flat.declared[name].meta, flat.declared[name].parts
        seed = f"{meta.dtype} {meta.shape}"
        for stored, region in parts:
            if (placement := placements.among(flat.parts[stored].replicas, name)) and placement.replica:
                continue
            for box, _ in region.boxes():
                terms[name] += _hash(seed, box)
                if not any(start for start, _ in box):
                    ours.append(name)
                    terms[name] -= _hash(seed, tuple((0, size) for size in meta.shape))
    listings = ranks.exchange(json.dumps(ours).encode() if ours else b"")
    announced = Counter(name for listing in listings if listing for name in json.loads(listing))
    sums = ranks.total([terms.pop(name, 0) % _PRIME for name in announced] or [0])
    wrong = [name for name, total in zip(announced, sums, strict=False) if total % _PRIME or announced[name] > 1]
    if found := ranks.first([*wrong, *terms][:1]):
        raise CheckpointError(
            f"The ranks' Sharded parts of {found[1][0]} overlap or leave a gap, so the checkpoint could not be "
            "resharded or exported; check their shapes and offsets, and list ranks with the same part in replicas=."
        )


def _hash(seed: str, box: Box) -> int:
    def at(axis: int, index: int) -> int:
        return xxhash.xxh3_64_intdigest(f"{seed} {axis} {index}".encode())

    return math.prod(at(axis, end) - at(axis, start) for axis, (start, end) in enumerate(box)) % _PRIME
