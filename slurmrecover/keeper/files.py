"""The files of one step: a shard and a receipt for each rank. See docs/formats.md."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from msgspec import Struct

FORMAT_VERSION = 1


class Receipt(Struct, frozen=True):
    """Says that a shard is whole and durable. It is never changed, only removed."""

    format: int
    rank: int
    ranks: int
    step: int
    size: int
    xxh3_128: str


def step_folder(step: int) -> str:
    return f"step-{step:09d}"


def shard_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def receipt_name(rank: int) -> str:
    return f"rank-{rank:05d}.receipt.json"


@contextlib.contextmanager
def opened_folder(name: str, parent: int | None = None) -> Iterator[int]:
    descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_durably(folder: int, name: str, chunks: Iterable[bytes]) -> None:
    """The name appears only once all the bytes are on disk. The caller syncs the folder."""
    partial, mode = f".{name}.partial", os.fstat(folder).st_mode & 0o666
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode, dir_fd=folder), "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial, dir_fd=folder)
        raise
