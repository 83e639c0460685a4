"""A rank's two slots of shared memory. The keeper holds their descriptors, so they outlive the rank."""

import fcntl
import mmap
import os
import time

import numpy as np

from slurmrecover.checkpoint.image import ImageWriter
from slurmrecover.errors import CheckpointError
from slurmrecover.keeper.slot import IMAGE_OFFSET, STAMP, VALID_OFFSET, Stamp, read_stamp


class Slot:
    def __init__(self) -> None:
        self.descriptor = os.memfd_create("slurmrecover-slot", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self._memory = self._map(IMAGE_OFFSET)

    @property
    def stamp(self) -> Stamp | None:
        return read_stamp(self._memory[:IMAGE_OFFSET])

    def invalidate(self) -> None:
        self._memory[VALID_OFFSET] = 0

    def fill(self, step: int, image: ImageWriter) -> None:
        self.invalidate()
        if len(self._memory) < IMAGE_OFFSET + image.length:
            self._memory = self._map(IMAGE_OFFSET + image.length)
        image.write(np.frombuffer(self._memory, np.uint8, image.length, IMAGE_OFFSET))
        STAMP.pack_into(self._memory, 0, step, time.monotonic(), image.length)
        self._memory[VALID_OFFSET] = 1

    def close(self) -> None:
        os.close(self.descriptor)
        del self._memory

    def _map(self, size: int) -> mmap.mmap:
        try:
            os.ftruncate(self.descriptor, size)
            return mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except OSError as error:
            raise CheckpointError(
                f"Cannot get {size >> 20} MiB of shared memory for a snapshot ({error.strerror}); "
                "raise the job's --mem and its ulimit -f."
            ) from None
