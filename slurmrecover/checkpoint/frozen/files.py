"""The files of frozen parameters in a checkpoint folder. See docs/formats.md.

Each lies in `frozen/NAME/` as a shard with its receipt. An attempt claims those that its steps need, by an empty file
`attempt-N/frozen/NAME`, and one that no attempt claims is removed.
"""

import os
from collections.abc import Callable
from pathlib import Path

from slurmrecover.checkpoint.folder import Folder, Snapshot
from slurmrecover.protocol.ranks import RankId
from slurmrecover.storage import layout as files
from slurmrecover.storage.layout import DamagedError, Receipt
from slurmrecover.storage.reader import FileShard
from slurmrecover.storage.writer import CHUNK_SIZE

FROZEN = "frozen"
OWNER = RankId(0, 1)  # in every receipt, since ranks that have the same bytes share a file
_RECEIPT = files.receipt_name(OWNER.rank)
_NAMES = (files.shard_name(OWNER.rank, None), _RECEIPT)


def exists(folder: Folder, name: str) -> bool:
    return _is_whole(folder.path / FROZEN / name)


def _is_whole(path: Path) -> bool:
    return all((path / each).exists() for each in _NAMES)


def create(folder: Folder, name: str, draft: str, write: Callable[[int], None]) -> None:
    """`write` gets a descriptor of the folder above the file's, and leaves a receipt that is ready to be published."""
    with files.opened_folder(folder.path) as top, files.made_folder(FROZEN, top) as above:
        write(above)
        with files.opened_folder(name, above) as own:
            files.publish(own, _RECEIPT, draft)
            for each in (own, above, top):
                os.fsync(each)


def claim(folder: Folder, attempt: int, name: str) -> None:
    with files.opened_folder(folder.attempt_path(attempt)) as above, files.made_folder(FROZEN, above) as claims:
        files.claim(claims, name)
        os.fsync(claims)
        os.fsync(above)


def find(folder: Folder, snapshot: Snapshot, name: str) -> Path:
    """A step that was uploaded has its own."""
    shared = folder.path / FROZEN / name
    if found := next(filter(_is_whole, (folder.step_path(snapshot) / FROZEN / name, shared)), None):
        return found
    raise DamagedError(
        f"its frozen parameters are stored in {shared}, which is missing (copy `{FROZEN}` along with a step, "
        "or have the script load the same base model)"
    )


def open_file(folder: Folder, path: Path) -> FileShard:
    return FileShard(path, folder.record(path / _RECEIPT, Receipt), folder.note_bytes)


def link_into_step(folder: Folder, snapshot: Snapshot) -> None:
    """Makes the step's own folder whole, for an upload."""
    for name in folder.names(folder.attempt_path(snapshot.attempt) / FROZEN):
        (inside := folder.step_path(snapshot) / FROZEN / name).mkdir(parents=True, exist_ok=True)
        for each in _NAMES if not _is_whole(inside) and exists(folder, name) else ():
            _link_or_copy(folder, folder.path / FROZEN / name / each, inside / each)


def _link_or_copy(folder: Folder, source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        with files.opened_folder(target.parent) as parent, open(source, "rb") as original:
            with files.partial_file(parent, target.name) as descriptor, open(descriptor, "wb", closefd=False) as copy:
                while data := original.read(CHUNK_SIZE):
                    folder.note_bytes(copy.write(data))
            files.publish(parent, target.name)


def remove_unclaimed(folder: Folder, living_attempt: int) -> None:
    """Only once all ranks have taken a snapshot, and so have made their claims."""
    if not (folder.path / FROZEN).is_dir():
        return
    unclaimed = set(filter(files.is_digest, folder.names(folder.path / FROZEN)))
    for path in (folder.path / FROZEN / name for name in unclaimed):
        for draft in path.glob(files.partial_name("*", "*")):  # of a run that died in mid-write
            draft.unlink(missing_ok=True)
    for attempt in folder.attempts():
        claims = folder.names(folder.attempt_path(attempt) / FROZEN)
        if not claims and attempt != living_attempt:
            return  # its steps may have been copied in, and need any
        unclaimed.difference_update(claims)
    for name in unclaimed:
        folder.remove(folder.path / FROZEN / name)
