"""Maps shared memory with all of its pages in place, so that no snapshot pays for a page fault."""

import ctypes
import mmap
import os

import numpy as np

from slurmrecover.checkpoint.state.arrays import Bytes
from slurmrecover.storage.parallel import in_parallel

_POPULATE_READ, _POPULATE_WRITE = 22, 23  # from Linux 5.14 on
_PIECE, _MAX_THREADS = 32 << 20, 4
# mmap.madvise() would hold the GIL.
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def map_populated(descriptor: int, size: int) -> Bytes:
    """Grows the file to `size`. Write faults allocate and map in one pass, and unlike fallocate on several threads."""
    existing, refusals = os.fstat(descriptor).st_size, list[int]()
    os.posix_fallocate(descriptor, size - 1, 1)
    memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)

    def populate(start: int) -> None:
        piece = memory[start : start + _PIECE]
        advice = _POPULATE_READ if start + len(piece) <= existing else _POPULATE_WRITE  # a read maps many at once
        if refusals or _madvise(piece.ctypes.data, len(piece), advice):
            refusals.append(start)

    in_parallel(populate, range(0, size, _PIECE), min(_MAX_THREADS, len(os.sched_getaffinity(0))))
    if not refusals:
        return memory
    os.posix_fallocate(descriptor, 0, size)  # on an older kernel; or it says why there is no memory
    return np.frombuffer(mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE), np.uint8)
