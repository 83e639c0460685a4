"""Cuts arrays into blocks, so that a copy of any size needs little memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from slurmrecover.checkpoint.sharding.spec import Box, runs_of, shape_of, whole
from slurmrecover.storage.shard_format import TensorMeta

_BLOCK = 32 << 20


class Block(NamedTuple):
    """A part of a stored array."""

    name: str
    meta: TensorMeta  # of the whole
    box: Box

    @property
    def part(self) -> TensorMeta:
        return self.meta.with_shape(shape_of(self.box))

    @property
    def untyped(self) -> TensorMeta:
        return untyped(self.part)


# Gives the blocks' values in new arrays, whose items are plain bytes.
Read = Callable[[list[Block]], list[Any]]


def untyped(meta: TensorMeta) -> TensorMeta:
    """So that NumPy can hold a type that only PyTorch knows."""
    return TensorMeta(False, f"V{meta.item_size}", meta.item_size, meta.shape)


def cut(name: str, meta: TensorMeta, box: Box | None = None) -> list[Block]:
    """At least one block, also of an empty array."""
    box = whole(meta.shape) if box is None else box
    if not box or 0 in shape_of(box):
        return [Block(name, meta, box)]
    return [Block(name, meta, part) for part, _ in runs_of(box, meta.shape, _BLOCK // meta.item_size)]


def read_in_batches(blocks: Iterable[Block], read: Read) -> Iterator[tuple[Block, Any]]:
    """Small neighbours are read together, since each read of a shard costs a whole chunk."""
    batch: list[Block] = []
    size = 0
    for block in blocks:
        if batch and size + block.part.size > _BLOCK:
            yield from zip(batch, read(batch), strict=True)
            batch, size = [], 0
        batch.append(block)
        size += block.part.size
    yield from zip(batch, read(batch), strict=True)
