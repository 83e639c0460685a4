"""Checks that saved arrays fit the job's, and then fills each rank's part of those in bounded memory."""

from typing import Any

import numpy as np

from slurmrecover.checkpoint.load import blocks
from slurmrecover.checkpoint.load.blocks import Block
from slurmrecover.checkpoint.load.weights.source import Source
from slurmrecover.checkpoint.sharding.placement import Placements, describe_layout
from slurmrecover.checkpoint.sharding.spec import Box, slices_of, whole
from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.sharded import Sharded
from slurmrecover.errors import CheckpointError

FIX = "build the state as it was saved, or load it yourself when restore() returns None"
_CONVERTIBLE = {"float16", "bfloat16", "float32", "float64"}


class Targets:
    """The job's arrays that are to be filled from a source. Nothing changes before `fill`."""

    def __init__(self, source: Source, placements: Placements) -> None:
        self._source, self._placements = source, placements
        self._blocks: list[tuple[Block, Any]] = []

    def add(self, path: str, array: Any, names: list[str]) -> None:
        """`names` are the source's for it. It has several if the job has tied them."""
        if getattr(array, "is_meta", False) or arrays.is_lazy(array):
            raise CheckpointError(
                f"{path} is not materialized yet; call to_empty() or run a lazy module before the restore."
            )
        local = array.local if isinstance(array, Sharded) else array
        if not (arrays.is_array(local) and arrays.backend_of(local).is_writable(local)):
            raise CheckpointError(f"init_from cannot write into {path}, a {type(array).__name__}; {FIX}.")
        ours = arrays.meta_of(local).with_shape(tuple(array.shape))
        for name in names:
            if problem := self._source.problems.get(name):
                raise CheckpointError(f"init_from cannot read {name}, as {problem}; {FIX}.")
            saved = self._source.metas[name]
            if ours.shape != saved.shape or not (
                ours.dtype == saved.dtype or {ours.dtype, saved.dtype} <= _CONVERTIBLE
            ):
                raise CheckpointError(f"{path} is {ours} in the job, but {saved} in init_from; {FIX}.")
        if ours.size:
            self._check_tied(names)
            for view, box in self._views(path, array):
                self._plan(names[0], view, box)

    def _check_tied(self, names: list[str]) -> None:
        """By their first rows, which tell weights that were trained apart."""
        metas = [self._source.metas[name] for name in names]
        first_row = tuple((0, end if at else 1) for at, end in enumerate(metas[0].shape))
        rows = (
            self._source.read([Block(*each, first_row) for each in zip(names, metas, strict=True)]) if names[1:] else []
        )
        if len({row.tobytes() for row in rows}) > 1:
            raise CheckpointError(f"{names[0]} and {names[1]} differ in init_from, but the job has tied them; {FIX}.")

    def _views(self, path: str, array: Any) -> list[tuple[Any, Box]]:
        """This rank's memory of the array, as boxes of the whole."""
        if isinstance(array, Sharded):
            return [view for part in array.parts if part.region.count for view in part.views()]
        box, local = whole(tuple(array.shape)), arrays.local_part(array)
        if arrays.is_sharded(array):
            if not (placement := self._placements.of(array, None)):
                raise CheckpointError(
                    f"{path} is {describe_layout(array)}, which cannot be sharded from a full tensor; {FIX}."
                )
            box = placement.sharding.box_at(placement.place, tuple(array.shape))
        return [(local.detach() if arrays.is_tensor(local) else local, box)]

    def _plan(self, name: str, view: Any, box: Box) -> None:
        for block in blocks.cut(name, self._source.metas[name], box):
            if block.part.size:
                self._blocks.append((block, view[slices_of(block.box, box) or ...]))

    def fill(self) -> None:
        loaded = blocks.read_in_batches((block for block, _ in self._blocks), self._source.read)
        for (block, values), (_, target) in zip(loaded, self._blocks, strict=True):
            meta, data = block.part, arrays.flat_bytes(values)
            if arrays.is_tensor(target):
                arrays.TORCH.copy(target, arrays.TORCH.view(data, meta))
            elif meta.dtype == "bfloat16" != target.dtype.name:  # NumPy lacks it, but it is a float32's upper half
                target[...] = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(meta.shape)
            else:
                target[...] = arrays.NUMPY.view(data, meta)
