"""Fills the declared arrays of a restore.

If every rank asks for parts that it saved, each reads its own shard, and replicas pass on what one of them stored.
Otherwise the ranks put an index of all shards together, and each reads what overlaps its parts.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import xxhash

from slurmrecover.checkpoint.runtime.collectives import Ranks
from slurmrecover.checkpoint.sharding.load_plan import FIX, LoadTargets
from slurmrecover.checkpoint.sharding.part_index import PartIndex
from slurmrecover.checkpoint.sharding.placement import Placement
from slurmrecover.checkpoint.sharding.region import Region, overlap
from slurmrecover.checkpoint.sharding.spec import whole
from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.sharded import Part, Sharded
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.shard_format import TensorMeta


class _Match(NamedTuple):
    """A part of the job's, and the same one in its rank's metadata."""

    name: str
    local: Any
    placement: Placement | None  # if only one replica stored it


class PartTargets:
    """The declared arrays that this rank wants. Once all ranks have named theirs, they are added to the plan."""

    def __init__(self, targets: LoadTargets) -> None:
        self._targets, self._metadata, self._placements = targets, targets.metadata, targets.placements
        self._wanted: list[tuple[str, Sharded]] = []
        self._keys: set[str] = set()  # of the state, under which all saved arrays must find a rank

    @property
    def is_resized(self) -> bool:
        return self._metadata.ranks != self._placements.ranks.size

    def use(self, live: Sharded, name: str) -> None:
        """For an array that was saved as declared parts, though maybe by other ranks only."""
        if saved := self._metadata.declared.get(name):
            _check_fit(live, saved.meta, name)
        self._prepare(live, name)
        self._wanted.append((name, live))
        self._keys.add(str(self._targets.key))

    def cut_from_whole(self, live: Sharded, name: str, path: str) -> None:
        """For one that was saved as a plain array or a DTensor."""
        if (entry := self._targets.entries[name]).layout:
            raise CheckpointError(f"{path} is {entry.layout} in the checkpoint, which cannot be resharded; {FIX}.")
        _check_fit(live, entry.meta, path)
        self._prepare(live, path)
        for view, box in _views_within(live, entry.meta, self._targets.plan.clear_first):
            self._targets.plan.add(name, view, box)

    def around(self, array: Any, path: str) -> Sharded:
        """A plain array or a DTensor as a declared one."""
        box = self._targets.box_of(array, path) or whole(tuple(array.shape))
        return Sharded.of_parts(tuple(array.shape), [Part(arrays.local_part(array), Region(box))])

    def as_saved(self, name: str) -> Sharded:
        """New arrays for the parts that this rank saved, where the job has none to show which it wants."""
        if self.is_resized:
            raise CheckpointError(
                f"{name} was saved in parts by {self._metadata.ranks} ranks, and this rank does not say which part it "
                f"needs; declare it before the restore, or run with {self._metadata.ranks}."
            )
        saved, parts = self._metadata.declared[name], []
        for part, region in saved.parts:
            entry = self._metadata.entries[part]
            replicas = None if entry.sharding is None else self._metadata.shardings[entry.sharding].mesh
            parts.append(Part(arrays.allocate(entry.meta, self._targets.device_of(entry)), region, replicas))
        if not parts:
            return Sharded(arrays.allocate(saved.meta.with_shape((0,))), saved.meta.shape)
        return Sharded.of_parts(saved.meta.shape, parts)

    def _prepare(self, live: Sharded, path: str) -> None:
        for part in live.parts:
            if not arrays.backend_of(part.local).is_writable(part.local):
                raise CheckpointError(f"{path} is read-only, so it cannot be restored; declare an array that is not.")
            self._targets.note_device(part.local)

    def keep_layout(self, ranks: Ranks) -> bool:
        """Plans the reads, if the layout has changed on no rank. Every rank has to call it."""
        matches = self._match()
        listings: dict[Placement, list[str]] = {}
        for name, _, placement in matches or ():
            if placement:
                listings.setdefault(placement, []).append(name)
        # A replica that did not ask for the same parts as the others would keep them waiting.
        mismatch = sum(each.term(xxhash.xxh3_64_intdigest(repr(names).encode())) for each, names in listings.items())
        if any(ranks.total([matches is None, mismatch])):
            return False
        for name, local, placement in matches or ():
            entry = self._metadata.entries[name]
            if placement:
                self._targets.plan_to_share(local, entry.meta.size, placement, entry.writer)
            if not placement or placement.replica == entry.writer:
                self._targets.plan.add(name, local)
        return True

    def _match(self) -> list[_Match] | None:
        """In an order that all ranks share, so that no two groups of replicas wait for each other."""
        if self._keys and self.is_resized:
            return None
        found: dict[object, _Match] = {}
        for name, live in self._wanted:
            if not (saved := self._metadata.declared.get(name)) or saved.meta != live.meta:
                return None
            by_region = {region: part for part, region in saved.parts}
            for local, region, *_ in (part for part in live.parts if part.region.count):
                if not (part := by_region.get(region)) or self._metadata.entries[part].meta.shape != local.shape:
                    return None
                entry, placement = self._metadata.entries[part], None
                if entry.sole and entry.sharding is not None:
                    placement = self._placements.among(self._metadata.shardings[entry.sharding].mesh, name)
                found[part, arrays.identity(local)] = _Match(part, local, placement)
        return sorted(found.values(), key=lambda each: (repr(each.placement and each.placement.sharding), each.name))

    def cut_anew(self, ranks: Ranks, listing: bytes) -> None:
        """Plans the reads for another layout. Every rank has to call it, with its share of `list_parts`."""
        index, wanted = PartIndex(ranks.exchange(listing)), {name for name, _ in self._wanted}
        takers = ranks.total([name in wanted for name in index.metas] or [0])
        left = (name for name, count in zip(index.metas, takers, strict=False) if not count)
        if lost := [name for name in left if any(f"{name}.".startswith(f"{key}.") for key in self._keys)]:
            raise CheckpointError(f"{lost[0]} is in the checkpoint, but no rank declares it; {FIX}.")
        for name, live in self._wanted:
            if name not in index.metas:
                raise CheckpointError(f"{name} is only in the job; {FIX}.")
            _check_fit(live, index.metas[name], name)
            for view, box in _views_within(live, index.metas[name], self._targets.plan.clear_first):
                self._targets.plan.add_declared(index, name, view, box)


def _check_fit(live: Sharded, saved: TensorMeta, path: str) -> None:
    may_differ = live.is_padded and len(live.shape) == len(saved.shape)
    if (live.meta.with_shape(saved.shape) if may_differ else live.meta) != saved:
        raise CheckpointError(f"{path} is {live.meta} in the job, but {saved} in the checkpoint; {FIX}.")


def _views_within(live: Sharded, saved: TensorMeta, clear: Callable[[Any], None]) -> Iterator[tuple[Any, Any]]:
    """What lies beyond the saved shape is padding."""
    for view, box in (each for part in live.parts for each in part.views()):
        if (common := overlap(box, whole(saved.shape))) == box:
            yield view, box
            continue
        clear(view)
        if common:
            yield view[tuple(slice(end - start) for start, end in common)], common
