"""Writes a rank's frozen parameters at an attempt's first snapshot, and checks at each later one that they hold."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec
import xxhash

from slurmrecover.checkpoint.context import JobContext
from slurmrecover.checkpoint.frozen import files
from slurmrecover.checkpoint.frozen.checksum import checksums
from slurmrecover.checkpoint.runtime.io_watchdog import BackgroundIO, FolderError
from slurmrecover.checkpoint.save.slots import PendingShard
from slurmrecover.checkpoint.sharding.metadata import Metadata
from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.flatten import FlatState
from slurmrecover.storage.notes import Frozen, FrozenArray
from slurmrecover.storage.shard_format import ShardLayout
from slurmrecover.storage.slot import Verdict
from slurmrecover.storage.writer import ShardOwner, Writer
from slurmrecover.system.text import warn

_WORTH_A_FILE = 256 << 10


class FrozenStore:
    """Each rank decides alone, for the arrays that it would store."""

    def __init__(self, job: JobContext, attempt: int) -> None:
        self.changed = set(job.notes.changed)
        self.gpus: set[Any] = set()  # that a check has to wait for
        self._job, self._attempt = job, attempt
        self._frozen: Frozen | None = None
        self._is_first = True

    def check(self, flat: FlatState, layout: ShardLayout) -> Frozen | None:
        """What this snapshot may leave out. It is the same object for as long as nothing changes."""
        if self._is_first:
            self._is_first, self._frozen = False, self._store(flat, layout)
        elif frozen := self._frozen:
            now = checksums(_bytes_of(flat, (part.name for part in layout.parts if part.name in frozen.arrays)))
            same = {name: each for name, each in frozen.arrays.items() if now.get(name) == each.checksum}
            if len(same) < len(frozen.arrays):
                self.changed |= now.keys() - same.keys()
                self._frozen = Frozen(frozen.name, same) if same else None
        self.gpus = self.gpus if self._frozen else set()
        return self._frozen

    def _store(self, flat: FlatState, layout: ShardLayout) -> Frozen | None:
        parameters = (each for module in flat.modules for each in module.parameters() if not each.requires_grad)
        if not (identities := {arrays.identity(each) for each in parameters if arrays.is_array(each)}):
            return None
        metas = {part.name: part.meta for part in layout.parts if part.meta.size and part.name not in self.changed}
        flats = _bytes_of(flat, (name for name in metas if arrays.identity(flat.named[name]) in identities))
        if sum(map(len, flats.values())) < _WORTH_A_FILE:
            return None
        self.gpus = {each.device for each in flats.values() if arrays.is_on_gpu(each)}
        own, found = ShardLayout(Metadata([], {}), {name: metas[name] for name in flats}), checksums(flats)
        stored = {part.name: FrozenArray(part.start, part.meta.size, found[part.name]) for part in own.parts}
        name = xxhash.xxh3_128_hexdigest(own.header(own.tree_start) + msgspec.json.encode(stored))
        folder, restored = self._job.folder, self._job.notes.frozen
        try:
            # A file that no restored step names may have been written by a GPU that had failed.
            if not (restored and restored.name == name and folder.run_io(files.exists, folder, name)):
                self._write(name, PendingShard(own, flat, [b"{}"]))
            folder.run_io(files.claim, folder, self._attempt, name)
        except FolderError as error:
            warn(f"{folder.path} cannot be written ({error.cause}), so each snapshot holds the frozen parameters too")
            return None
        return Frozen(name, stored)

    def _write(self, name: str, pending: PendingShard) -> None:
        folder, writer, draft = self._job.folder, Writer(), f"{self._attempt}-{self._job.ranks.rank}"

        def write(above: int) -> None:
            owner, stamp = ShardOwner(files.OWNER, None), pending.stamp(0, 0.0)
            writer.write(above, owner, stamp, pending.read, lambda: Verdict.UNKNOWN, drafts=(draft, draft), into=name)

        BackgroundIO(folder, partial(files.create, folder, name, draft, write), writer).result()


def _bytes_of(flat: FlatState, names: Iterable[str]) -> dict[str, Any]:
    """Of those that lie in order."""
    flats = ((name, arrays.flat_bytes(arrays.local_part(flat.named[name]))) for name in names)
    return {name: each for name, each in flats if each is not None}
