"""Decides which arrays this rank stores. Replicas divide what they share, so that it is copied and written once."""

import heapq
from collections import defaultdict
from typing import Any, NamedTuple

import xxhash

from slurmrecover.checkpoint.frozen.checksum import checksums
from slurmrecover.checkpoint.sharding.metadata import Metadata, TensorEntry
from slurmrecover.checkpoint.sharding.placement import Placement, Placements, describe_layout
from slurmrecover.checkpoint.sharding.spec import ShardingSpec
from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.flatten import FlatState
from slurmrecover.storage.shard_format import ShardLayout, TensorMeta

_SAMPLED_ARRAYS = 8
_SAMPLE_SIZE = 4096
_HASHED_AT_ONCE = 64 << 20


class _Shared(NamedTuple):
    """What one group of replicas has in common."""

    placement: Placement
    listing: bytes
    presumed: list[str]  # alike by our inference or the user's word, where a DTensor is alike by definition


class SavePlanner:
    """Lays this rank's shard out, and checks that what the replicas divide is in fact alike on them."""

    def __init__(self, placements: Placements) -> None:
        self._is_divided = True
        self._placements = placements
        self._signature: list[object] | None = None
        self._layout: ShardLayout | None = None
        self._shared: list[_Shared] = []
        self._addresses: list[object] = []
        self._compared: set[bytes] = set()
        self._samples = 0

    def layout_of(self, flat: FlatState) -> ShardLayout:
        if self._layout is None or flat.signature != self._signature or self._addresses != self._locate(flat):
            self._layout = self._lay_out(flat)
            self._signature, self._addresses = flat.signature, self._locate(flat)
        return self._layout

    def stop_dividing(self) -> None:
        self._is_divided, self._layout = False, None

    def mismatch(self, flat: FlatState, is_to_be_written: bool) -> int:
        """This rank's term of a sum that is 0 if all replicas are alike.

        New arrays are compared whole, and all arrays for a file. Other snapshots each compare a few other stretches.
        """
        term = 0
        self._samples += 1
        for shared in self._shared:
            digest = xxhash.xxh3_64(shared.listing)
            if shared.listing in self._compared and not is_to_be_written:
                self._hash_samples(digest, [flat.named[name] for name in _turn(shared.presumed, self._samples)])
            else:
                _hash_whole(digest, [flat.named[name] for name in shared.presumed])
            self._compared.add(shared.listing)
            term += shared.placement.term(digest.intdigest())
        return term

    def _hash_samples(self, digest: xxhash.xxh3_64, chosen: list[Any]) -> None:
        for array in chosen:
            if size := arrays.meta_of(array).size:
                # A large prime, so that the stretches of successive snapshots lie far apart.
                start = self._samples * 7919 % -(-size // _SAMPLE_SIZE) * _SAMPLE_SIZE
                digest.update(arrays.read_bytes(array, start, min(size, start + _SAMPLE_SIZE)).data)

    def _locate(self, flat: FlatState) -> list[object]:
        """Another tensor under the same name need not be replicated, unless it is declared to be."""
        presumed = (flat.named[name] for shared in self._shared for name in shared.presumed if name not in flat.parts)
        return [array.data_ptr() for array in presumed if hasattr(array, "data_ptr")]

    def _lay_out(self, flat: FlatState) -> ShardLayout:
        self._placements.look(flat.modules, flat.optimizers)
        metas = {name: arrays.meta_of(array) for name, array in flat.named.items()}
        placed: dict[str, Placement] = {}
        for (name, array), key in zip(flat.named.items(), flat.keys, strict=True):
            if name in flat.parts:
                placement = self._placements.among(flat.parts[name].replicas, name)
            else:
                placement = self._placements.of(array, key) if self._is_divided or arrays.is_sharded(array) else None
            if placement:
                placed[name] = placement
        writers = self._choose_writers(flat, metas, placed)
        shardings = {spec: at for at, spec in enumerate(dict.fromkeys(each.sharding for each in placed.values()))}
        buffers = {
            arrays.identity(each) for module in flat.modules for each in module.buffers() if arrays.is_array(each)
        }
        entries, stored = {}, {}
        for name, array in flat.named.items():
            sharded, gpu = arrays.is_sharded(array), arrays.is_on_gpu(array)
            local = arrays.meta_of(arrays.local_part(array)) if sharded else metas[name]
            if placement := placed.get(name):
                writer = writers.get(name, placement.replica)
                index = shardings[placement.sharding]
                entries[name] = TensorEntry(metas[name], index, writer, name in writers, gpu, dtensor=sharded)
                if writer != placement.replica:
                    continue
            elif name in flat.parts:
                entries[name] = TensorEntry(local, writer=int(flat.parts[name].is_spare), gpu=gpu)
            elif sharded:
                entries[name] = TensorEntry(local, gpu=gpu, dtensor=True, layout=describe_layout(array))
            else:
                entries[name] = TensorEntry(local, gpu=gpu, buffer=bool(buffers) and arrays.identity(array) in buffers)
            stored[name] = local
        ranks = self._placements.ranks.size if flat.declared else 0
        return ShardLayout(Metadata(list(shardings), entries, flat.declared, ranks), stored)

    def _choose_writers(
        self, flat: FlatState, metas: dict[str, TensorMeta], placed: dict[str, Placement]
    ) -> dict[str, int]:
        """The largest first, each to the replica with the least so far. Every replica works out the same."""
        groups: dict[ShardingSpec, list[str]] = defaultdict(list)
        for name, placement in placed.items() if self._is_divided else ():
            groups[placement.sharding].append(name)
        writers, self._shared = {}, []
        for sharding, names in groups.items():
            names.sort(key=lambda name: (-metas[name].size, name))
            loads = [(0, replica) for replica in range(min(sharding.replicas, len(names)))]
            for name in names:
                load, writers[name] = loads[0]
                heapq.heapreplace(loads, (load + metas[name].size, writers[name]))
            if sharding.replicas > 1:
                listing = xxhash.xxh3_128_digest(repr([(name, metas[name]) for name in names]).encode())
                presumed = [name for name in names if not _is_alike_by_definition(flat, name)]
                self._shared.append(_Shared(placed[names[0]], listing, presumed))
        return writers


def _is_alike_by_definition(flat: FlatState, name: str) -> bool:
    return arrays.is_sharded(array := flat.named[name]) or (name in flat.parts and arrays.is_jax(array))


def _turn(names: list[str], turn: int) -> list[str]:
    """A few of them, large and small, and all of them over the turns."""
    stride = -(-len(names) // _SAMPLED_ARRAYS) or 1
    return names[turn % stride :: stride]


def _hash_whole(digest: xxhash.xxh3_64, chosen: list[Any]) -> None:
    """A GPU sums its own tensors. Only an array that is not contiguous is copied, a piece at a time."""
    flats = {at: flat for at, array in enumerate(chosen) if (flat := arrays.flat_bytes(array)) is not None}
    found = checksums(flats)
    for at, array in enumerate(chosen):
        if at not in found:
            size = arrays.meta_of(array).size
            own = xxhash.xxh3_128(seed=size)  # as a contiguous replica on the host gets
            for start in range(0, size, _HASHED_AT_ONCE):
                own.update(arrays.read_bytes(array, start, min(size, start + _HASHED_AT_ONCE)).data)
            found[at] = own.hexdigest()
        digest.update(found[at].encode())
