"""Finds the memory that each saved array goes into, and fills it from whichever shards hold its parts."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from slurmrecover.checkpoint.sharding.metadata import Metadata, TensorEntry
from slurmrecover.checkpoint.sharding.part_index import PartIndex
from slurmrecover.checkpoint.sharding.placement import Placement, Placements, allocate_sharded, describe_layout
from slurmrecover.checkpoint.sharding.spec import Box, relative, runs_of, shape_of, slices_of, whole
from slurmrecover.checkpoint.state import arrays
from slurmrecover.errors import CheckpointError
from slurmrecover.monitor.own_gpu import own_gpu
from slurmrecover.storage.reader import ReadRequest, Shard
from slurmrecover.storage.shard_format import TensorMeta

FIX = "restore into the state that was saved, or use a new folder"
_MAX_STAGED, _STAGED_AT_ONCE = 64 << 20, 16 << 20
_WORTH_A_BROADCAST, _MAX_BUNDLE = 1 << 20, 8 << 20


class _Piece(NamedTuple):
    """The part of an array that one shard holds, and the target that overlaps it."""

    name: str
    stored: TensorMeta
    stored_box: Box
    target: Any
    target_box: Box
    within: tuple[int, int] | None = (
        None  # if it is not all of a stored array: its first byte there, and that one's size
    )


@dataclasses.dataclass
class _Bundle:
    """Arrays that one replica reads, and passes on to the others in one broadcast."""

    placement: Placement
    replica: int
    members: list[Any]
    size: int = 0


class LoadPlan:
    """The pieces to read from each rank's shard, in bounded memory. `metadata` is from the shard of rank `origin`."""

    def __init__(self, metadata: Metadata, origin: int) -> None:
        self._metadata, self._origin = metadata, origin
        self._pieces: dict[int, list[_Piece]] = defaultdict(list)
        self._cleared: list[Any] = []

    @property
    def ranks(self) -> set[int]:
        """The ranks whose shards it reads."""
        return set(self._pieces)

    def add(self, name: str, target: Any, box: Box | None = None) -> None:
        """`target` is to hold `box` of the array, or all of it."""
        entry = self._metadata.entries[name]
        box = whole(entry.meta.shape) if box is None else box
        if 0 in shape_of(box):
            return
        if entry.sharding is None:
            self._pieces[self._origin].append(_Piece(name, entry.meta, whole(entry.meta.shape), target, box))
            return
        for rank, part in self._metadata.shardings[entry.sharding].parts(entry.meta.shape, box, entry.writer):
            self._pieces[rank].append(_Piece(name, entry.meta.with_shape(shape_of(part)), part, target, box))

    def add_declared(
        self, index: PartIndex, name: str, target: Any, box: Box | None = None, meta: TensorMeta | None = None
    ) -> None:
        """The same for an array that was saved in declared parts. `meta` is the type to read its bytes as."""
        meta = meta or index.metas[name]
        box = whole(meta.shape) if box is None else box
        for part, stored_box, before in index.find(name, box) if 0 not in shape_of(box) else ():
            within = (before * meta.item_size, part.region.count * meta.item_size)
            stored = meta.with_shape(shape_of(stored_box))
            self._pieces[part.rank].append(_Piece(part.name, stored, stored_box, target, box, within))

    def clear_first(self, target: Any) -> None:
        """For a target that no saved values fill wholly."""
        self._cleared.append(target)

    def run(self, open_shard: Callable[[int], Shard]) -> None:
        for target in self._cleared:
            target[...] = 0
        for rank, pieces in self._pieces.items():
            shard = open_shard(rank)
            requests: list[ReadRequest] = []
            staged: list[tuple[Any, Any]] = []
            staged_size = 0
            for piece in pieces:
                skipped, size = piece.within or (0, piece.stored.size)
                for request, copy in _reads_for(piece, shard.locate(piece.name, size)[0] + skipped):
                    requests.append(request)
                    if copy:
                        staged.append(copy)
                        staged_size += len(request[1])
                    if staged_size >= _MAX_STAGED:
                        _fetch(shard, requests, staged)
                        requests, staged, staged_size = [], [], 0
            _fetch(shard, requests, staged)


