"""Finds inf and NaN in arrays, from their bits, at the speed of memory. It needs neither PyTorch nor a GPU."""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slurmrecover.checkpoint.state import arrays
from slurmrecover.checkpoint.state.arrays import Bytes
from slurmrecover.storage.shard_format import StoredTensor, TensorMeta, overlapping

_BLOCK = 16 << 20  # large, since each call has to get the GIL back from the job
_SAMPLES = 16


class Level(enum.IntEnum):
    """How far an array is from finite."""

    FINITE = 0
    MINUS_INF = 1  # as in a mask, or among logarithms
    INF = 2
    NAN = 3
    MOSTLY = 4  # more than half of its values are one of those


class _Bits(NamedTuple):
    """A type of float, with its values read as whole numbers."""

    width: int
    largest: int  # of the finite values, without the sign
    inf: int  # all above is NaN


_FLOATS = {
    **dict.fromkeys(("float64", "complex128"), _Bits(8, (0x7FF << 52) - 1, 0x7FF << 52)),
    **dict.fromkeys(("float32", "complex64"), _Bits(4, 0x7F7FFFFF, 0x7F800000)),
    **dict.fromkeys(("float16", "complex32"), _Bits(2, 0x7BFF, 0x7C00)),
    "bfloat16": _Bits(2, 0x7F7F, 0x7F80),
    "float8_e5m2": _Bits(1, 0x7B, 0x7C),
    "float8_e4m3fn": _Bits(1, 0x7E, 0x7E),  # which has no inf
}


def is_float(meta: TensorMeta) -> bool:
    return meta.dtype in _FLOATS and meta.size > 0


class Scan:
    """Reads a shard's floats. Neighbours of one type are read as one array, so small ones cost no call each."""

    def __init__(self, parts: Iterable[StoredTensor]) -> None:
        self._runs: list[list[StoredTensor]] = []
        last: object = None
        for part in sorted((part for part in parts if is_float(part.meta)), key=lambda part: part.start):
            if last != (part.meta.dtype, part.start):
                self._runs.append([])
            self._runs[-1].append(part)
            last = part.meta.dtype, part.end

    def levels(self, read: Callable[[int, int], Bytes]) -> dict[str, Level]:
        """The level of each array that is not finite. `read` gives the bytes from one offset to another."""
        levels: dict[str, Level] = {}
        counted = Counter[str]()  # bytes
        for run in self._runs:
            bits = _FLOATS[run[0].meta.dtype]
            for start in range(run[0].start, run[-1].end, _BLOCK):
                end = min(start + _BLOCK, run[-1].end)
                if not _level(block := read(start, end), bits):
                    continue
                for part in overlapping(run, start, end):
                    if level := _level(piece := block[max(0, part.start - start) : part.end - start], bits):
                        counted[part.name] += _count(piece, bits) * bits.width
                        level = Level.MOSTLY if 2 * counted[part.name] > part.meta.size else level
                        levels[part.name] = max(level, levels.get(part.name, level))
        return levels


def levels_of(named: Mapping[str, Any]) -> dict[str, Level]:
    """The same for a job's own arrays, wherever they lie."""
    levels: dict[str, Level] = {}
    for name, array in named.items():
        local = arrays.backend_of(array).in_memory_order(arrays.local_part(array))
        levels |= Scan([StoredTensor(name, arrays.meta_of(local), 0)]).levels(partial(arrays.read_bytes, local))
    return levels


def sample(array: Any) -> Bytes | None:
    """A few values from all over it, each as a row of bytes. None where that would take a copy of the whole."""
    if (flat := arrays.flat_bytes(local := arrays.local_part(array))) is None:
        return None
    rows = flat.reshape(-1, local.itemsize)
    rows = rows[:: len(rows) // _SAMPLES | 1]
    found: Bytes = arrays.backend_of(rows).to_numpy(rows).copy()
    return found


def _level(data: Bytes, bits: _Bits) -> Level:
    """Read as signed, the largest is the largest positive value. Read as unsigned, it is the largest negative one."""
    positive = int(data.view(f"i{bits.width}").max())
    negative = int(data.view(f"u{bits.width}").max()) - (1 << 8 * bits.width - 1)
    if max(positive, negative) > bits.inf:
        return Level.NAN
    return Level.INF if positive > bits.largest else Level.MINUS_INF if negative > bits.largest else Level.FINITE


def _count(data: Bytes, bits: _Bits) -> int:
    magnitudes = data.view(f"u{bits.width}") & ((1 << 8 * bits.width - 1) - 1)
    return int(np.count_nonzero(magnitudes > bits.largest))
