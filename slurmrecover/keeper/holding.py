"""One rank's two slots, and what has been written of them."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator

import msgspec
import xxhash

from slurmrecover.keeper import files
from slurmrecover.keeper.slot import IMAGE_OFFSET, Stamp, read_stamp

_CHUNK = 4 << 20


class Holding:
    def __init__(self, rank: int, ranks: int, folder: int, slots: list[int]) -> None:
        self._rank = rank
        self._ranks = ranks
        self._folder = folder
        self._slots = slots
        self._writing = threading.Lock()
        self._receipts = threading.Lock()  # apart from the above, so that a slow write delays no revocation
        self._written: dict[int, Stamp] = {}
        self._poisoned_since = math.inf
        self.problem = ""

    @property
    def steps(self) -> set[int]:
        with self._receipts:
            return set(self._written)

    def write(self, slot: int) -> int | None:
        """Returns the step, or None if the slot holds nothing that may be resumed from."""
        with self._writing:
            return self._write(self._slots[slot]) if self._slots else None

    def flush(self) -> None:
        """Both slots, since another rank may have died before it had the newer step."""
        with self._writing:
            stamped = [(stamp.step, slot) for slot in self._slots if (stamp := _stamp(slot))]
            self.problem = "" if stamped else self.problem
            for _, slot in sorted(stamped, reverse=True):
                try:
                    self._write(slot)
                except OSError as error:
                    self.problem = error.strerror or str(error)

    def release_memory(self) -> None:
        with self._writing:
            while self._slots:
                os.close(self._slots.pop())

    def poison(self, since: float) -> None:
        """Without this rank's receipt, a tainted step is incomplete for every rank."""
        with self._receipts:
            self._poisoned_since = min(self._poisoned_since, since)
            for stamp in [each for each in self._written.values() if each.taken_at >= since]:
                name = files.step_folder(stamp.step)
                with (
                    contextlib.suppress(FileNotFoundError),
                    files.opened_folder(name, self._folder) as folder,
                ):
                    os.unlink(files.receipt_name(self._rank), dir_fd=folder)
                    os.fsync(folder)
                del self._written[stamp.step]

    def _write(self, slot: int) -> int | None:
        if (stamp := _stamp(slot)) is None or stamp.taken_at >= self._poisoned_since:
            return None
        if stamp.step in self._written:
            return stamp.step
        name, checksum = files.step_folder(stamp.step), xxhash.xxh3_128()
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, os.fstat(self._folder).st_mode & 0o777, dir_fd=self._folder)
        with files.opened_folder(name, self._folder) as folder:
            files.write_durably(folder, files.shard_name(self._rank), _chunks(slot, stamp.length, checksum))
            os.fsync(folder)
            receipt = files.Receipt(
                files.FORMAT_VERSION, self._rank, self._ranks, stamp.step, stamp.length, checksum.hexdigest()
            )
            with self._receipts:
                # A rank that outlived its job may have reused the slot while it was being read.
                if _stamp(slot) != stamp or stamp.taken_at >= self._poisoned_since:
                    return None
                files.write_durably(folder, files.receipt_name(self._rank), [msgspec.json.encode(receipt)])
                self._written[stamp.step] = stamp
            os.fsync(folder)
        os.fsync(self._folder)
        return stamp.step


def _stamp(slot: int) -> Stamp | None:
    return read_stamp(os.pread(slot, IMAGE_OFFSET, 0))


def _chunks(slot: int, length: int, checksum: xxhash.xxh3_128) -> Iterator[bytes]:
    for offset in range(0, length, _CHUNK):
        chunk = os.pread(slot, min(_CHUNK, length - offset), IMAGE_OFFSET + offset)
        checksum.update(chunk)
        yield chunk
