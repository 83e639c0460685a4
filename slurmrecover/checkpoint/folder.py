"""A checkpoint folder: which steps may be resumed from, and which can go. See docs/formats.md."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash

from slurmrecover.checkpoint.arrays import Bytes
from slurmrecover.errors import CheckpointError
from slurmrecover.keeper import files

_SEAL = "resumed-from.json"


class Snapshot(NamedTuple):
    attempt: int
    step: int


class Seal(msgspec.Struct):
    """Fixes an attempt's ancestry, so that receipts which arrive late for its parent count for nothing."""

    format: int
    attempt: int
    step: int


class _Versioned(msgspec.Struct):
    format: int


class DamagedError(CheckpointError):
    pass


_Record = TypeVar("_Record", Seal, files.Receipt)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def attempt_path(self, attempt: int) -> Path:
        return self.path / f"attempt-{attempt:04d}"

    def step_path(self, snapshot: Snapshot) -> Path:
        return self.attempt_path(snapshot.attempt) / files.step_folder(snapshot.step)

    def checkpoints(self) -> Iterator[Snapshot]:
        """The steps with a receipt from every rank, in the latest attempt and its ancestry, newest first."""
        attempt, last_step = max(_numbers(self.path, "attempt"), default=0), None
        while attempt:
            for step in sorted(_numbers(self.attempt_path(attempt), "step"), reverse=True):
                if (last_step is None or step <= last_step) and self._is_complete(Snapshot(attempt, step)):
                    yield Snapshot(attempt, step)
            seal = self._seal(attempt)
            attempt, last_step = (seal.attempt, seal.step) if seal and seal.attempt < attempt else (0, None)

    def has_had_checkpoint(self) -> bool:
        return any(self._seal(attempt) for attempt in _numbers(self.path, "attempt"))

    def read_shard(self, snapshot: Snapshot, rank: int, ranks: int) -> Bytes:
        step = self.step_path(snapshot)
        first = _read_record(step / files.receipt_name(0), files.Receipt)
        if first.ranks != ranks:
            raise CheckpointError(
                f"{step} was saved by {first.ranks} ranks, and this job has {ranks}; run it with {first.ranks}."
            )
        receipt = _read_record(step / files.receipt_name(rank), files.Receipt)
        shard = step / files.shard_name(rank)
        try:
            memory = np.fromfile(shard, np.uint8)
        except FileNotFoundError:
            raise DamagedError(f"{shard} is missing") from None
        if (receipt.rank, receipt.step) != (rank, snapshot.step):
            raise DamagedError(f"{shard} has another shard's receipt")
        if (len(memory), xxhash.xxh3_128_hexdigest(memory.data)) != (receipt.size, receipt.xxh3_128):
            raise DamagedError(f"{shard} does not match its checksum")
        return memory

    def begin_attempt(self, parent: Snapshot | None) -> int:
        self.path.mkdir(parents=True, exist_ok=True)
        attempt = max(_numbers(self.path, "attempt"), default=0) + 1
        # Made aside and renamed: found without its seal, it would pass for a start from nothing.
        with tempfile.TemporaryDirectory(prefix=".new-", dir=self.path) as aside:
            made = Path(aside, "attempt")
            made.mkdir()
            with files.opened_folder(str(made)) as folder:
                if parent:
                    files.write_durably(folder, _SEAL, [msgspec.json.encode(Seal(files.FORMAT_VERSION, *parent))])
                os.fsync(folder)
            made.rename(self.attempt_path(attempt))
        with files.opened_folder(str(self.path)) as folder:
            os.fsync(folder)
        return attempt

    def prune(self, keep: int) -> None:
        """Keeps the newest checkpoints, and whatever is still being written after them."""
        kept = [snapshot for snapshot, _ in zip(self.checkpoints(), range(keep), strict=False)]
        if len(kept) < keep:
            return
        for attempt in _numbers(self.path, "attempt"):
            if attempt < kept[-1].attempt:
                shutil.rmtree(self.attempt_path(attempt), ignore_errors=True)
            for step in _numbers(self.attempt_path(attempt), "step"):
                if (snapshot := Snapshot(attempt, step)) < kept[0] and snapshot not in kept:
                    shutil.rmtree(self.step_path(snapshot), ignore_errors=True)

    def _seal(self, attempt: int) -> Seal | None:
        path = self.attempt_path(attempt) / _SEAL
        return _read_record(path, Seal) if path.exists() else None

    def _is_complete(self, snapshot: Snapshot) -> bool:
        step = self.step_path(snapshot)
        names = set(_names(step))
        if files.receipt_name(0) not in names:
            return False
        try:
            ranks = _read_record(step / files.receipt_name(0), files.Receipt).ranks
        except DamagedError:
            return True  # so that the restore reports it, rather than passing over it
        return all(files.receipt_name(rank) in names for rank in range(ranks))


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def _numbers(folder: Path, prefix: str) -> list[int]:
    return [int(found[1]) for name in _names(folder) if (found := re.fullmatch(rf"{prefix}-([0-9]+)", name))]


def _read_record(path: Path, kind: type[_Record]) -> _Record:
    try:
        text = path.read_bytes()
        if msgspec.json.decode(text, type=_Versioned).format > files.FORMAT_VERSION:
            raise CheckpointError(f"{path} was written by a newer slurmrecover; upgrade this one.")
        return msgspec.json.decode(text, type=kind)
    except (FileNotFoundError, UnicodeDecodeError, msgspec.DecodeError):
        raise DamagedError(f"{path} is missing or damaged") from None