def _fetch(shard: Shard, requests: list[ReadRequest], staged: list[tuple[Any, Any]]) -> None:
    shard.read(requests, arrays.write_bytes)
    for target, source in staged:
        arrays.backend_of(target).copy(target, source)


def _reads_for(piece: _Piece, offset: int) -> Iterator[tuple[ReadRequest, tuple[Any, Any] | None]]:
    """Straight into the target where both lie in order. Otherwise whole rows are staged, and then copied."""
    if piece.stored_box == piece.target_box and (flat := arrays.flat_bytes(piece.target)) is not None:
        yield (offset, flat), None
        return
    if not piece.stored_box:
        yield (offset, arrays.flat_bytes(stage := arrays.allocate(piece.stored))), (piece.target, stage)
        return
    stored, stored_box = piece.stored, piece.stored_box
    common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(stored_box, piece.target_box, strict=True))
    if min(shape_of(common)) <= 0:
        return
    for box, axis in runs_of(common, stored.shape, _STAGED_AT_ONCE // stored.item_size):
        stage_box = (*box[: axis + 1], *stored_box[axis + 1 :])
        corner = [first for first, _ in relative(stage_box, stored_box)]
        start = offset + int(np.ravel_multi_index(corner, stored.shape)) * stored.item_size
        target = piece.target[slices_of(box, piece.target_box)]
        if box == stage_box and (flat := arrays.flat_bytes(target)) is not None:
            yield (start, flat), None
        else:
            stage = arrays.allocate(stored.with_shape(shape_of(stage_box)))
            yield (start, arrays.flat_bytes(stage)), (target, stage[slices_of(box, stage_box)])


class LoadTargets:
    """Chooses the array that each saved one is loaded into, the job's own wherever it fits, and adds it to `plan`."""

    def __init__(self, metadata: Metadata, origin: int, placements: Placements) -> None:
        self.metadata, self.entries, self.placements = metadata, metadata.entries, placements
        self.plan = LoadPlan(metadata, origin)
        self.key: object = None  # of the state, under which the next arrays lie
        self.is_detached = False  # they belong to nothing that would tell where they are replicated
        self.gpus: list[Any] = []  # the devices that the targets lie on
        self._shardings = metadata.shardings
        self._names: dict[object, str] = {}  # by the target's identity
        self._first: dict[str, Any] = {}
        self._bundles: list[_Bundle] = []
        self._open_bundles: dict[object, _Bundle] = {}

    def difference(self, live: Any, name: str) -> str:
        """Empty if the array can take the saved one's values."""
        entry = self.entries[name]
        if entry.layout:
            layout = describe_layout(live) if arrays.is_sharded(live) else "no DTensor"
            if layout != entry.layout:
                return f"{layout} in the job, but {entry.layout} in the checkpoint, which cannot be resharded"
            live = arrays.local_part(live)
        meta = arrays.meta_of(live)
        return "" if meta == entry.meta else f"{meta} in the job, but {entry.meta} in the checkpoint"

    def taken_by(self, live: Any) -> str | None:
        return self._names.get(arrays.identity(live)) if arrays.is_array(live) else None

    def use(self, live: Any, name: str, path: str) -> bool:
        """Loads into an array that fits, unless it is read-only or already takes another's values."""
        identity = arrays.identity(live)
        if identity in self._names or not arrays.backend_of(live).is_writable(live):
            return self._names.get(identity) == name
        self._names[identity] = name
        self._first.setdefault(name, live)
        self.note_device(live)
        entry, placement = self.entries[name], self.placements.of(live, self.key)
        if placement is None and self.is_detached and entry.sharding is not None:
            placement = self.placements.if_everywhere(self._shardings[entry.sharding], live)
        box = None if entry.layout else self.box_of(live, path)
        if placement and entry.sole and (replicas := placement.sharding.replicas) > 1:
            # One replica reads it, and on an unchanged layout that is the one whose shard holds it.
            self.plan_to_share(live, entry.meta.size, placement, entry.writer % replicas)
            if placement.replica != entry.writer % replicas:
                return True
        self.plan.add(name, arrays.local_part(live), box)
        return True

    def note_device(self, live: Any) -> None:
        if arrays.is_on_gpu(live) and live.device not in self.gpus:
            self.gpus.append(live.device)

    def box_of(self, live: Any, path: str) -> Box | None:
        """This rank's part of a DTensor. None for any other array."""
        if not arrays.is_sharded(live):
            return None
        if (placement := self.placements.of(live, self.key)) is None:
            raise CheckpointError(
                f"{path} is {describe_layout(live)}, which cannot be sharded from a full tensor; {FIX}."
            )
        return placement.sharding.box_at(placement.place, tuple(live.shape))

    def make(self, name: str, path: str, like: Any = None) -> Any:
        if like is None and name in self._first:
            return self._first[name]  # what was tied stays tied
        entry = self.entries[name]
        if entry.layout:
            raise CheckpointError(f"{path} is {entry.layout} in the checkpoint, which cannot be resharded; {FIX}.")
        if arrays.is_sharded(like) and entry.meta.tensor:
            made = self._allocate_sharded(entry, like)
        else:
            made = arrays.allocate(entry.meta, like.device if arrays.is_tensor(like) else self.device_of(entry))
        self.use(made, name, path)
        return made

    def for_optimizer(self, name: str, parameter: Any, sharded: bool) -> Any:
        """What an optimizer would have made for the parameter at its first step."""
        entry = self.entries[name]
        if not entry.meta.tensor:
            return None
        if sharded and arrays.is_sharded(parameter):
            return parameter.detach().clone() if entry.layout else self._allocate_sharded(entry, parameter)
        is_plain = not (arrays.is_sharded(parameter) or arrays.is_lazy(parameter))
        if is_plain and entry.meta.shape and entry.meta.shape == parameter.shape:
            torch = arrays.loaded_torch()
            made = torch.empty_like(parameter.detach(), dtype=getattr(torch, entry.meta.dtype))
        else:
            made = arrays.allocate(entry.meta, parameter.device if entry.gpu or entry.meta.shape else "cpu")
        self.placements.follow(parameter, made)
        return made

    def share(self) -> None:
        """After the loading. Every rank has to call it."""
        for bundle in self._bundles:
            self.placements.share(bundle.members, bundle.placement, bundle.replica)

    def plan_to_share(self, array: Any, size: int, placement: Placement, replica: int) -> None:
        """A broadcast on the CPU waits for all replicas, so small arrays share one. `size` is alike on all ranks."""
        is_small = size < _WORTH_A_BROADCAST and placement.device_type == "cpu"
        key = (placement.sharding, placement.group_along is None, replica)
        if not (is_small and (bundle := self._open_bundles.get(key)) and bundle.size < _MAX_BUNDLE):
            self._bundles.append(bundle := _Bundle(placement, replica, []))
        if is_small:
            self._open_bundles[key] = bundle
        bundle.members.append(array)
        bundle.size += size

    def _allocate_sharded(self, entry: TensorEntry, like: Any) -> Any:
        return allocate_sharded(entry.meta, like, None if entry.sharding is None else self._shardings[entry.sharding])

    def device_of(self, entry: TensorEntry) -> Any:
        if entry.gpu and (torch := arrays.loaded_torch()) and torch.cuda.is_available():
            return self.gpus[0] if self.gpus else torch.device("cuda", own_gpu())
        return "cpu"
