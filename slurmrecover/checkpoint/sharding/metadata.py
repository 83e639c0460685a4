"""What a shard says of its rank's state: where each array is stored, and the tree that they hang in."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from slurmrecover.checkpoint.sharding.region import Region
from slurmrecover.checkpoint.sharding.spec import ShardingSpec
from slurmrecover.storage.reader import Shard
from slurmrecover.storage.shard_format import STATE_NAME, TensorMeta


class TensorEntry(Struct, frozen=True, omit_defaults=True, gc=False):
    """One array of the state, whichever ranks' shards hold it."""

    meta: TensorMeta = msgspec.field(name="form")  # of the whole, if it has a sharding
    sharding: int | None = msgspec.field(default=None, name="spread")  # an index; None for what is this rank's alone
    writer: int = 0  # the replica that stored it
    sole: bool = False  # no other replica did
    gpu: bool = False
    buffer: bool = False  # of a module: it may differ between ranks, and any rank's will do
    dtensor: bool = False
    layout: str = ""  # of a DTensor that no ShardingSpec describes


class DeclaredEntry(Struct, frozen=True, array_like=True, gc=False):
    """An array that was declared as `Sharded`, with this rank's parts of it. Each of those is an entry too."""

    meta: TensorMeta
    parts: list[tuple[str, Region]]


class Metadata(Struct, omit_defaults=True):
    """Every array of one rank's state, also those that another rank stored. It lies in the shard's header."""

    shardings: list[ShardingSpec] = msgspec.field(name="spreads")
    entries: dict[str, TensorEntry]
    declared: dict[str, DeclaredEntry] = {}
    ranks: int = 0  # that saved, if any array is declared


class ShardContents(NamedTuple):
    """What one rank saved, but for the arrays' values. After the first, its fields are the keys of the shard's JSON."""

    metadata: Metadata
    state: list[Any]  # pairs of a key and a value
    random: Any
    start: str  # the digest of its run's fingerprint
    parted: list[str]
    classes: dict[str, str]
    hyperparameters: dict[str, str] | None  # the first release stored neither this nor the next
    baseline: dict[str, Any] | None


def read_metadata(shard: Shard) -> Metadata:
    return msgspec.json.decode(shard.header.metadata, type=Metadata)


def read_contents(shard: Shard) -> ShardContents:
    metadata = read_metadata(shard)
    tree = json.loads(str(shard.read_range(*shard.locate(STATE_NAME)), "utf-8"), object_hook=_compact)
    return ShardContents(metadata, *map(tree.get, ShardContents._fields[1:]))


def _compact(node: dict[str, Any]) -> object:
    """A tuple of plain values is its own node, in a fifth of the memory. A state may hold millions."""
    items = node.get("tuple")
    return tuple(items) if type(items) is list and dict not in map(type, items) else node


def kind_of(saved: Any) -> tuple[str, Any]:
    """The kind and content of a node of the tree."""
    if type(saved) is dict:
        return next(iter(saved.items()))
    return "tuple" if type(saved) is tuple else "plain", saved


def descendants(saved: Any) -> Iterator[tuple[str, Any]]:
    """The kind and content of all that is no plain value, nor a tuple of them."""
    if type(saved) is dict:
        yield (found := kind_of(saved))
        yield from descendants(found[1])
    elif type(saved) is list:
        for item in saved:
            if type(item) in (dict, list):
                yield from descendants(item)
