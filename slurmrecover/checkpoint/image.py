"""The bytes of a shard: a safetensors file, with the rest of the state as JSON in its metadata."""

import json
import math
import struct
from typing import Any

from slurmrecover.checkpoint import arrays
from slurmrecover.checkpoint.arrays import Bytes, Form
from slurmrecover.keeper.files import FORMAT_VERSION

_LENGTH = struct.Struct("<Q")
_PAGE = 4096


class ImageWriter:
    def __init__(self, tree: object, named: dict[str, Any]) -> None:
        metadata = {"slurmrecover.format": str(FORMAT_VERSION), "slurmrecover.state": json.dumps(tree)}
        entries: dict[str, object] = {"__metadata__": metadata}
        self._parts: list[tuple[Any, Form, int, int]] = []
        end = 0
        # Widest first, so that every array is aligned although the format allows no gaps.
        for name, array in sorted(named.items(), key=lambda item: -arrays.item_size(item[1])):
            form = arrays.form_of(array, name)
            start, end = end, end + math.prod(form.shape) * arrays.item_size(array)
            entries[name] = {"dtype": form.dtype, "shape": form.shape, "data_offsets": (start, end)}
            self._parts.append((array, form, start, end))
        text = json.dumps(entries).encode()
        text += b" " * (-(_LENGTH.size + len(text)) % _PAGE)
        self._header = _LENGTH.pack(len(text)) + text
        self.length = len(self._header) + end

    def write(self, memory: Bytes) -> None:
        memory.data[: len(self._header)] = self._header
        data = memory[len(self._header) :]
        for array, form, start, end in self._parts:
            arrays.copy(arrays.view(data[start:end], form, arrays.is_tensor(array)), array)


class ImageReader:
    def __init__(self, memory: Bytes) -> None:
        (length,) = _LENGTH.unpack_from(memory.data)
        self._entries = json.loads(memory[_LENGTH.size : _LENGTH.size + length].tobytes())
        self._data = memory[_LENGTH.size + length :]
        self.tree = json.loads(self._entries["__metadata__"]["slurmrecover.state"])

    def view(self, name: str, as_tensor: bool) -> Any:
        entry = self._entries[name]
        start, end = entry["data_offsets"]
        return arrays.view(self._data[start:end], Form(entry["dtype"], tuple(entry["shape"])), as_tensor)
