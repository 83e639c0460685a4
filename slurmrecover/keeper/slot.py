"""A slot's layout: one page for the stamp, then the image of a safetensors file."""

import struct
from typing import NamedTuple

IMAGE_OFFSET = 4096
STAMP = struct.Struct("<qdQ")
# Its own word, written last, so that a rank killed in mid-stamp leaves the slot invalid.
VALID_OFFSET = 64


class Stamp(NamedTuple):
    step: int
    taken_at: float  # this node's monotonic clock, once the copy was complete
    length: int


def read_stamp(page: bytes) -> Stamp | None:
    return Stamp(*STAMP.unpack_from(page)) if len(page) > VALID_OFFSET and page[VALID_OFFSET] else None
