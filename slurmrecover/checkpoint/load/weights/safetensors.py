"""Reads a safetensors file, or the shards that a Hugging Face index names."""

import json
import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from slurmrecover.checkpoint.folder import Folder
from slurmrecover.checkpoint.load.blocks import Block
from slurmrecover.checkpoint.load.saved_tree import without_wrappers
from slurmrecover.checkpoint.load.weights.source import Source, check_size, opened, read_box
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.shard_format import HEADER_LENGTH, TYPE_CODES, TensorMeta, item_size_of

INDEX_ENDING = ".safetensors.index.json"
_KIND = "safetensors"
_MAX_HEADER = 100 << 20  # the format's own limit
_TYPES = {code: name for name, code in TYPE_CODES.items()}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def open_source(folder: Folder, path: Path) -> Source:
    metas, places, problems = {}, {}, {}
    for file, listed in folder.run_io(_files_of, path).items():
        data_start, entries = folder.run_io(_read_header, file)
        if missing := set(listed) - entries.keys():
            raise CheckpointError(f"{path} has {min(missing)} in {file.name}, which lacks it; download both again.")
        for stored in listed or entries:
            entry, name = entries[stored], without_wrappers(stored)
            dtype, (start, end) = _TYPES.get(entry.dtype), entry.data_offsets
            metas[name] = TensorMeta(True, dtype or entry.dtype, item_size_of(dtype) if dtype else 1, entry.shape)
            places[name] = file, data_start + start
            if not dtype or metas[name].size != end - start:
                problems[name] = f"{end - start} bytes are not {entry.dtype}{list(entry.shape)}"

    def read_block(block: Block) -> Any:
        (path, start), shape = places[block.name], block.meta.shape
        with opened(path, _KIND) as file:
            strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
            values = read_box(file, start, block.meta.item_size, strides, block.box)
        folder.note_bytes(values.nbytes)
        return np.asarray(values, order="C")

    return Source(metas, lambda blocks: folder.run_io(lambda: [*map(read_block, blocks)]), {}, problems)


def _files_of(path: Path) -> dict[Path, list[str]]:
    """Each with the arrays that the index has in it, if there is one."""
    if not path.name.endswith(INDEX_ENDING):
        return {path: []}
    found: dict[Path, list[str]] = {}
    with opened(path, "an index") as file:
        for name, shard in msgspec.convert(json.loads(file.read()), _Index).weight_map.items():
            found.setdefault(path.parent / shard, []).append(name)
    return found


def _read_header(path: Path) -> tuple[int, dict[str, _HeaderEntry]]:
    with opened(path, _KIND) as file:
        if (opening := file.read(HEADER_LENGTH.size)) == b"version ":
            raise CheckpointError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`.")
        if (length := int.from_bytes(opening, "little")) > _MAX_HEADER:
            raise CheckpointError(
                f"{path} is not a safetensors file, which init_from needs; "
                "load it yourself when restore() returns None."
            )
        header = {name: entry for name, entry in json.loads(file.read(length)).items() if name != "__metadata__"}
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
        check_size(file, file.tell() + max((each.data_offsets[1] for each in entries.values()), default=0))
        return file.tell(), entries
