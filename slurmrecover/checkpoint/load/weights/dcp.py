"""Reads a folder that torch.distributed.checkpoint has saved.

Its own reader would unpickle the metadata, which can run any code, and load each chunk whole. A chunk is what
`torch.save` writes: a zip file in which the values lie uncompressed, so any rows of it can be read in place.
"""

import collections
import functools
import io
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from slurmrecover.checkpoint.folder import Folder
from slurmrecover.checkpoint.load.blocks import Block
from slurmrecover.checkpoint.load.saved_tree import without_wrappers
from slurmrecover.checkpoint.load.weights.source import Source, check_size, opened, read_box
from slurmrecover.checkpoint.sharding.spec import Box, relative, shape_of, slices_of
from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.values import PLAIN
from slurmrecover.errors import CheckpointError
from slurmrecover.storage.shard_format import TYPE_CODES, TensorMeta, item_size_of

METADATA_FILE = ".metadata"
_KIND = "a part of a DCP checkpoint"
_ZIP_ENTRY = struct.Struct("<26xHH")  # the lengths of its name and of its extra field


class _Inert:
    """Takes the place of every class and function that a pickle names. It only keeps what it is given."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any) -> "_Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        harmless = {("torch", "Size"): tuple, ("collections", "OrderedDict"): collections.OrderedDict}
        return harmless.get((module, name)) or type("Inert", (_Inert,), {"name": name})

    def persistent_load(self, reference: Any) -> Any:
        return reference


class _Place(NamedTuple):
    """Where one `torch.save` lies."""

    path: Path
    offset: int
    length: int


class _Window(io.RawIOBase):
    """A stretch of a file as a file of its own, since a zip file is read from its end."""

    def __init__(self, file: BinaryIO, place: _Place) -> None:
        self._file, self._start, self._end = file, place.offset, place.offset + place.length

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(max(self._start, origin + offset)) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._end - self._file.tell())
        return self._file.read(left if size < 0 else min(size, left))


def open_source(folder: Folder, path: Path) -> Source:
    reader = folder.run_io(_Reader, folder, path)
    values = {name: functools.partial(folder.run_io, _read_value, at) for name, at in reader.values.items()}
    return Source(
        reader.metas, lambda blocks: folder.run_io(lambda: [*map(reader.read, blocks)]), values, reader.problems
    )


class _Reader:
    def __init__(self, folder: Folder, path: Path) -> None:
        self.metas: dict[str, TensorMeta] = {}
        self.values: dict[str, _Place] = {}
        self.problems: dict[str, str] = {}
        self._folder = folder
        self._chunks: dict[str, list[tuple[Box, _Place]]] = {}
        with opened(path / METADATA_FILE, _KIND) as file:
            metadata, places = _Unpickler(file).load().state, {}
            for index, stored in metadata["storage_data"].items():
                name, at = index.state["fqn"], stored.state
                places[name, index.state.get("offset")] = _Place(path / at["relative_path"], at["offset"], at["length"])
                if at.get("transform_descriptors"):
                    self.problems[without_wrappers(name)] = "it was saved with an extension, such as compression"
            for name, described in metadata["state_dict_metadata"].items():
                self._add(name, described, places)

    def _add(self, stored: str, described: _Inert, places: dict[Any, _Place]) -> None:
        name = without_wrappers(stored)
        if described.name != "TensorStorageMetadata":
            self.values[name] = places[stored, None]
            return
        properties = described.state["properties"].state
        dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
        if dtype not in TYPE_CODES:
            self.problems[name] = f"its type is {dtype}"
        self.metas[name] = TensorMeta(
            True, dtype, 1 if name in self.problems else item_size_of(dtype), described.state["size"]
        )
        self._chunks[name] = []
        for chunk in (each.state for each in described.state["chunks"] if 0 not in each.state["sizes"]):
            box = tuple((start, start + size) for start, size in zip(chunk["offsets"], chunk["sizes"], strict=True))
            self._chunks[name].append((box, places[stored, tuple(chunk["offsets"])]))

    def read(self, block: Block) -> Any:
        target, filled = arrays.allocate(block.untyped), 0
        for box, place in self._chunks[block.name]:
            common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(box, block.box, strict=True))
            if min(shape_of(common), default=1) > 0:
                values = _read_chunk(place, block.meta.item_size, relative(common, box))
                target[slices_of(common, block.box)] = values
                filled += values.size
                self._folder.note_bytes(values.nbytes)
        if filled < target.size:
            raise CheckpointError(f"The DCP checkpoint has only some parts of {block.name}; save it from all ranks.")
        return target


def _unpickle(file: BinaryIO, place: _Place) -> tuple[Any, dict[str, zipfile.ZipInfo]]:
    """What was saved, and the zip file's entries by their names below its one folder."""
    check_size(file, place.offset + place.length)
    with zipfile.ZipFile(_Window(file, place)) as archive:
        entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        archive_pickle = archive.read(entries["data.pkl"])
    return _Unpickler(io.BytesIO(archive_pickle)).load(), entries


def _read_chunk(place: _Place, item_size: int, box: Box) -> Any:
    with opened(place.path, _KIND) as file:
        tensor, entries = _unpickle(file, place)
        while tensor.name.startswith("_rebuild_parameter"):
            tensor = tensor.arguments[0]
        # A tensor with attributes of its own is wrapped in one more call.
        storage, first, _, strides, *_ = tensor.arguments[2] if "from_type" in tensor.name else tensor.arguments
        file.seek(place.offset + entries[f"data/{storage[2]}"].header_offset)
        start = sum(_ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))) + file.tell()
        return read_box(file, start + first * item_size, item_size, strides, box)


def _read_value(place: _Place) -> Any:
    with opened(place.path, _KIND) as file:
        if not _is_plain(value := _unpickle(file, place)[0]):
            raise CheckpointError(
                f"{place.path} holds an object that only unpickling can make, which can run any code; "
                "load this checkpoint yourself when restore() returns None."
            )
        return value


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in PLAIN
