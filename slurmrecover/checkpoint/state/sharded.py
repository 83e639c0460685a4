"""How a script or a framework says that its arrays are parts of larger ones."""

import abc
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from slurmrecover.checkpoint.sharding.region import Region, count_of
from slurmrecover.checkpoint.sharding.spec import Box, Mesh, shape_of
from slurmrecover.checkpoint.state import arrays
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.shard_format import TensorMeta


class Part(NamedTuple):
    """One local array, and where it lies in the whole."""

    local: Any
    region: Region
    replicas: Mesh | None = None  # the ranks that have the same part, if there are several
    is_spare: bool = False  # other ranks have its values too, cut in another way, and theirs are the ones to join

    def views(self) -> Iterator[tuple[Any, Box]]:
        """Its memory as boxes of the whole."""
        local = self.local.detach() if arrays.is_tensor(self.local) else self.local
        for box, before in self.region.boxes():
            values = local[before : before + count_of(box)] if self.region.span else local
            yield values.reshape(shape_of(box)), box


class Sharded:
    """This rank's part of a larger array. Parts with the same path in the state, on any ranks, make up one array.

    A restore fills `local` in place, however the array was cut when it was saved.

    Args:
        local: A tensor or a NumPy array. It may be empty, and may lack leading dimensions of size 1.
        shape: Of the whole array.
        offset: Where the part begins in each dimension. By default, at 0.
        start: Makes `local` a flat stretch of values, which begins at this place in row order.
        extent: With `start`, the shape of the box at `offset` that it counts in. By default, all from there on.
        replicas: The ranks that have this same part, this one included. One of them stores it.
    """

    def __init__(
        self,
        local: Any,
        shape: Sequence[int],
        offset: Sequence[int] | None = None,
        *,
        start: int | None = None,
        extent: Sequence[int] | None = None,
        replicas: Iterable[int] = (),
    ) -> None:
        self.shape = _numbers(shape, "shape")
        self.parts: list[Part] = []
        self.is_padded = False  # another layout may give it another shape, and what it gains then is zeros
        self.must_be_covered = True  # a save checks that all ranks' parts make up the whole
        self.add(local, offset, start=start, extent=extent, replicas=replicas)

    @classmethod
    def of_parts(cls, shape: tuple[int, ...], parts: list[Part]) -> "Sharded":
        """For parts that are known to be right."""
        made = cls.__new__(cls)
        made.shape, made.parts, made.is_padded, made.must_be_covered = shape, parts, False, False
        return made

    def __repr__(self) -> str:
        return f"Sharded({' '.join(str(part.region) for part in self.parts)} of {self.meta})"

    @property
    def local(self) -> Any:
        """The first part's array."""
        return self.parts[0].local

    @property
    def meta(self) -> TensorMeta:
        return arrays.meta_of(self.local).with_shape(self.shape)

    def add(
        self,
        local: Any,
        offset: Sequence[int] | None = None,
        *,
        start: int | None = None,
        extent: Sequence[int] | None = None,
        replicas: Iterable[int] = (),
    ) -> "Sharded":
        """Declares another part of the same array on this rank, and returns this object."""
        if not arrays.is_array(local) or arrays.is_sharded(local) or arrays.is_jax(local):
            raise CheckpointError(f"Sharded() got a {type(local).__name__}; pass a plain tensor or a NumPy array.")
        if self.parts and local.dtype != self.local.dtype:
            raise CheckpointError(f"A part of {self} is {local.dtype}; give all of its parts one type.")
        region = self._locate(tuple(local.shape), offset, start, extent)
        self.parts.append(Part(local, region, mesh_of(replicas if isinstance(replicas, range) else tuple(replicas))))
        return self

    def _locate(
        self, local: tuple[int, ...], offset: Sequence[int] | None, start: int | None, extent: Sequence[int] | None
    ) -> Region:
        shape, count = self.shape, math.prod(local)
        corner = (0,) * len(shape) if offset is None else _numbers(offset, "offset")
        if not count:
            return Region(((0, 0),) * len(shape), (0, 0))
        if start is None:
            sizes, span = (1,) * (len(shape) - len(local)) + local, None
            fits = extent is None or tuple(extent) == sizes
        else:
            [start] = _numbers([start], "start")
            sizes = tuple(map(operator.sub, shape, corner)) if extent is None else _numbers(extent, "extent")
            span = (start, start + count)
            fits = len(local) == 1 and span[1] <= math.prod(sizes)
        box = tuple((first, first + size) for first, size in zip(corner, sizes, strict=False))
        fits &= len(corner) == len(sizes) == len(shape)
        if not (fits and all(first < end <= size for (first, end), size in zip(box, shape, strict=True))):
            where = f"at {list(corner)}" + ("" if start is None else f", from value {start} of {list(sizes)} on,")
            fix = "check its offset" if start is None else "pass it flat and without padding"
            raise CheckpointError(f"A part of shape {list(local)} {where} does not fit into {list(shape)}; {fix}.")
        return Region(box, span)


class PerRank(NamedTuple):
    """Holds what may differ between ranks, and need not keep a state from going to another number of them.

    A restore gives back what one old rank saved, so whoever loads it must see whether that still applies.
    """

    value: Any


class Outlined(abc.ABC):
    """A stateful object that must know something of the saved state to make the arrays that it is loaded into.

    Its `state_dict()` has that under `OUTLINE`, without arrays.
    """

    OUTLINE = "slurmrecover.outline"
    keeps_fresh_generators = False  # set by `example`, if the saved global ones would be wrong on this layout

    @abc.abstractmethod
    def example(self, outline: Any) -> dict[str, Any]:
        """What a restore calls in place of `state_dict()`."""


@functools.lru_cache(256)
def mesh_of(replicas: Sequence[int]) -> Mesh | None:
    ranks = sorted(set(_numbers(replicas, "replicas")))
    return Mesh.folded(ranks) if len(ranks) > 1 else None


def _numbers(given: Iterable[int], name: str) -> tuple[int, ...]:
    try:
        if min(numbers := tuple(map(operator.index, given)), default=0) >= 0:
            return numbers
    except TypeError:
        pass
    raise CheckpointError(f"Sharded() got {name}={given!r}; pass integers that are not negative.")
