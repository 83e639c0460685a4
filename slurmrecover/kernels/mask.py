"""Which blocks of a grid are done, and the guard's layout, which `slurmrecover.cuh` has too."""

import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from slurmrecover.errors import KernelError

MASK_START = 32  # the flag has a cache line to itself
_MAX_BLOCKS = 2**32

Words = NDArray[np.int32]
Extent = tuple[int, int, int]


def extent(value: int | Sequence[int], name: str) -> Extent:
    try:
        sizes = [operator.index(each) for each in (value if isinstance(value, Sequence) else [value])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
        raise KernelError(f"{name}={value!r} is not one to three positive integers; pass one like (64, 64).")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def empty_mask(grid: Extent) -> Words:
    if (blocks := math.prod(grid)) > _MAX_BLOCKS:
        raise KernelError(f"A grid of {blocks:,} blocks is over the limit of {_MAX_BLOCKS:,}; give each more work.")
    return np.zeros(-(-blocks // 32), np.int32)


def count_done(mask: Words) -> int:
    return int.from_bytes(mask.tobytes(), "little").bit_count()


def guard_for(mask: Words) -> Words:
    return np.concatenate([np.zeros(MASK_START, np.int32), mask])
