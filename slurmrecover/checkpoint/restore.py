"""The ranks choose one checkpoint that all of them can read."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from slurmrecover.checkpoint.arrays import Bytes
from slurmrecover.checkpoint.folder import DamagedError, Folder, Snapshot
from slurmrecover.checkpoint.ranks import Ranks
from slurmrecover.errors import CheckpointError

_NO_SAY = 2**62
_Value = TypeVar("_Value")


def say(text: str) -> None:
    print(f"slurmrecover: {text}", file=sys.stderr, flush=True)


def together(ranks: Ranks, folder: Folder, work: Callable[[], _Value]) -> _Value:
    """If one rank fails, all raise, rather than the others waiting for it."""
    try:
        value = work()
    except (OSError, CheckpointError) as error:
        ranks.minimum([0])
        if isinstance(error, CheckpointError):
            raise
        raise CheckpointError(
            f"Cannot use the checkpoint folder {folder.path} ({error.strerror}); choose one that every node can write."
        ) from error
    if not ranks.minimum([1])[0]:
        raise CheckpointError(f"Another rank cannot use the checkpoint folder {folder.path}; its output says why.")
    return value


def from_first_rank(ranks: Ranks, folder: Folder, work: Callable[[], tuple[int, int]]) -> tuple[int, int]:
    first, second = ranks.minimum(together(ranks, folder, work if ranks.rank == 0 else lambda: (_NO_SAY, _NO_SAY)))
    return first, second


def _offers(ranks: Ranks, folder: Folder) -> Iterator[Snapshot]:
    checkpoints = folder.checkpoints()
    while (offer := Snapshot(*from_first_rank(ranks, folder, lambda: next(checkpoints, (0, 0))))).attempt:
        yield offer


def choose(ranks: Ranks, folder: Folder) -> tuple[Snapshot, Bytes] | None:
    """The newest checkpoint that is whole for every rank, and this rank's shard of it."""
    ranks.minimum([0])  # every node's keeper has now written what dead ranks left
    damaged = False
    for snapshot in _offers(ranks, folder):
        shard = together(ranks, folder, partial(_read, ranks, folder, snapshot))
        if ranks.minimum([shard is not None])[0] and shard is not None:
            return snapshot, shard
        damaged = True
    if damaged or from_first_rank(ranks, folder, lambda: (folder.has_had_checkpoint(), 0))[0]:
        raise CheckpointError(
            f"{folder.path} has held checkpoints, but none can be used now; "
            "bring one back from a backup, or remove the folder to start from nothing."
        )
    return None


def _read(ranks: Ranks, folder: Folder, snapshot: Snapshot) -> Bytes | None:
    try:
        return folder.read_shard(snapshot, ranks.rank, ranks.size)
    except DamagedError as error:
        say(f"WARNING: {error}, so the checkpoint before step {snapshot.step} is tried.")
        return None
