"""Megatron's sharded state dicts as declared arrays, under the keys that its own checkpoints use."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist
import xxhash
from megatron.core.dist_checkpointing import mapping
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values

from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.sharded import Sharded
from slurmrecover.errors import CheckpointError

REST = "slurmrecover.rest"  # the key of all that is no declared array
Place = tuple[str, tuple[int, ...]]  # of a ShardedTensor: its key and its offset


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    return dict_list_map_outplace(change, tree)


def pieces_of(leaf: Any) -> list[Any]:
    """The ShardedTensors that a leaf is stored as. A factory makes several, as of a gated layer's two halves."""
    return [each for each in leaves(_built(leaf)) if isinstance(each, mapping.ShardedTensor)]


def leaves(tree: Any) -> Iterator[Any]:
    return nested_values([tree])  # type: ignore[no-any-return]


def _built(leaf: Any) -> Any:
    return leaf.build() if isinstance(leaf, mapping.ShardedTensorFactory) else leaf


def place_of(piece: Any) -> Place:
    return piece.key, tuple(piece.global_offset)


def find_replicas(places: Iterable[Place]) -> dict[Place, tuple[int, ...]]:
    """The ranks that have each of this rank's pieces, which a `replica_id` does not tell. All ranks call it.

    Data-parallel ranks have the same list, so only the first of each kind sends it.
    """
    ours = sorted(set(places))
    digests = _from_all(xxhash.xxh3_128_digest(repr(ours).encode()))
    kinds: dict[bytes, list[int]] = defaultdict(list)
    for rank, digest in enumerate(digests):
        kinds[digest].append(rank)
    lists = _from_all(ours if kinds[digests[dist.get_rank()]][0] == dist.get_rank() else None)
    holders: dict[Place, list[int]] = {place: [] for place in ours}
    for ranks in kinds.values():
        for place in holders.keys() & lists[ranks[0]]:
            holders[place] += ranks
    return {place: tuple(ranks) for place, ranks in holders.items()}


def _from_all(value: Any) -> list[Any]:
    dist.all_gather_object(found := [None] * dist.get_world_size(), value)
    return found


class Declared(dict[str, Any]):
    """Arrays by key. The layers of a block share one, and differ in their offset."""

    def add(self, piece: Any, local: Any, *, prefix: str = "", is_spare: bool = False, **where: Any) -> None:
        """`local` lies where that ShardedTensor does."""
        if not arrays.is_array(local) or arrays.is_sharded(local):
            raise CheckpointError(
                f"{piece.key} is a {type(local).__name__}, whose values cannot be read; "
                "train without FP8 parameters and FSDP, or keep Megatron's own checkpoints."
            )
        if (key := prefix + piece.key) in self:
            self[key].add(local, piece.global_offset, **where)
        else:
            self[key] = Sharded(local, piece.global_shape, piece.global_offset, **where)
            self[key].is_padded = piece.allow_shape_mismatch
            self[key].must_be_covered = False  # layers share a key, and frozen ones have no optimizer state
        if is_spare:
            self[key].parts[-1] = self[key].parts[-1]._replace(is_spare=True)


def extent_of(piece: Any) -> tuple[int, ...]:
    return (1,) * int(piece.prepend_axis_num) + tuple(piece.local_shape)


class Expanded:
    """One leaf of a sharded state dict, with the tensors that its factory has made of it."""

    def __init__(self, leaf: Any) -> None:
        self.leaf, self._built = leaf, _built(leaf)
        self.pieces = pieces_of(self._built)

    def value(self) -> Any:
        """The leaf's tensor, once the pieces are filled."""
        filled = map_leaves(lambda piece: piece.data, self._built)
        return filled if self._built is self.leaf else self.leaf.merge_fn(filled)


def is_sharded_tensor(leaf: Any) -> bool:
    return isinstance(leaf, mapping.ShardedTensor | mapping.ShardedTensorFactory)


def objects_in(tree: Any) -> dict[str, Any]:
    """The ShardedObjects that hold anything, such as Transformer Engine's FP8 scales."""
    found = {each.unique_key: each.data for each in leaves(tree) if isinstance(each, mapping.ShardedObject)}
    found = {key: data.getvalue() if isinstance(data, io.BytesIO) else data for key, data in found.items()}
    return {key: data for key, data in found.items() if _holds_anything(data)}


def _holds_anything(data: Any) -> bool:
    return data is not None and 0 not in getattr(data, "shape", ())


def restored_object(leaf: Any, saved: dict[str, Any]) -> Any:
    if isinstance(leaf, mapping.LocalNonpersistentObject):
        return leaf.unwrap()
    if leaf.unique_key in saved:
        return io.BytesIO(saved[leaf.unique_key]) if isinstance(leaf.data, io.BytesIO) else saved[leaf.unique_key]
    if _holds_anything(leaf.data):
        raise ValueError(f"{leaf.unique_key} cannot be loaded on another rank; use the layout that saved it.")
    return leaf.data


def is_object(leaf: Any) -> bool:
    return isinstance(leaf, mapping.ShardedObject | mapping.LocalNonpersistentObject)
