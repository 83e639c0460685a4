"""Which rank's shard holds which part of an array. It is arithmetic, so no shard needs an index of the others."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct

Box = tuple[tuple[int, int], ...]  # the start and end in each dimension


def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(end - start for start, end in box)


def relative(box: Box, outer: Box) -> Box:
    return tuple((start - first, end - first) for (start, end), (first, _) in zip(box, outer, strict=True))


def slices_of(box: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(*each) for each in relative(box, outer))


def runs_of(box: Box, shape: tuple[int, ...], limit: int) -> Iterator[tuple[Box, int]]:
    """Cuts a box that is not empty, in row order, into parts that span at most `limit` items of an array of that shape.

    Each comes with its axis. It has one index of each earlier axis, so a row that is too long is cut as well.
    """
    fitting = (at for at, size in enumerate(shape_of(box)) if size > 1 and math.prod(shape[at + 1 :]) <= limit)
    axis = next(fitting, len(box) - 1)
    (start, end), rows = box[axis], max(1, limit // math.prod(shape[axis + 1 :]))
    for place in itertools.product(*(range(*each) for each in box[:axis])):
        for first in range(start, end, rows):
            yield (*((at, at + 1) for at in place), (first, min(first + rows, end)), *box[axis + 1 :]), axis


class Mesh(Struct, frozen=True, omit_defaults=True):
    """A grid of ranks. They are listed only if they follow no rule, as a list in every shard would grow as N²."""

    shape: tuple[int, ...]
    first: int = 0
    strides: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()

    @classmethod
    def of(cls, ranks: Any) -> "Mesh":
        grid = np.asarray(ranks)
        first = int(grid.flat[0])
        strides = tuple(int(grid.take(min(1, size - 1), axis).flat[0]) - first for axis, size in enumerate(grid.shape))
        if np.array_equal(grid, _grid(grid.shape, first, strides)):
            return cls(grid.shape, first, strides)
        return cls(grid.shape, ranks=tuple(grid.ravel().tolist()))

    @classmethod
    def folded(cls, ranks: list[int]) -> "Mesh":
        """Of ranks in ascending order, with as many axes as it takes to find their rule."""
        shape: list[int] = []
        firsts = ranks
        while len(firsts) > 1:
            steps = np.diff(firsts)
            run = 1 + int(np.argmax(np.append(steps != steps[0], True)))
            if len(firsts) % run:
                return cls.of(ranks)
            shape, firsts = [run, *shape], firsts[::run]
        return cls.of(np.reshape(ranks, shape))

    @property
    def grid(self) -> Any:
        return np.reshape(self.ranks, self.shape) if self.ranks else _grid(self.shape, self.first, self.strides)

    def place_of(self, rank: int) -> tuple[int, ...]:
        return tuple(np.argwhere(self.grid == rank)[0].tolist())

    def rank_at(self, place: tuple[int, ...]) -> int:
        if self.ranks:
            return self.ranks[int(np.ravel_multi_index(place, self.shape))]
        return self.first + sum(index * stride for index, stride in zip(place, self.strides, strict=True))


@functools.lru_cache(16)
def _grid(shape: tuple[int, ...], first: int, strides: tuple[int, ...]) -> Any:
    return first + np.tensordot(strides, np.indices(shape), 1)


class ShardingSpec(Struct, frozen=True):
    """How an array is sharded and replicated over a mesh, as a DTensor's placements say it.

    Each cut names an axis of the mesh and the dimension that it parts, as `torch.chunk` does, in turn.
    Ranks that differ only on the other axes are replicas: they have the same part.
    """

    mesh: Mesh
    cuts: tuple[tuple[int, int], ...] = ()

    @property
    def replica_axes(self) -> list[int]:
        cut = {axis for axis, _ in self.cuts}
        return [axis for axis, size in enumerate(self.mesh.shape) if size > 1 and axis not in cut]

    @property
    def replicas(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.replica_axes)

    def replica_at(self, place: tuple[int, ...]) -> int:
        replica = 0
        for axis in self.replica_axes:
            replica = replica * self.mesh.shape[axis] + place[axis]
        return replica

    def place_of(self, replica: int, near: tuple[int, ...]) -> tuple[int, ...]:
        """Where that replica of the part at `near` is."""
        place = list(near)
        for axis in reversed(self.replica_axes):
            replica, place[axis] = divmod(replica, self.mesh.shape[axis])
        return tuple(place)

    def box_at(self, place: tuple[int, ...], shape: tuple[int, ...]) -> Box:
        box = whole(shape)
        for axis, dimension in self.cuts:
            box = _cut(box, dimension, self.mesh.shape[axis], place[axis])
        return box

    def parts(self, shape: tuple[int, ...], wanted: Box, replica: int) -> Iterator[tuple[int, Box]]:
        """The ranks whose parts reach into a box that is not empty, each with its part."""

        def descend(box: Box, place: tuple[int, ...], cuts: tuple[tuple[int, int], ...]) -> Iterator[tuple[int, Box]]:
            if not cuts:
                yield self.mesh.rank_at(place), box
                return
            axis, dimension = cuts[0]
            (start, end), (low, high), count = box[dimension], wanted[dimension], self.mesh.shape[axis]
            step = -(-(end - start) // count)
            for index in range((max(low, start) - start) // step, -(-(min(high, end) - start) // step)):
                further = (*place[:axis], index, *place[axis + 1 :])
                yield from descend(_cut(box, dimension, count, index), further, cuts[1:])

        return descend(whole(shape), self.place_of(replica, (0,) * len(self.mesh.shape)), self.cuts)


def _cut(box: Box, dimension: int, count: int, index: int) -> Box:
    start, end = box[dimension]
    step = -(-(end - start) // count)
    part = (min(start + index * step, end), min(start + (index + 1) * step, end))
    return (*box[:dimension], part, *box[dimension + 1 :])
